"""The one rollout behind sampling, training, certifying and solving.

A batch of fixed width works through a block of runs. When enough of them have finished they leave, and waiting ones
take their places, so the long tail of the stopping times is paid for once in a block.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import trees
from ..algorithm import Alpha
from ..errors import describe
from ..instances import Theta
from ..isolation import Stream, derive, one_thread
from ..precision import CPU
from .kernel import Kernel
from .ledger import Status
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

    def followed_by(self, other: "_Batch") -> "_Batch":
        if not len(self.ids):
            return other
        return _Batch(
            torch.cat([self.ids, other.ids]), list(map(torch.cat, zip(self.leaves, other.leaves, strict=True)))
        )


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
    with one_thread():
        return _Rollout(kernel, n, seed, noise, keep, horizon or kernel.problem.t_max).run(theta, alpha)


class _Rollout:
    def __init__(self, kernel: Kernel, n: int, seed: int, noise: Noise | None, keep: Collection[str], horizon: int):
        self.kernel, self.n, self.keep, self.horizon = kernel, n, keep, horizon
        self.stream = Stream(derive(seed, "runs"))
        self.noise = noise or (lambda ids, _: kernel.noise.draw_leaves(len(ids), self.stream))
        self.at = {name: position for position, name in enumerate(kernel.fields)}
        self.finished: list[_Batch] = []
        self.alphas: list[Alpha] = []
        self.curves: dict[str, Tensor] = {}
        self.ticks = 0
        self.error: str | None = None

    def run(self, theta: Theta, alpha: Alpha | None) -> Runs:
        kernel, arrivals = self.kernel, self._arrivals(theta, alpha)
        batch = next(arrivals)
        waiting, raised = next(arrivals, None), True
        while True:
            running = batch.leaves[self.at["status"]] == Status.RUNNING.value
            count, size = int(running.sum()), len(batch.ids)
            if count < size and (raised or self._should_regroup(count, size, waiting is not None)):
                self.finished.append(_Batch(batch.ids, batch.leaves[: len(self.at)]).rows((~running).nonzero()[:, 0]))
                batch = batch.rows(running.nonzero()[:, 0])
                while waiting is not None and (room := kernel.width - len(batch.ids)):
                    batch = batch.followed_by(waiting.rows(slice(room)))
                    waiting = waiting.rows(slice(room, None)) if len(waiting.ids) > room else next(arrivals, None)
                if not len(batch.ids):
                    return self._result(theta)
                batch = self._filled(batch)
            for _ in range(1 if kernel.device == CPU else _STEPS_BETWEEN_SYNCS):
                batch, raised = self._step(batch)

    def _arrivals(self, theta: Theta, alpha: Alpha | None) -> Iterator[_Batch]:
        """The runs at t = 0, a batch at a time."""
        kernel = self.kernel
        for first in range(0, self.n, kernel.width):
            ids = torch.arange(first, min(first + kernel.width, self.n))
            rows = slice(first, first + len(ids))
            own = kernel.own(kernel.alpha.draw(len(ids), self.stream) if alpha is None else alpha)
            own = own if alpha is None else trees.take(own, rows)
            if "alpha" in self.keep:
                self.alphas.append(own)
            ordered = {key: theta[key][rows] for key in kernel.problem.examples[0]}
            inputs = [
                leaf.to(kernel.device) for leaf in trees.leaves((torch.full_like(ids, self.horizon), ordered, own))
            ]
            batch = _Batch(ids.to(kernel.device), self._isolated(kernel.begin, inputs, self._stillborn)[0])
            self._record(batch)
            yield batch

    def _step(self, batch: _Batch) -> tuple[_Batch, bool]:
        eta = self.noise(batch.ids, batch.leaves[self.at["steps"]])
        inputs = [*batch.leaves, *(leaf.to(self.kernel.device, non_blocking=True) for leaf in eta)]
        leaves, raised = self._isolated(self.kernel.advance, inputs, lambda row: self._failed(row[: len(batch.leaves)]))
        batch = _Batch(batch.ids, leaves)
        self.ticks += 1
        self._record(batch)
        return batch, raised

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
        """Batches come in a few sizes, because each has its own tape. Below a 64th of the width, overhead is all the cost."""
        if not self.kernel.transition.vectorised:
            return count
        return max(2 ** (count - 1).bit_length(), min(self.kernel.width // 64, self.n))

    def _should_regroup(self, count: int, size: int, refill: bool) -> bool:
        return not count or self._size_for(count) < size or (refill and count <= 0.7 * size)

    def _filled(self, batch: _Batch) -> _Batch:
        count = len(batch.ids)
        size = min(self._size_for(count), self.n)
        if size == count:
            return batch
        ids, leaves = batch.rows(torch.arange(size, device=batch.ids.device) % count)
        ids[count:], leaves[self.at["status"]][count:] = self.n, Status.TIMED_OUT.value
        return _Batch(ids, leaves)

    def _record(self, batch: _Batch) -> None:
        for name, field in _CURVE_FIELDS.items():
            if name in self.keep:
                values = batch.leaves[self.at[field]]
                curve = self.curves.get(name, values.new_empty(self.n + 1, 0, *values.shape[1:]))
                if curve.shape[1] <= min(self.ticks, self.horizon):
                    extra = min(max(curve.shape[1], 32), self.horizon + 1 - curve.shape[1])
                    curve = torch.cat([curve, values.new_empty(self.n + 1, extra, *values.shape[1:])], 1)
                self.curves[name] = curve.index_put_((batch.ids, batch.leaves[self.at["steps"]]), values)

    def _result(self, theta: Theta) -> Runs:
        kernel = self.kernel
        order = torch.cat([batch.ids for batch in self.finished]).argsort()[: self.n]
        ledger = {
            name: torch.cat([batch.leaves[position] for batch in self.finished]).index_select(0, order).cpu()
            for name, position in self.at.items()
            if name not in ("start", "horizon")
        }
        kept = {"theta": theta, "x": kernel.problem.unflatten(ledger.pop("x"))}
        if self.alphas:
            kept["alpha"] = trees.concatenate(self.alphas)
        held = (
            torch.minimum(torch.arange(int(ledger["steps"].max()) + 1), ledger["steps"][:, None]) if self.curves else 0
        )
        for name, curve in self.curves.items():
            curve = curve.cpu()[torch.arange(self.n)[:, None], held]
            kept[name] = kernel.problem.unflatten(curve) if name == "iterates" else curve
        return Runs(kernel.setting, ledger, {name: kept[name] for name in kept if name in self.keep}, self.error)
