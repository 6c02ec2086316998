"""The learned algorithm for sums of squares."""

from dataclasses import dataclass

import torch

from ...interface.algorithm import Alpha
from ...interface.examples import MOST_FOR_CURVATURE, Examples
from ...interface.problem import Problem
from ..classical.levenberg_marquardt import LevenbergMarquardt, Settings
from ..parameters import normal


@dataclass(frozen=True)
class LearnedLevenbergMarquardt(LevenbergMarquardt):
    """Levenberg-Marquardt with a learned first damping λ, a learned pace at which λ falls, and a learned scaling D.

    A step solves (JᵀJ + λD)·s = −Jᵀr, as in `LevenbergMarquardt` (Moré, 1978).
    D is at least a learned share of the diagonal that JᵀJ has at the solutions of prior problems, so a parameter that
    hardly matters at the start cannot run away. It forgets earlier, longer columns at a learned rate. `learn` wraps it
    in `LearnedStart`, which predicts the start from the data.
    """

    def prior(self, problem: Problem) -> Alpha:
        return {
            "typical": torch.zeros(problem.dimension),
            "damping": normal("damping", -8.0, 3.0),
            "shrink": normal("shrink", -2.5, 1.0),
            "memory": normal("memory", 1.0, 2.0),
            "floor": normal("floor", -3.0, 2.0),
        }

    def calibrate(self, problem: Problem, examples: Examples) -> Alpha:
        """The median diagonal of the Hessian, from differences of gradients."""
        start, end = examples.start[:MOST_FOR_CURVATURE], examples.end[:MOST_FOR_CURVATURE]
        steps = torch.finfo(end.dtype).eps ** 0.5 * (end.abs() + (end - start).abs())
        changes = examples.gradients(end[:, None] + steps.diag_embed()) - examples.gradients(end[:, None])
        return {"typical": (changes.diagonal(0, 1, 2) / steps).nan_to_num(0, 0, 0).clamp_min(0).median(0).values}

    def settings(self, alpha: Alpha) -> Settings:
        floor = alpha["floor"].exp() * alpha["typical"]
        return Settings(alpha["damping"].exp(), alpha["shrink"].sigmoid(), alpha["memory"].sigmoid(), floor)
