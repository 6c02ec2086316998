"""Building the prior on its own problems, and fitting the posterior by SVI."""
