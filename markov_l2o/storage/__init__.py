"""Saved solvers. `docs/files.md` describes the format."""
