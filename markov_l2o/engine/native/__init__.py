"""The native engine: from captured graphs to C, and from C to a library that Python calls."""
