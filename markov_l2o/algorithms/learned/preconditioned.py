"""The simplest learned algorithm, from Sucker and Ochs' talk."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.algorithm import Algorithm, Alpha
from ...interface.examples import Examples
from ...interface.oracle import Oracle
from ...interface.problem import Problem
from ..bases import Dense
from ..parameters import normal, require_smooth

_GUESSED_SMOOTHNESS = 100.0
"""Where nothing is known of L. A step that is too short still makes progress, which SVI can build on."""


class Iterate(NamedTuple):
    """A state that is x alone."""

    x: Tensor


@dataclass(frozen=True)
class PreconditionedGradientDescent(Algorithm):
    """x ← x − P·∇f(x), where α is the matrix P.

    P is written rate·H^(−1/2)·(I + W)·H^(−1/2), so that the learned matrix W has no units. H is the mean Hessian of
    prior problems. Without those it is L·I for a declared smoothness L, or else 100·I. `rate` and W are
    learned. It follows Sucker and Ochs' talk on their Markovian model (arXiv 2408.11629).
    """

    def prior(self, problem: Problem) -> Alpha:
        require_smooth(self, problem)
        d = problem.dimension
        return Dense().uncalibrated(problem) | {
            "rate": normal("rate", -0.5, 1.0),
            "W": normal("W", 0.0, 0.1 / d**0.5, d, d),
        }

    def calibrate(self, problem: Problem, examples: Examples) -> Alpha:
        return Dense().calibrate(problem, examples)

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Iterate:
        return Iterate(x)

    def step(self, alpha: Alpha, oracle: Oracle, state: Iterate, eta: None) -> Iterate:
        root = alpha["basis"] * alpha["curvature"].rsqrt()
        smoothness = state.x.new_zeros(()) + (_GUESSED_SMOOTHNESS if oracle.smoothness is None else oracle.smoothness)
        rate = alpha["rate"].exp() / torch.where(alpha["calibrated"], 1.0, smoothness)
        whitened = oracle.gradient(state.x) @ root
        return Iterate(state.x - rate * (whitened + whitened @ alpha["W"]) @ root.T)
