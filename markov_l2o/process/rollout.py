"""The one rollout behind sampling, training, certifying and solving.

A batch of fixed width works through a block of runs. When enough of them have finished they leave, and waiting ones
take their places, so the long tail of the stopping times is paid for once in a block. A large block starts as two
lanes on two threads, which merge for the tail. Unlike torch's own threads, lanes round alike on any number of cores.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .. import trees
from ..algorithm import Alpha
from ..errors import describe
from ..instances import Theta
from ..isolation import Stream, derive, lock_is_held, one_thread
from ..precision import CPU
from .kernel import Kernel
from .ledger import Status
from .memory import require_memory
from .runs import Runs
from .tape import Function

Noise = Callable[[Tensor, Tensor], Sequence[Tensor]]
"""Maps the numbers of some runs, and the steps they have taken, to the leaves of their next η."""

_STEPS_BETWEEN_SYNCS = 16
_CURVE_FIELDS = {"loss": "loss", "residual": "residual", "iterates": "x"}


class _Batch(NamedTuple):
    """`ids` numbers the runs; rows that only fill the batch have the number n."""

    ids: Tensor
    leaves: Sequence[Tensor]

    def rows(self, index: Tensor | slice) -> "_Batch":
        if isinstance(index, slice):
            return _Batch(self.ids[index], [leaf[index] for leaf in self.leaves])
        return _Batch(self.ids.index_select(0, index), [leaf.index_select(0, index) for leaf in self.leaves])


def _joined(batches: Sequence[_Batch]) -> _Batch:
    if len(batches) == 1:
        return batches[0]
    columns = zip(*(batch.leaves for batch in batches), strict=True)
    return _Batch(torch.cat([batch.ids for batch in batches]), [torch.cat(column) for column in columns])


@dataclass
class _Job:
    """What the lanes of one rollout share. `curves` have a row for each step and a column for each run."""

    kernel: Kernel
    theta: Theta
    n: int
    alpha: Alpha | None
    noise: Noise | None
    keep: Collection[str]
    horizon: int
    finished: list[_Batch] = field(default_factory=list)
    curves: dict[str, Tensor] = field(default_factory=dict)
    cancelled: bool = False

    def __post_init__(self) -> None:
        for name, source in _CURVE_FIELDS.items():
            if name in self.keep:  # Rows that no run reaches are never touched, and so take no memory.
                like = self.kernel.example[self.kernel.fields.index(source)]
                shape = self.horizon + 1, self.n + 1, *like.shape
                require_memory(
                    math.prod(shape), f"keeping {name} for {self.horizon:,} steps", "keep less, as in keep=()"
                )
                self.curves[name] = torch.empty(shape, dtype=like.dtype, device=self.kernel.device)


def rollout(
    kernel: Kernel,
    theta: Theta,
    n: int,
    seed: int,
    *,
    alpha: Alpha | None = None,
    noise: Noise | None = None,
    keep: Collection[str] = (),
    horizon: int | None = None,
) -> Runs:
    """Run n problems for at most `horizon` steps. Unless given, each run draws its own α and η from `seed`."""
    # Once glibc has freed a block this large, it stops returning each temporary's pages to the system.
    torch.empty(31 * 2**20, dtype=torch.uint8)
    job = _Job(kernel, theta, n, alpha, noise, keep, horizon or kernel.problem.t_max)
    first, second = (_Lane(job, Stream(derive(seed, "lane", i))) for i in range(2))
    with one_thread():
        if n < 2 * kernel.lane_size:
            first.run(first.arrivals(0, n), 0)
        else:
            rest = [batch for batch in _side_by_side(job, first, second) if len(batch.ids)]
            if rest:
                first.run(iter([_joined(rest)]), 0)
        return _result(job, [first, second])


def _side_by_side(job: _Job, first: "_Lane", second: "_Lane") -> list[_Batch]:
    """Each lane works through half of the runs, until too few are left to keep a thread busy."""

    def work(lane: _Lane, start: int, stop: int) -> _Batch:
        with one_thread():
            return lane.run(lane.arrivals(start, stop), int(job.kernel.lane_size) // 2)

    if lock_is_held():  # Another thread could not run users' code.
        return [work(first, 0, job.n // 2), work(second, job.n // 2, job.n)]
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(work, second, job.n // 2, job.n)
        try:
            return [work(first, 0, job.n // 2), future.result()]
        except BaseException:
            job.cancelled = True
            raise


class _Lane:
    def __init__(self, job: _Job, stream: Stream) -> None:
        self.job, self.kernel, self.stream = job, job.kernel, stream
        self.at = {name: position for position, name in enumerate(job.kernel.fields)}
        self.alphas: list[Alpha] = []
        self.error: str | None = None

    def arrivals(self, start: int, stop: int) -> Iterator[_Batch]:
        """The runs with these numbers at t = 0, a batch at a time."""
        job, kernel = self.job, self.kernel
        for first in range(start, stop, kernel.width):
            ids = torch.arange(first, min(first + kernel.width, stop))
            rows = slice(first, first + len(ids))
            own = kernel.own(kernel.alpha.draw(len(ids), self.stream) if job.alpha is None else job.alpha)
            own = own if job.alpha is None else trees.take(own, rows)
            if "alpha" in job.keep:
                self.alphas.append(own)
            theta = {key: job.theta[key][rows] for key in kernel.problem.examples[0]}
            inputs = [leaf.to(kernel.device) for leaf in trees.leaves((torch.full_like(ids, job.horizon), theta, own))]
            yield self._logged(_Batch(ids.to(kernel.device), self._isolated(kernel.begin, inputs, self._stillborn)[0]))

    def run(self, arrivals: Iterator[_Batch], few: int) -> _Batch:
        """Step until at most `few` runs are left, and return those."""
        kernel, batch = self.kernel, next(arrivals)
        waiting, raised = next(arrivals, None), False
        while not self.job.cancelled:
            running = batch.leaves[self.at["status"]] == Status.RUNNING.value
            count, size = int(running.sum()), len(batch.ids)
            enough = count <= 0.7 * size if waiting is not None else count <= few or self._size_for(count) < size
            if enough or raised:
                ledgers = _Batch(batch.ids, batch.leaves[: len(self.at)])
                self.job.finished.append(ledgers.rows((~running).nonzero()[:, 0]))
                parts = [batch.rows(running.nonzero()[:, 0])]
                while waiting is not None and (room := kernel.width - count):
                    parts.append(waiting.rows(slice(room)))
                    count += len(parts[-1].ids)
                    waiting = waiting.rows(slice(room, None)) if len(waiting.ids) > room else next(arrivals, None)
                if waiting is None and count <= few:
                    return _joined(parts)
                batch = self._filled(_joined(parts))
            for _ in range(1 if kernel.device == CPU else _STEPS_BETWEEN_SYNCS):
                batch, raised = self._step(batch)
        return batch

    def _step(self, batch: _Batch) -> tuple[_Batch, bool]:
        kernel, noise = self.kernel, self.job.noise
        if noise is None:
            eta = kernel.noise.draw_leaves(len(batch.ids), self.stream)
        else:
            eta = noise(batch.ids, batch.leaves[self.at["steps"]])
        inputs = [*batch.leaves, *(leaf.to(kernel.device, non_blocking=True) for leaf in eta)]
        leaves, raised = self._isolated(kernel.advance, inputs, lambda row: self._failed(row[: len(batch.leaves)]))
        return self._logged(_Batch(batch.ids, leaves)), raised

    def _logged(self, batch: _Batch) -> _Batch:
        for name, table in self.job.curves.items():
            table.index_put_((batch.leaves[self.at["steps"]], batch.ids), batch.leaves[self.at[_CURVE_FIELDS[name]]])
        return batch

    def _isolated(
        self, function: Function, inputs: Sequence[Tensor], failure: Callable[[Sequence[Tensor]], Sequence[Tensor]]
    ) -> tuple[Sequence[Tensor], bool]:
        """Call `function`, halving the batch on an exception until the runs that raise stand alone."""
        try:
            return function(*inputs), False
        except Exception as error:
            if len(inputs[0]) == 1:
                self.error = self.error or describe(error)
                return failure(inputs), True
        half = len(inputs[0]) // 2
        halves = [[leaf[rows] for leaf in inputs] for rows in (slice(half), slice(half, None))]
        parts = [self._isolated(function, part, failure)[0] for part in halves]
        return list(map(torch.cat, zip(*parts, strict=True))), True

    def _failed(self, row: Sequence[Tensor]) -> Sequence[Tensor]:
        leaves, status = list(row), row[self.at["status"]]
        leaves[self.at["status"]] = torch.where(status == Status.RUNNING.value, Status.DIVERGED.value, status)
        return leaves

    def _stillborn(self, _: Sequence[Tensor]) -> Sequence[Tensor]:
        """A run that raised at its start has no values of its own, so it gets NaN of the right shapes."""
        blank = [torch.full_like(leaf, math.nan if leaf.is_floating_point() else 0) for leaf in self.kernel.example]
        return self._failed([leaf[None].to(self.kernel.device) for leaf in blank])

    def _size_for(self, count: int) -> int:
        """Batches come in a few sizes, because each has its own tape. In the smallest, overhead is all the cost."""
        if not self.kernel.transition.vectorised:
            return count
        size = max(2 ** (count - 1).bit_length(), self.kernel.width // 32)
        three_quarters = 4 * count <= 3 * size and 2 * size >= self.kernel.width and size >= 4
        return min(3 * size // 4 if three_quarters else size, self.job.n)

    def _filled(self, batch: _Batch) -> _Batch:
        count = len(batch.ids)
        size = self._size_for(count)
        if size == count:
            return batch
        ids, leaves = batch.rows(torch.arange(size, device=batch.ids.device) % count)
        ids[count:], leaves[self.at["status"]][count:] = self.job.n, Status.TIMED_OUT.value
        return _Batch(ids, leaves)


def _result(job: _Job, lanes: Sequence[_Lane]) -> Runs:
    kernel, finished = job.kernel, _joined(job.finished)
    leaves = finished.rows(finished.ids.argsort()[: job.n]).leaves
    ledger = {name: leaf.cpu() for name, leaf in zip(kernel.fields, leaves, strict=True) if name != "horizon"}
    kept = {"theta": job.theta, "x": kernel.problem.unflatten(ledger["x"])}
    if "alpha" in job.keep:
        kept["alpha"] = trees.concatenate([part for lane in lanes for part in lane.alphas])
    for name, table in job.curves.items():
        last, length = ledger[_CURVE_FIELDS[name]][:, None], int(ledger["steps"].max()) + 1
        stopped = torch.arange(length) >= ledger["steps"][:, None]
        curve = table[:length, : job.n].cpu().transpose(0, 1)
        curve = torch.where(stopped.reshape(stopped.shape + (1,) * (last.dim() - 2)), last, curve)
        kept[name] = kernel.problem.unflatten(curve) if name == "iterates" else curve
    del ledger["x"]
    error = next((lane.error for lane in lanes if lane.error), None)
    return Runs(kernel.setting, ledger, {name: kept[name] for name in kept if name in job.keep}, error)
