"""Algorithms with a prior, which `ml.learn` fits."""
