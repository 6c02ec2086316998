"""Reference answers on the prior problems, so that learning cannot buy steps with worse ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..engine.kernel import Kernel
from ..engine.rollout import Batch
from ..process.blocks import Problems
from ..process.reference import Best, Reference
from ..process.runs import run
from .checkpoint import Tensors
from .training import Training

_PROBES, _STARTS = 16, 8
"""So many problems, each from so many starts, show whether the class has several minima."""

_SHARE, _SHARE_FOR_SEVERAL = 0.03, 0.15
"""Of the budget: usually, and if the probes found several minima."""


class Answers(NamedTuple):
    """For the first so many prior problems: the best point, and the greatest loss that is as good.

    A run that stops with a gradient of `stationarity` may lie that much times its distance above the same minimum.
    """

    x: Tensor
    limit: Tensor
    stationarity: float
    has_several_minima: bool

    def take(self, rows: Tensor) -> "Answers":
        """Those of these problems. Where there is none, any loss is as good."""
        known = rows.clamp_max(len(self.x) - 1)
        return self._replace(x=self.x[known], limit=self.limit[known].where(rows == known, torch.inf))

    def are_better(self, loss: Tensor, x: Tensor) -> Tensor:
        """For each problem, whether a run that ended at x with this loss found a worse minimum."""
        return loss > self.limit + self.stationarity * (x - self.x).norm(dim=1)


def reference_answers(kernel: Kernel, problems: Problems, training: Training, seconds: float) -> Answers | None:
    """By the classical algorithm of `kernel`. None if there is no time even for one probe."""
    problem, rule, run_time = problems.problem, problems.problem.rule, training.run_time(kernel)
    horizon = min(problem.t_max, int(_SHARE * seconds / (_STARTS * run_time.step)))
    if not horizon:
        return None
    trial = run(kernel, Batch(problems.head(count := min(_PROBES // 4, problems.n)), count, horizon=horizon))
    each = 2 * run_time.of(float(trial.steps.where(~trial.timed_out, problem.t_max).double().mean()))
    if not (probes := min(_PROBES, problems.affordable, int(_SHARE * seconds / (_STARTS * each)))):
        return None
    slack = rule.stationarity or 0.0

    def solved(count: int, starts: int, pool: Tensor | None = None) -> Best:
        def work() -> Tensors:
            best = Reference(kernel, starts).solve(problems.head(count), training.next_seed(), pool)
            training.spent += count * starts * run_time.of(float(best.steps.double().mean()) / starts)
            return best._asdict()

        return Best(**training.once(work))

    own, best = solved(probes, 1), solved(probes, _STARTS)
    finished = own.loss.isfinite()
    several = bool((Answers(best.x, best.limit(), slack, False).are_better(own.loss, own.x) & finished).any())

    def affordable(share: float, seconds_each: float) -> int:
        return min(max(int(share * seconds / seconds_each), probes), problems.affordable)

    if several:
        starts, each = 2 * _STARTS, run_time.of(float(best.steps.double().mean()) / _STARTS)
        count = affordable(_SHARE_FOR_SEVERAL, each * starts * 2)
        best = solved(count, starts)
        # Other problems' solutions are better starts than random points are, so there is a second pass from them.
        best = best.or_else(solved(count, starts, best.x[best.loss.isfinite()]))
    else:
        best = solved(affordable(_SHARE, each), 1)
    return Answers(best.x, best.limit(), slack, several)
