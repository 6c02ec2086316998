"""Small problems and algorithms whose behaviour is known in closed form, and what else several tests share."""

import math
import warnings
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

import markov_l2o as ml
from markov_l2o.utils.isolation import seeded
from markov_l2o.utils.trees import cast

SCALAR_MEAN, SCALAR_TIMEOUTS, COIN_MEAN = 13.88369551393, 0.03226267782658, 9.948462247927


def scalar(theta=None, **changes):
    """θx²/2 from x = 1 to |x| ≤ 0.001. At rate 1, E min(τ, 50) is SCALAR_MEAN."""

    def distribution():
        return {"c": pyro.sample("c", dist.Uniform(torch.tensor(0.1, dtype=torch.float64), 1.0))}

    options = {"start": torch.ones(1), "stop": lambda x, theta: x.abs() <= 1e-3, "t_max": 50} | changes
    return ml.Problem(
        distribution if theta is None else theta, lambda x, theta: theta["c"] * x.square().sum() / 2, **options
    )


def scalar_steps(c, rate=1.0, t_max=50):
    factor = (1 - rate * c).abs()
    return torch.where(factor < 1, (math.log(1e-3) / factor.log()).ceil().clamp(1, t_max), t_max)


def ridge(**changes):
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(60, 30, dtype=torch.float64, generator=generator) * torch.logspace(0, -1, 30)

    def theta():
        return {
            "b": pyro.sample("b", dist.Normal(torch.zeros(60), 1.0).to_event(1)),
            "lam": pyro.sample("lam", dist.Uniform(1e-4, 1e-3)),
        }

    def loss(x, theta):
        return 0.5 * (matrix @ x - theta["b"]).square().sum() + theta["lam"] * x.square().sum()

    problem = ml.Problem(theta, loss, start=torch.zeros(30), stop=ml.stop.gradient_below(1e-6), t_max=500)
    return problem.replace(**changes)


def row(theta, i):
    return {key: value[i] for key, value in theta.items()}


class Point(NamedTuple):
    x: Tensor


class Simple(ml.Algorithm):
    """x ← update(x, oracle)."""

    def __init__(self, update=None):
        self.update = update

    def init(self, alpha, oracle, x):
        return Point(x)

    def step(self, alpha, oracle, state, eta):
        return Point(self.update(state.x, oracle))


class Coin(Simple):
    """Each step solves the problem with probability 0.1, so E min(τ, 50) is COIN_MEAN."""

    def noise(self, problem, x):
        return pyro.sample("heads", dist.Bernoulli(0.1))

    def step(self, alpha, oracle, state, eta):
        return Point(state.x * (1 - eta))


class Rate(Simple):
    """Gradient descent whose rate has the prior `distribution`."""

    def __init__(self, distribution=None):
        self.distribution = distribution or dist.LogNormal(-0.5, 0.5)

    def prior(self, problem):
        return {"rate": pyro.sample("rate", self.distribution)}

    def step(self, alpha, oracle, state, eta):
        return Point(state.x - alpha["rate"] * oracle.gradient(state.x))


class Moving(NamedTuple):
    x: Tensor
    velocity: Tensor


class NoisyMomentum(ml.Algorithm):
    def prior(self, problem):
        return {
            "rate": pyro.sample("rate", dist.LogNormal(-4.0, 1.0)),
            "beta": pyro.sample("beta", dist.Beta(5.0, 1.0)),
        }

    def noise(self, problem, x):
        return pyro.sample("eta", dist.Normal(torch.zeros_like(x), 1.0).to_event(1))

    def init(self, alpha, oracle, x):
        return Moving(x, torch.zeros_like(x))

    def step(self, alpha, oracle, state, eta):
        velocity = alpha["beta"] * state.velocity - alpha["rate"] * oracle.gradient(state.x) * (1 + 0.1 * eta)
        return Moving(state.x + velocity, velocity)


def fixed_solver(problem, algorithm, **options):
    """A solver without the work of learning."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No run met")
        with seeded(0):
            alpha = cast(algorithm.prior(problem), problem.dtype)
        return ml.learn(
            problem, ml.Fixed(algorithm, alpha) if alpha else algorithm, n_prior=0, n=20, claims=["solved"], **options
        )


def with_branch(x, theta):
    if x[0] > -5:
        return theta["c"] * x.square().sum() / 2
    return x.sum()


class Timed(NamedTuple):
    x: torch.Tensor
    t: torch.Tensor


class Schedule(ml.Algorithm):
    """x ← update(x, t, oracle)."""

    def __init__(self, update):
        self.update = update

    def init(self, alpha, oracle, x):
        return Timed(x, x.new_ones(()))

    def step(self, alpha, oracle, state, eta):
        return Timed(self.update(state.x, state.t, oracle), state.t + 1)


def dependent():
    low = pyro.sample("low", dist.Uniform(0.0, 100.0))
    value = pyro.sample("value", dist.Uniform(low, low + 1))
    return {"c": ((value >= low) & (value <= low + 1)) / 2, "u": value}


def with_a_plate():
    with pyro.plate("parts", 4):
        parts = pyro.sample("parts_value", dist.Normal(0.0, 1.0))
    return {"c": torch.tensor(len(parts) / 8), "u": parts.sum()}


RATES = [0.6, 1.0, 1.5, 1.55, 1.6, 2.5]


FAMILY = ml.guides.Finite([{"rate": rate} for rate in RATES])


def own_guide(problem):
    scale = pyro.param("scale", torch.tensor(0.3), constraint=constraints.positive)
    pyro.sample("rate", dist.LogNormal(pyro.param("loc", torch.tensor(0.0)), scale))


def normal(name, *shape):
    return pyro.sample(name, dist.Normal(torch.zeros(shape, dtype=torch.float64), 1.0).to_event())
