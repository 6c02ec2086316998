"""What the shards of one rollout share: their inputs, and the tables that they fill."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from .draws import Noise
from .memory import require_memory

CURVE_FIELDS = {"loss": "loss", "residual": "residual", "iterates": "x"}
"""The field of the stats that each curve follows."""


@dataclass
class Job:
    """`stats` has a row for each run. `curves`, by field, have a row for each step and a column for each run."""

    stats: dict[str, Tensor]
    curves: dict[str, Tensor]
    noise: Noise | None
    errors: dict[int, str] = field(default_factory=dict)
    cancelled: bool = False

    @classmethod
    def empty(
        cls, example: dict[str, Tensor], n: int, horizon: int, keep: Collection[str], noise: Noise | None
    ) -> "Job":
        stats = {name: torch.empty(n, *like.shape, dtype=like.dtype) for name, like in example.items()}
        curves = {}
        for name, source in CURVE_FIELDS.items():
            if name in keep:  # Rows that no run reaches are never touched, and so take no memory.
                shape = horizon + 1, *stats[source].shape
                require_memory(math.prod(shape), f"keeping {name} for {horizon:,} steps", "keep less, as in keep=()")
                curves[source] = torch.empty(shape, dtype=stats[source].dtype)
        return cls(stats, curves, noise)


class Runner(Protocol):
    """An engine, set up for one kernel."""

    threaded: bool
    """Whether shards gain by running side by side."""

    def shard_size(self, n: int, cores: int) -> int: ...

    def run(self, job: Job, runs: range, inputs: Sequence[Tensor]) -> None:
        """Take some runs from start to end. `inputs` are those of the transition's `begin`, with a row for each."""
