"""What runs cost, by a model and not by a clock, so that choices and budgets follow from the seed alone."""

from typing import NamedTuple

from ..utils import trees
from .graph import Graph
from .sampler import Sampler

_OPERATION, _NUMBER_WRITTEN = 4e-6, 0.45e-9
"""Seconds for torch to dispatch one operation, and to write one number."""

UNCAPTURED_STEP, UNCAPTURED_DRAW = 2e-3, 1e-3
"""Seconds for code that cannot be looked into: a few times what a plain step or a plain draw takes."""

_DRAW, _NUMBER_DRAWN = 4e-7, 2e-8
"""Seconds for one draw in a batch, and for each of its numbers."""


class RunTime(NamedTuple):
    """Seconds on one core for a run's `start` and for each `step`, in a full batch.

    A step of a batch takes `overhead` at least, however few its runs.
    """

    start: float
    step: float
    overhead: float = 0.0

    def of(self, steps: float) -> float:
        """The seconds of one run."""
        return self.start + steps * self.step


def in_torch(step: Graph | None, width: int | None) -> RunTime:
    """For batches of `width` runs, or for one run at a time."""
    if step is None:
        return RunTime(UNCAPTURED_STEP, UNCAPTURED_STEP)
    overhead = _OPERATION * len(step.calls)
    each = overhead / (width or 1) + _NUMBER_WRITTEN * step.work
    return RunTime(each, each, overhead)


def seconds_to_draw(sampler: Sampler | None) -> float:
    """The seconds of one draw of θ or η."""
    size = sum(leaf.numel() for leaf in trees.leaves(sampler.example)) if sampler else 0
    if sampler is None or not size:
        return 0.0
    return _NUMBER_DRAWN * size + (_DRAW if sampler.vectorised else UNCAPTURED_DRAW)
