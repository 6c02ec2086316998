"""The learned algorithm for mini-batches."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.algorithm import Alpha
from ...interface.examples import Examples
from ...interface.oracle import Oracle
from ...interface.problem import Problem
from ..bases import Basis, Diagonal
from ..classical.stochastic import MiniBatch
from ..parameters import group_count, group_scales, normal, preconditioner, require_smooth
from ..secants import dot

_TYPICAL_AGE = 100
"""The site `average` is the log of the newest point's weight at this step."""


class PolyakState(NamedTuple):
    """x is a running average of `point`, where the gradients are taken."""

    x: Tensor
    point: Tensor
    velocity: Tensor
    loss: Tensor
    square: Tensor
    age: Tensor


@dataclass(frozen=True)
class AveragedPolyak(MiniBatch):
    """Preconditioned heavy ball on mini-batches, with Polyak's step size (arXiv 2406.04142) and an averaged iterate:

        v ← momentum·v − (1 − momentum)·rate/(1 + decay·t)·|f|/(gᵀPg)·Pg;    z ← z + v;    x ← x + (average/t)·(z − x).

    f and g are taken at z, and |f| and gᵀPg are running means. P is a power of the curvature in `basis`, with one more
    scale for each tensor of a start that is a dict. The named constants, the means' memory and P are learned.
    """

    basis: Basis = field(default_factory=Diagonal)

    def prior(self, problem: Problem) -> Alpha:
        require_smooth(self, problem)
        return self.basis.uncalibrated(problem) | {
            "damping": normal("damping", -6.0, 2.0),
            "power": normal("power", 0.6, 0.2),
            "rate": normal("rate", 0.5, 1.0),
            "momentum": normal("momentum", 0.5, 1.0),
            "memory": normal("memory", -1.5, 1.0),
            "average": normal("average", -2.0, 1.0),
            "decay": normal("decay", -8.0, 1.5),
            "groups": normal("groups", 0.0, 0.5, group_count(problem)),
        }

    def calibrate(self, problem: Problem, examples: Examples) -> Alpha:
        return self.basis.calibrate(problem, examples)

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> PolyakState:
        zero = x.new_zeros(())
        return PolyakState(x, x, torch.zeros_like(x), zero, zero, zero)

    def step(self, alpha: Alpha, oracle: Oracle, state: PolyakState, eta: Tensor | None) -> PolyakState:
        problem, age = oracle.problem, state.age + 1
        gradient, scales = oracle.gradient(state.point, eta), group_scales(alpha, problem)
        coefficients = self.basis.coefficients(alpha, problem, scales * gradient)
        direction = scales * self.basis.vector(alpha, problem, preconditioner(alpha) * coefficients)
        memory = alpha["memory"].sigmoid()
        loss = memory * state.loss + oracle.loss(state.point, eta).abs()
        square = memory * state.square + dot(gradient, direction)
        size = alpha["rate"].exp() / (1 + age * alpha["decay"].exp()) * (loss / square).nan_to_num(0, 0, 0)
        velocity = torch.lerp(-size * direction, state.velocity, alpha["momentum"].sigmoid())
        point = state.point + velocity
        weight = (alpha["average"].exp() * _TYPICAL_AGE / age).clamp_max(1)
        return PolyakState(torch.lerp(state.x, point, weight), point, velocity, loss, square, age)
