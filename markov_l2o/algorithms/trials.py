"""Judging a trial point, also where its change in the loss is lost in rounding."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..interface.oracle import Oracle, slack
from .secants import dot

ARMIJO = 1e-4
"""The share of the decrease that the slope promises which a step must achieve. It is the textbooks' value."""
_BACKTRACKING = 0.1, 0.5
"""The limits of the factor after a rejection, also the textbooks'."""


class Trial(NamedTuple):
    """A step s along which the loss had the initial `slope`, changed by `change`, and its gradient changed by y."""

    y: Tensor
    slope: Tensor
    sy: Tensor
    change: Tensor
    finite: Tensor

    @classmethod
    def of(cls, gradient: Tensor, s: Tensor, y: Tensor, change: Tensor, noise: Tensor) -> "Trial":
        """Where the two agree to within `noise`, the gradients measure the change better than the losses do."""
        finite, y = (change + y.sum()).abs() < torch.inf, y.nan_to_num(0, 0, 0)
        slope, sy = dot(gradient, s), dot(s, y)
        estimate = slope + sy / 2
        return cls(y, slope, sy, torch.where((change - estimate).abs() <= noise, estimate, change), finite)

    @property
    def descends(self) -> Tensor:
        """Armijo's condition."""
        return self.finite & (self.change <= ARMIJO * self.slope)

    @property
    def shrink(self) -> Tensor:
        """The factor for the next try after a rejection, from a parabola through what is known."""
        return (self.slope / (2 * (self.slope - self.change))).detach().nan_to_num(0, 0, 0).clamp(*_BACKTRACKING)


def keep_better(oracle: Oracle, trial: Tensor, x: Tensor, finite: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The better of two points, and whether it is the trial. One that solves the problem wins a tie within `noise`."""
    best, objective = oracle.objective(x), oracle.objective(trial)
    solves = (objective <= best + noise) & oracle.check(trial)[1]
    better = finite & ((objective <= best + slack(best) / 2) | solves)
    return oracle.choose(better, trial, x), better
