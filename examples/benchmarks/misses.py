"""How often certificates are wrong, on problems whose true values are known.

python examples/benchmarks/misses.py [REPETITIONS OF CERTIFY] [REPETITIONS OF LEARN]
"""

import math
import sys
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import stats

import markov_l2o as ml

T_MAX = 50
PROBLEM = ml.Problem(
    lambda: {"c": pyro.sample("c", dist.Uniform(torch.tensor(0.1, dtype=torch.float64), 1.0))},
    lambda x, theta: theta["c"] * x.square().sum() / 2,
    start=torch.ones(1),
    stop=lambda x, theta: x.abs() <= 1e-3,
    t_max=T_MAX,
)


class State(NamedTuple):
    x: torch.Tensor


class Descent(ml.Algorithm):
    def prior(self, problem):
        return {"rate": pyro.sample("rate", dist.LogNormal(0.0, 0.3))}

    def init(self, alpha, oracle, x):
        return State(x)

    def step(self, alpha, oracle, state, eta):
        return State(state.x - alpha["rate"] * oracle.gradient(state.x))


def solved_within(rate, t):
    """P(τ ≤ t): the share of curvatures c with |1 − rate·c|ᵗ ≤ 0.001."""
    limit = 1e-3 ** (1 / np.asarray(t))
    return np.diff(np.clip([(1 - limit) / rate, (1 + limit) / rate], 0.1, 1), axis=0)[0] / 0.9


def wrong(certificate, rate):
    """Whether any of its claims is false."""
    mean = 1 + (1 - solved_within(rate, np.arange(1, T_MAX))).sum()
    checks = {
        "stopping_time": lambda bound: mean <= bound,
        "solved": lambda bound: solved_within(rate, T_MAX) >= bound,
        "quantile_0.8": lambda bound: bound == math.inf or solved_within(rate, bound) >= 0.8,
    }
    return not all(checks[name](claim.bound) for name, claim in certificate.items())


CLAIMS = ["stopping_time", "solved", ml.claims.Quantile(0.8)]


def misses_of_certify(repetitions, delta):
    """Each repetition has one claim, which so gets all of δ."""
    algorithm = ml.algorithms.GradientDescent(1.0)
    return sum(
        wrong(ml.certify(PROBLEM, algorithm, 250, delta=delta, seed=i, claims=CLAIMS[i % 3]), 1.0)
        for i in range(repetitions)
    )


def misses_of_learn(repetitions, delta):
    """The whole pipeline, in turn with a trained prior and with a finite family. Its solvers solve every problem."""
    methods = [{"n_prior": 20, "effort": 0.2}, {"n_prior": 0, "guide": ml.guides.Finite(size=8)}]
    solvers = (
        ml.learn(PROBLEM, Descent(), n=100, delta=delta, seed=i, claims=CLAIMS[i % 2 * 2], **methods[i // 2 % 2])
        for i in range(repetitions)
    )
    return sum(wrong(solver.certificate, float(solver.alpha["rate"])) for solver in solvers)


def most_allowed(repetitions, delta):
    """Sound certificates miss more often than this with probability 1e-4."""
    return int(stats.binom.isf(1e-4, repetitions, delta))


if __name__ == "__main__":
    counts = [int(word) for word in sys.argv[1:]] or [1000, 1000]
    for count, experiment in zip(counts, (misses_of_certify, misses_of_learn), strict=True):
        misses = experiment(count, 0.05)
        print(
            f"{experiment.__name__}: {misses} of {count} at δ = 0.05; up to {most_allowed(count, 0.05)} are allowed",
            flush=True,
        )
        assert misses <= most_allowed(count, 0.05)
