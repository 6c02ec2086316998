"""Algorithms with nothing to learn, as baselines."""
