"""Mini-batches of a loss that is an average over rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyro
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from ..utils.errors import whole_number
from .instances import Theta

_FEW_ROWS = 32
"""Up to this size Floyd's method is the quickest, though its work grows as the square."""


class Subset(TorchDistribution):
    """`size` of the numbers 0, …, count − 1, drawn uniformly without replacement."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.independent(constraints.nonnegative_integer, 1)

    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, size
        super().__init__(event_shape=torch.Size([size]), validate_args=False)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        if 1 < self.size <= _FEW_ROWS:
            return self._floyd(sample_shape)
        if self.count <= 4 * self.size**2:
            return torch.rand(*sample_shape, self.count, dtype=torch.float64).topk(self.size, sorted=False).indices
        rows = torch.randint(self.count, (*sample_shape, self.size))
        while (repeats := (rows.sort().values.diff() == 0).any(-1, keepdim=True)).any():  # One draw in 8 at most.
            rows = torch.where(repeats, torch.randint_like(rows, self.count), rows)
        return rows

    def _floyd(self, sample_shape: Sequence[int]) -> Tensor:
        """Row j is uniform up to a limit that grows by one each time, or is that limit if it repeats an earlier row."""
        limits = np.arange(self.count - self.size, self.count)
        uniform = torch.rand(self.size, math.prod(sample_shape), dtype=torch.float64).numpy()
        rows = (uniform * (limits[:, None] + 1)).astype(np.int64)
        for j in range(1, self.size):
            rows[j][(rows[:j] == rows[j]).any(0)] = limits[j]
        return torch.from_numpy(rows.T.copy()).reshape(*sample_shape, self.size)

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.zeros_like(value[..., 0], dtype=torch.float64) - math.log(math.comb(self.count, self.size))


@dataclass(frozen=True)
class Rows:
    """Declares that the loss averages over `count` rows: the first axis of the entries of θ named in `keys`.

    A step of a mini-batch algorithm sees `batch` of them.
    """

    keys: Sequence[str]
    count: int
    batch: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "keys", (self.keys,) if isinstance(self.keys, str) else tuple(self.keys))
        whole_number("batch", self.batch, 1, whole_number("count", self.count, 1))

    def sample(self) -> Tensor:
        """A Pyro program: one mini-batch of row numbers. Return it from an algorithm's `noise`."""
        return pyro.sample("rows", Subset(self.count, self.batch))

    def select(self, theta: Theta, rows: Tensor) -> Theta:
        """θ with only these rows of the entries that have rows."""
        entries = dict(dict.items(theta))  # This way, a θ that notes what is read does not take it for reading all.
        return entries | {key: theta[key][rows] for key in self.keys}
