"""The verbs, with their defaults."""
