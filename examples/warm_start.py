"""A learned warm start: α is a linear map from θ to the first iterate, after which gradient descent takes over."""

from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch

import markov_l2o as ml

curvature = torch.tensor([1.0, 0.3, 0.1])


class State(NamedTuple):
    x: torch.Tensor


class WarmStart(ml.Algorithm):
    def prior(self, problem):
        return {"gain": pyro.sample("gain", dist.LogNormal(torch.zeros(3), 1.5).to_event(1))}

    def init(self, alpha, oracle, x):
        return State(alpha["gain"] * oracle.theta["b"])

    def step(self, alpha, oracle, state, eta):
        return State(state.x - oracle.gradient(state.x))


problem = ml.Problem(
    lambda: {"b": pyro.sample("b", dist.Normal(torch.zeros(3), 1.0).to_event(1))},
    lambda x, theta: (curvature * x**2 / 2 - theta["b"] * x).sum(),
    start=torch.zeros(3),
    stop=ml.stop.gradient_below(1e-2),
    t_max=100,
)
solver = ml.learn(problem, WarmStart(), n_prior=0)
cold = ml.sample(problem, ml.algorithms.GradientDescent(1.0))
print(solver.certificate, f"Learned gains: {solver.alpha['gain'].tolist()}", cold, sep="\n\n")

assert solver.certificate["stopping_time"].bound < cold.stopping_time.mean() / 2
assert abs(solver.alpha["gain"][2] * curvature[2] - 1) < 0.1  # The slowest coordinate starts at its solution.
