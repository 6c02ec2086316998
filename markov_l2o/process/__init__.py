"""The stochastic process: its Pyro model, the one rollout, and functions of its trajectories."""
