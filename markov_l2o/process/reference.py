"""A thorough classical solve from several starts, against which the quality of answers is judged."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine.kernel import Kernel
from ..engine.rollout import Batch
from ..interface import instances
from ..interface.instances import Theta
from ..interface.penalties import Box
from ..utils import trees
from ..utils.isolation import derive, seeded
from .runs import run

RELATIVE, OF_THE_GAP = 1e-4, 1e-8
"""A loss is as good as the reference's if it exceeds that by at most the first share of it, plus the second share of
what the reference gained from the start. The second matters where the least loss is near 0."""

_SHORTER, _LEAST_STEPS = 10, 100
"""A run from a random start that has lost its way is cut at this part of `t_max`, but not before so many steps."""


class Best(NamedTuple):
    """For each problem: the least loss found, where it was, the loss at the start, and the steps of all its runs."""

    loss: Tensor
    x: Tensor
    first_loss: Tensor
    steps: Tensor

    def or_else(self, other: "Best") -> "Best":
        x = torch.where((other.loss < self.loss)[:, None], other.x, self.x)
        return Best(self.loss.minimum(other.loss), x, self.first_loss, self.steps + other.steps)

    def limit(self, tolerance: float = RELATIVE) -> Tensor:
        """The greatest loss that is as good."""
        return self.loss + tolerance * self.loss.abs() + OF_THE_GAP * (self.first_loss - self.loss).nan_to_num(0, 0, 0)


@dataclass(frozen=True, eq=False)
class Reference:
    """`kernel` runs the classical algorithm: from the problem's own start, and from random ones."""

    kernel: Kernel
    starts: int

    def solve(self, theta: Theta, seed: int, pool: Tensor | None = None) -> Best:
        """With a `pool` of points, the further starts are drawn from it."""
        n, generator = instances.count(theta), torch.Generator().manual_seed(seed)
        best, own = self._from(theta, None, seed), self._own_starts(theta)
        for number in range(1, self.starts):
            if pool is None:
                start = self._scattered(own, best.x, theta, generator, anywhere=number % 2 == 1)
            else:
                start = pool[torch.randint(len(pool), (n,), generator=generator)]
            best = best.or_else(self._from(theta, start, derive(seed, number)))
        return best

    def _from(self, theta: Theta, start: Tensor | None, seed: int) -> Best:
        """A run that timed out counts too, since its loss shows what can be reached."""
        t_max = self.kernel.problem.t_max
        horizon = t_max if start is None else max(t_max // _SHORTER, min(t_max, _LEAST_STEPS))
        runs = run(self.kernel, Batch(theta, instances.count(theta), seed, start=start, horizon=horizon), ["x"])
        loss = runs.final_loss.double().where(runs.solved if runs.setting.proves else ~runs.diverged, torch.inf)
        loss = loss.nan_to_num(torch.inf, torch.inf, torch.inf)
        return Best(loss, runs.flat_x, runs.stats["first_loss"].double(), runs.steps)

    def _own_starts(self, theta: Theta) -> Tensor:
        problem, n = self.kernel.problem, instances.count(theta)
        with seeded(0), self.kernel.transition.context():
            count = n if callable(problem.start) else 1
            return torch.stack([problem.initial_point(trees.take(theta, i)) for i in range(count)]).expand(n, -1)

    def _scattered(self, own: Tensor, best: Tensor, theta: Theta, generator: torch.Generator, anywhere: bool) -> Tensor:
        """Each coordinate of the start is scaled by a log-normal factor, and one that is 0 gets the size of the best
        point's. With `anywhere`, one that has two finite bounds is uniform between them."""
        normal = torch.randn(own.shape, dtype=own.dtype, generator=generator)
        size = best.nan_to_num(0, 0, 0).abs()
        size = (size + size.mean(1, keepdim=True)).where(size.any(1, keepdim=True), 1.0)
        start = torch.where(own != 0, own * normal.exp(), normal * size)
        if isinstance(box := self.kernel.problem.penalty, Box):
            lower, upper = torch.vmap(lambda row, x: box.limits(self.kernel.problem.shaped(x), row))(theta, own)
            lower, upper = lower.reshape(own.shape), upper.reshape(own.shape)
            inside = lower + (upper - lower) * torch.rand(own.shape, dtype=own.dtype, generator=generator)
            is_redrawn = (anywhere | (start < lower) | (start > upper)) & inside.isfinite()
            start = torch.where(is_redrawn, inside, start.clamp(lower, upper))
        return start
