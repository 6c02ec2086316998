"""A new stochastic algorithm as a model: Langevin dynamics learns how much noise gets it out of a local minimum."""

from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch

import markov_l2o as ml


class State(NamedTuple):
    x: torch.Tensor


class Langevin(ml.Algorithm):
    def prior(self, problem):
        return {
            "rate": pyro.sample("rate", dist.LogNormal(-3.0, 0.7)),
            "heat": pyro.sample("heat", dist.LogNormal(-2.0, 1.5)),
        }

    def noise(self, problem, x):
        return pyro.sample("kick", dist.Normal(torch.zeros_like(x), 1.0).to_event(1))

    def init(self, alpha, oracle, x):
        return State(x)

    def step(self, alpha, oracle, state, eta):
        drift = alpha["rate"] * oracle.gradient(state.x)
        return State(state.x - drift + (2 * alpha["rate"] * alpha["heat"]).sqrt() * eta)


def double_well(x, theta):
    return (x[0] ** 2 - 1) ** 2 + theta["tilt"] * x[0] + x[1] ** 2


problem = ml.Problem(
    lambda: {"tilt": pyro.sample("tilt", dist.Uniform(0.4, 0.6))},
    double_well,
    start=torch.tensor([1.0, 0.5]),
    stop=ml.stop.loss_below(-0.2),  # Only the far well is this deep.
    t_max=200,
)
solver = ml.learn(problem, Langevin(), n_prior=0)
print(solver.certificate)

runs = ml.sample(problem, solver, 3, keep=["iterates", "theta"])
ml.plot.trajectories(problem, runs).figure.savefig("langevin.png")

assert not ml.sample(problem, ml.algorithms.GradientDescent(0.05), 100).solved.any()
assert solver.certificate["solved"].bound > 0.8
