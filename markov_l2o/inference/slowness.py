"""The one use of a clock in learning: to notice that code which cannot be captured is far slower than is usual."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from ..engine.kernel import Kernel
from ..engine.rollout import Batch, rollout
from ..engine.run_time import UNCAPTURED_DRAW, UNCAPTURED_STEP
from ..engine.sampler import Sampler
from ..utils import trees

_GRAIN = 5
"""Slowness is a power of this number, so that a busy machine seldom changes it."""

_TRIES = 3
"""The least of so many times counts, since a single one may have been interrupted."""


class Slowness(NamedTuple):
    """How many times longer than the model allows a `step` and a `draw` of θ take."""

    step: float
    draw: float

    @property
    def notes(self) -> tuple[str, ...]:
        slow = [what for what, factor in (("A step", self.step), ("A draw of θ", self.draw)) if factor > 1]
        return tuple(
            f"{what} is slow and cannot be captured, so its measured time set the amount of work. "
            "On another machine the same seed may give another result."
            for what in slow
        )


def _factor(work: Callable[[], object], allowed: float) -> float:
    least = math.inf
    for _ in range(_TRIES):
        began = time.perf_counter()
        work()
        if (least := min(least, time.perf_counter() - began)) < _GRAIN * allowed:
            return 1.0
    return float(_GRAIN ** round(math.log(least / allowed, _GRAIN)))


def timed(kernel: Kernel, theta: Sampler | None) -> Slowness:
    """Time a few steps and draws, unless they are captured and so have a model."""
    batch = Batch(trees.stack(kernel.problem.examples[:1]), 1, horizon=3)
    return Slowness(
        1.0 if kernel.graphs else _factor(lambda: rollout(kernel, batch), 4 * UNCAPTURED_STEP),
        1.0 if theta is None or theta.vectorised else _factor(lambda: theta.draw(8, 0), 8 * UNCAPTURED_DRAW),
    )
