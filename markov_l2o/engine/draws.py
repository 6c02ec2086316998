"""The α and η of each run. They follow from the seeds alone, whichever engine, thread or batch takes the run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..utils import trees
from ..utils.isolation import derive
from .sampler import Sampler

Numbers = NDArray[np.int64]

_DRAWS_AT_ONCE, _NUMBERS_AT_ONCE = 4096, 2**15
"""Enough to hide the cost of calling a distribution, and little to waste on runs that have stopped."""

_ONE_BY_ONE = 16
"""Draws at once, if each takes a call of its own and so nothing is gained by more."""
_FIRST_STRETCH, _FIRST_NUMBERS = 32, 2048
"""A run with a seed of its own starts with so many numbers, which take as long to draw as the call itself."""


class Noise(Protocol):
    """A source of η. Engines ask for it a stretch of steps at a time."""

    def stretch(self, runs: Numbers, taken: int) -> tuple[int, Sequence[Tensor]]:
        """For runs that have taken so many steps, a number of further steps and their η, as (run, step, …) leaves."""


@dataclass(frozen=True, eq=False)
class GivenNoise:
    """Leaves with a row for each run and a column for each step."""

    leaves: Sequence[Tensor]

    def stretch(self, runs: Numbers, taken: int) -> tuple[int, Sequence[Tensor]]:
        return self.leaves[0].shape[1] - taken, [leaf[runs, taken:] for leaf in self.leaves]


@dataclass(frozen=True, eq=False)
class Draws:
    """Draws for n runs. With one seed, neighbouring runs are drawn together; with n, each has its own."""

    sampler: Sampler
    n: int
    seeds: int | Sequence[int]
    t_max: int = 1

    @property
    def size(self) -> int:
        return sum(leaf.numel() for leaf in trees.leaves(self.sampler.example))

    @property
    def _most(self) -> int:
        return (
            max(min(_DRAWS_AT_ONCE, _NUMBERS_AT_ONCE // max(self.size, 1)), 1)
            if self.sampler.vectorised
            else _ONE_BY_ONE
        )

    def stretch(self, runs: Numbers, taken: int) -> tuple[int, Sequence[Tensor]]:
        """Stretches double in length, so that a run uses at least half of what is drawn for it."""
        first = 0 if isinstance(self.seeds, int) else _FIRST_NUMBERS // max(self.size, 1) * self.sampler.vectorised
        length = min(max(taken, first, _FIRST_STRETCH), self._most, self.t_max - taken % self.t_max)
        together = self._most // length if isinstance(self.seeds, int) else 1
        groups, starts = np.unique(runs // together, return_index=True)
        parts = []
        for group, members in zip(groups.tolist(), np.split(runs % together, starts[1:]), strict=True):
            count = min(together, self.n - group * together)
            seed = (self.seeds, group) if isinstance(self.seeds, int) else self.seeds[group]
            leaves = self.sampler.draw_leaves(count * length, derive(self.sampler.what, seed, taken))
            leaves = [leaf.reshape(count, length, *leaf.shape[1:]) for leaf in leaves]
            parts.append(leaves if len(members) == count else [leaf[members] for leaf in leaves])
        return length, [torch.cat(column) for column in zip(*parts, strict=True)]
