"""Pyro's handlers on the measure of trajectories: trace, replay, condition and Predictive."""

from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine

import markov_l2o as ml


class State(NamedTuple):
    x: torch.Tensor


class NoisyDescent(ml.Algorithm):
    def prior(self, problem):
        return {"rate": pyro.sample("rate", dist.Uniform(0.2, 1.0))}

    def noise(self, problem, x):
        return pyro.sample("factor", dist.Uniform(0.5, 1.5))

    def init(self, alpha, oracle, x):
        return State(x)

    def step(self, alpha, oracle, state, eta):
        return State(state.x - eta * alpha["rate"] * oracle.gradient(state.x))


problem = ml.Problem(
    lambda: {"curvature": pyro.sample("curvature", dist.Uniform(0.3, 1.0))},
    lambda x, theta: theta["curvature"] * x.square().sum() / 2,
    start=torch.ones(2),
    stop=ml.stop.loss_below(1e-6),
    t_max=40,
)
pyro.set_rng_seed(0)
model, steps = ml.model(problem, NoisyDescent()), ml.functionals.stopping_time

trace = poutine.trace(model).get_trace(8)
assert torch.equal(steps(poutine.trace(poutine.replay(model, trace)).get_trace(8)), steps(trace))

# What if the same problems had met the same noise under a much smaller rate?
same = {name: site["value"] for name, site in trace.nodes.items() if name.startswith(("theta/", "eta/"))}
timid = poutine.trace(poutine.condition(model, same | {"alpha/rate": torch.tensor(0.1)})).get_trace(8)
assert (steps(timid) >= steps(trace)).all()

draws = pyro.infer.Predictive(model, {"alpha/rate": torch.tensor([0.3, 0.6, 0.9])})(100)
means = draws["run/stopping_time"].reshape(3, 100).mean(1)
print("Mean stopping times at rates 0.3, 0.6 and 0.9:", means.tolist())
assert (means.diff() < 0).all()
