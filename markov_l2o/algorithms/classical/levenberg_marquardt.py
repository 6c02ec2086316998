"""The classical method for sums of squares."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface import fits
from ...interface.algorithm import Algorithm, Alpha
from ...interface.oracle import SLACK, Oracle
from ...interface.penalties import Box
from ...interface.problem import Problem
from ...utils.errors import MistakeError
from ...utils.symmetric import Factorised
from ..secants import dot

_EVAPORATION, _MOST_REFUSALS = 1e-4, 8
"""A step that shrinks a column's squared length by this factor has jumped onto a plateau, where that parameter no
longer matters. It is refused, but only so many times, since the minimum may really lie there."""

_PATIENCE, _RESTART_DAMPING = 450, 1e-6
"""Steps after which a run is taken to have lost its way in a curved valley."""

_LEAST_DAMPING, _MOST_DAMPING = 1e-15, 1e30
"""Limits on λ: below the first it is lost in rounding, and the second keeps it finite."""
_LEAST_GAIN = 1e-4
"""A step is taken if the loss falls by this share of what was predicted, as in MINPACK."""
_SHRINK, _CAREFUL_SHRINK, _MOST_GROWTH = 0.1, 1 / 3, 64
"""The least factor on λ after a good step; Nielsen's own, for a run that has begun again; and the greatest factor."""


def suits(problem: Problem) -> bool:
    """Whether the loss is a sum of squares, with no penalty other than bounds."""
    return problem.squares is not None and (problem.penalty is None or isinstance(problem.penalty, Box))


class Damped(NamedTuple):
    """`scale` is the diagonal of D, and `growth` the factor on the `damping` λ after the next rejection.

    `refusals` counts the steps onto a plateau that were refused, and `origin` is where the run would begin again.
    """

    x: Tensor
    damping: Tensor
    growth: Tensor
    scale: Tensor
    refusals: Tensor
    origin: Tensor
    age: Tensor


class Settings(NamedTuple):
    """The first λ, and the least factor on it after a good step. D decays by `memory`, down to `floor`."""

    damping: Tensor | float
    shrink: Tensor | float
    memory: Tensor | float
    floor: Tensor | float


@dataclass(frozen=True)
class LevenbergMarquardt(Algorithm):
    """For `ml.least_squares`, with bounds or without: solve (JᵀJ + λD)·s = −Jᵀr, and take the step if the loss falls.

    D holds the greatest squared length that each column of J has had, so units do not matter (Moré, 1978). λ follows
    the ratio of the actual to the predicted decrease (Nielsen, 1999). Parameters that a bound holds are left out of the
    system, and the step is projected onto the bounds. Each trial point is one step, and takes one Jacobian.

    A run that is not solved after 450 steps begins again, and then damps each parameter's relative change alike.
    """

    damping: float = 1e-3

    def settings(self, alpha: Alpha) -> Settings:
        """What the learned variant replaces."""
        return Settings(self.damping, _SHRINK, 1.0, 0.0)

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Damped:
        if not suits(oracle.problem):
            raise MistakeError(f"{self.label()} needs a loss from ml.least_squares, and no penalty other than a box")
        x, zero = oracle.prox(x, 1.0), x.new_zeros(())
        return Damped(
            x, zero + self.settings(alpha).damping, zero + 2, oracle.gauss_newton(x).diagonal(), zero, x.clone(), zero
        )

    def step(self, alpha: Alpha, oracle: Oracle, state: Damped, eta: None) -> Damped:
        x, settings = state.x, self.settings(alpha)
        gradient, matrix, _ = fits.free_part(oracle, x)
        lengths = oracle.gauss_newton(x).diagonal()
        scale = torch.maximum(settings.memory * state.scale, lengths).clamp_min(settings.floor)
        relative, restarts = (lengths * x * x).max() / (x * x), state.age == _PATIENCE
        diagonal = torch.where((state.age > _PATIENCE) & (x != 0), relative, scale.where(scale > 0, 1.0))
        trial = oracle.prox(x - Factorised(matrix, state.damping * diagonal).solve(gradient), 1.0)
        trial = torch.where(restarts, state.origin, trial)

        new_lengths, s = oracle.gauss_newton(trial).diagonal(), trial - x
        predicted, actual = -dot(s, gradient + dot(matrix, s) / 2), oracle.loss(x) - oracle.loss(trial)
        # The loss is a sum of squared differences of larger numbers, and carries their rounding.
        loss, terms = oracle.loss(x), fits.size_of_terms(oracle.gauss_newton(x), x)
        noise = SLACK * torch.finfo(x.dtype).eps * (loss + (loss * terms).sqrt() / 4)
        gain = torch.where((actual - predicted).abs() <= noise, 1.0, actual / predicted.abs())
        evaporates = (new_lengths < _EVAPORATION * lengths).any() & (state.refusals < _MOST_REFUSALS) & (gain > 0)
        accepted = (gain > _LEAST_GAIN) & (actual >= -noise) & (new_lengths.sum() < torch.inf) & ~evaporates

        shrink = torch.where(state.age > _PATIENCE, _CAREFUL_SHRINK, settings.shrink + torch.zeros_like(gain))
        factor = torch.where(accepted, (1 - (2 * gain - 1) ** 3).clamp_min(shrink), state.growth)
        return Damped(
            oracle.choose(accepted | restarts, trial, x),
            torch.where(restarts, _RESTART_DAMPING, state.damping * factor).clamp(_LEAST_DAMPING, _MOST_DAMPING),
            torch.where(accepted | restarts, 2.0, (2 * state.growth).clamp_max(_MOST_GROWTH)),
            scale,
            (state.refusals + evaporates) * ~restarts,
            state.origin,
            state.age + 1,
        )
