"""The torch engine: the runs of a shard step together, and the batch shrinks as they finish.

Torch's rounding depends on the shape of a batch. So shards follow from the job alone, and never from the cores.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..utils.errors import describe
from ..utils.isolation import LOCK
from ..utils.precision import CPU
from .capture import Function
from .graph import Graph
from .job import Job
from .stats import Status
from .tape import Batched
from .transition import Layout

_STEPS_BETWEEN_SYNCS = 16
"""Looking at which runs have finished makes a GPU wait, so it is done only so often."""
_LOOPED_SHARD = 16
"""Runs in a shard that is not batched. It only spreads the cost of setting a shard up."""
_FEWEST_SHARDS, _NARROWEST_SHARD = 4, 6
"""A job that is smaller than a few batches is still cut into so many shards, for the cores, but none is narrower than
this part of a full batch, where overhead would take over."""


def _looped(function: Function, *batch: Tensor) -> list[Tensor]:
    with LOCK:
        results = [function(*leaves) for leaves in zip(*batch, strict=True)]
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


class Lockstep:
    """With a `width`, `begin` and `step` are graphs that take up to so many runs at once. Otherwise they are looped."""

    def __init__(
        self, begin: Function, step: Function, layout: Layout, device: torch.device, width: int | None
    ) -> None:
        self.layout, self.device, self.width, self.threaded = layout, device, width, bool(width) and device == CPU
        self._at = {name: position for position, name in enumerate(layout.stats)}
        self._wrapped_step = step
        self.begin: Function = Batched(begin) if width else partial(_looped, begin)
        self.step: Function = Batched(self._step_unless_finished) if width else partial(_looped, step)

    @staticmethod
    def obstacle(graphs: Sequence[Graph]) -> str | None:
        """Why `vmap` cannot map these graphs over a batch, if it cannot."""
        for call in (call for graph in graphs for call in graph.calls):
            if any(value.constant is not None and value.constant.layout != torch.strided for value in call.operands):
                return f"{call.line} uses a sparse tensor"
        return None

    def _step_unless_finished(self, *leaves: Tensor) -> list[Tensor]:
        """A finished run may stay in the batch for a while, but its stats no longer change."""
        new, running = list(self._wrapped_step(*leaves)), leaves[self._at["status"]] == Status.RUNNING.value
        return [torch.where(running, new[i], leaves[i]) for i in range(len(self._at))] + new[len(self._at) :]

    def shard_size(self, n: int, cores: int) -> int:
        if not (self.width and self.threaded):
            return self.width or _LOOPED_SHARD
        shards = max(math.ceil(n / self.width), min(_FEWEST_SHARDS, _NARROWEST_SHARD * n // self.width), 1)
        return math.ceil(n / shards)

    def _size_for(self, count: int, most: int) -> int:
        """Batches come in a few sizes, because each has its own tape. In the smallest, overhead is all the cost."""
        if not self.width:
            return count
        size = max(2 ** (count - 1).bit_length(), self.width // 32)
        three_quarters = 4 * count <= 3 * size and 2 * size >= self.width and size >= 4
        return min(3 * size // 4 if three_quarters else size, most)

    def run(self, job: Job, runs: range, inputs: Sequence[Tensor]) -> None:
        ids, inputs = torch.arange(runs.start, runs.stop), [leaf.to(self.device) for leaf in inputs]
        carried, raised = self._isolated(job, ids, self.begin, inputs, at_start=True)
        fixed, eta = inputs[len(inputs) - self.layout.shared_inputs :], []
        taken = drawn_from = drawn_to = 0
        rows, history = torch.arange(len(ids)), [self._logged(job, carried)]
        while True:
            if raised or self.device == CPU or taken % _STEPS_BETWEEN_SYNCS == 0 or taken == drawn_to:
                self._write_curves(job, ids, history)
                running = (carried[self._at["status"]] == Status.RUNNING.value).cpu()
                size = self._size_for(count := int(running.sum()), len(ids))
                if not count or size < len(ids) or raised or job.cancelled:
                    for name, position in self._at.items():
                        job.stats[name][ids] = carried[position].cpu()
                    if not count or job.cancelled:
                        return
                    kept = running.nonzero()[:, 0][torch.arange(size) % count]  # Copies of a run fill the batch.
                    ids, rows, kept = ids[kept], rows[kept], kept.to(self.device)
                    carried, fixed = ([leaf.index_select(0, kept) for leaf in part] for part in (carried, fixed))
            if job.noise is not None and taken == drawn_to:
                distinct, rows = ids.unique(return_inverse=True)
                length, leaves = job.noise.stretch(distinct.numpy(), taken)
                eta, drawn_from, drawn_to = [leaf.to(self.device) for leaf in leaves], taken, taken + length
            now = [leaf[:, taken - drawn_from].index_select(0, rows.to(self.device)) for leaf in eta]
            carried, raised = self._isolated(job, ids, self.step, [*carried, *fixed, *now], at_start=False)
            history.append(self._logged(job, carried))
            taken += 1

    def _logged(self, job: Job, carried: Sequence[Tensor]) -> list[Tensor]:
        return [carried[self._at[name]] for name in ("steps", *job.curves)]

    @staticmethod
    def _write_curves(job: Job, ids: Tensor, history: list[list[Tensor]]) -> None:
        """Curves are kept on the host, so a GPU holds only a few steps of them."""
        for steps, *values in history:
            for table, value in zip(job.curves.values(), values, strict=True):
                table.index_put_((steps.cpu(), ids), value.cpu())
        history.clear()

    def _isolated(
        self, job: Job, ids: Tensor, function: Function, inputs: Sequence[Tensor], at_start: bool
    ) -> tuple[Sequence[Tensor], bool]:
        """Call `function`, halving the batch on an exception until the runs that raise stand alone."""
        try:
            return function(*inputs), False
        except Exception as error:
            if len(ids) == 1:
                return self._failed(job, int(ids), error, None if at_start else inputs), True
        halves = slice(len(ids) // 2), slice(len(ids) // 2, None)
        parts = [
            self._isolated(job, ids[rows], function, [leaf[rows] for leaf in inputs], at_start)[0] for rows in halves
        ]
        return list(map(torch.cat, zip(*parts, strict=True))), True

    def _failed(self, job: Job, run: int, error: Exception, before: Sequence[Tensor] | None) -> list[Tensor]:
        """The run keeps its last values. If it raised at its start it has none, and gets NaN."""
        if before is None:
            blanks = (
                torch.full_like(leaf, math.nan if leaf.is_floating_point() else 0) for leaf in self.layout.carried
            )
            before = [leaf[None].to(self.device) for leaf in blanks]
        leaves = list(before[: len(self.layout.carried)])
        if leaves[self._at["status"]] == Status.RUNNING.value:
            job.errors[run] = describe(error)
            leaves[self._at["status"]] = torch.full_like(leaves[self._at["status"]], Status.DIVERGED.value)
        return leaves
