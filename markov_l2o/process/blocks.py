"""Cutting a job into blocks of problems, and running them here or through an executor.

A block's problems and noise follow from the seed and the block's number alone, and its size from the problem alone.
So a result does not depend on who ran which block, and algorithms given one seed meet the same problems.
"""

import functools
import io
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

import cloudpickle

from ..engine.kernel import Kernel
from ..engine.memory import require_memory
from ..engine.rollout import Batch
from ..engine.sampler import Sampler, theta_sampler
from ..interface import instances
from ..interface.instances import Theta
from ..interface.problem import Problem
from ..interface.seen import Seen
from ..utils import trees
from ..utils.isolation import LOCK, derive, plain_torch
from .runs import Runs, join, run

Result = TypeVar("Result")

_BLOCK_NUMBERS, _SMALLEST_BLOCK, _LARGEST_BLOCK = 2**20, 4, 8192
"""A block has about so many numbers of x and θ, within those limits on its problems. That is work enough to repay
sending it to a worker, and little memory."""
_HEAD_NUMBERS, _SHORTEST_HEAD, _LONGEST_HEAD = 2**23, 16, 8192
"""Training holds a few copies of its problems, each of at most so many numbers, within those limits on problems."""

_MOST_IN_FLIGHT = 256
"""Blocks that are submitted at once. It keeps a large cluster busy, and memory independent of n."""


@dataclass(frozen=True, eq=False)
class Block:
    """Problems number `first` to `first + n − 1` of a job. They are `data`, or else drawn from `seed`."""

    first: int
    n: int
    seed: int
    data: Theta | None

    def theta(self, sampler: Sampler | None) -> Theta:
        """The block's problems, with a row for each."""
        if self.data is not None:
            return self.data
        assert sampler is not None
        with plain_torch():
            return sampler.draw(self.n, derive(self.seed, "theta"))


@dataclass(frozen=True, eq=False)
class Problems:
    """n problems of a class: the instances in `data`, or else draws that can be made again from `seed`."""

    problem: Problem
    n: int
    seed: int
    data: Theta | None = None
    _drawn: Theta = field(default_factory=dict, init=False)

    def blocks(self) -> Iterator[Block]:
        size = _BLOCK_NUMBERS // (self.problem.dimension + theta_size(self.problem))
        size = min(2 ** (max(size, _SMALLEST_BLOCK).bit_length() - 1), _LARGEST_BLOCK)
        for first in range(0, self.n, size):
            # A slice is copied, or pickling it would send all of the data.
            known = self.data or (self._drawn if self._drawn and first < instances.count(self._drawn) else None)
            data = known and {key: value[first : first + size].clone() for key, value in known.items()}
            yield Block(first, min(size, self.n - first), derive(self.seed, first), data)

    @functools.cached_property
    def sampler(self) -> Sampler | None:
        """What the blocks that hold no data are drawn from."""
        return theta_sampler(self.problem) if self.data is None else None

    def head(self, n: int) -> Theta:
        """The first n problems. Their blocks stay in memory, and are not drawn again."""
        if self.data is not None:
            return trees.take(self.data, slice(n))
        while (count := instances.count(self._drawn) if self._drawn else 0) < n:
            part = next(block for block in self.blocks() if block.first == count).theta(self.sampler)
            self._drawn.update(trees.concatenate([self._drawn, part]) if count else part)
        return trees.take(self._drawn, slice(n))

    @property
    def affordable(self) -> int:
        """The longest `head` that training may keep in memory."""
        return min(self.n, _LONGEST_HEAD, max(_SHORTEST_HEAD, _HEAD_NUMBERS // max(theta_size(self.problem), 1)))

    @classmethod
    def given(cls, problem: Problem, data: Theta, seed: int) -> "Problems":
        return cls(problem, instances.count(data), seed, data)


def theta_size(problem: Problem) -> int:
    """The numbers in one instance of θ."""
    return sum(value.numel() for value in problem.examples[0].values())


class _TaskPickler(cloudpickle.CloudPickler):
    """Unlike pickle, it carries functions from a script or a notebook. It leaves a problem's instances at home."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, Problem) and thing.own_instances is not None:
            return object.__new__, (Problem,), vars(thing) | {"theta": trees.stack(thing.examples)}
        return (Seen, ()) if isinstance(thing, Seen) else super().reducer_override(thing)


def map_blocks(task: Callable[[Any], Result], blocks: Iterable[Any], executor: Executor | None) -> Iterator[Result]:
    """`task` of each block, in order. Each block has one future, so none is lost or counted twice."""
    if executor is None:
        yield from map(task, blocks)
        return
    _TaskPickler(file := io.BytesIO()).dump(task)
    payload = file.getvalue()
    pending: deque[Future[bytes]] = deque()
    try:
        for block in blocks:
            pending.append(executor.submit(_run_remotely, payload, cloudpickle.dumps(block)))
            if len(pending) == _MOST_IN_FLIGHT:
                yield cloudpickle.loads(pending.popleft().result())
        while pending:
            yield cloudpickle.loads(pending.popleft().result())
    finally:
        for future in pending:
            future.cancel()


@functools.lru_cache(maxsize=2)
def _unpack(payload: bytes) -> Callable[[Any], Any]:
    return cloudpickle.loads(payload)


def _run_remotely(payload: bytes, block: bytes) -> bytes:
    with LOCK:
        task = _unpack(payload)
    return cloudpickle.dumps(task(cloudpickle.loads(block)))


def run_block(kernel: Kernel, sampler: Sampler | None, keep: Collection[str], block: Block) -> Runs:
    """The runs of one block. It is what a worker of a cluster does."""
    return run(kernel, Batch(block.theta(sampler), block.n, block.seed), keep)


def run_all(
    kernel: Kernel,
    problems: Problems,
    keep: Collection[str],
    executor: Executor | None = None,
    report: Callable[[float], None] = lambda done: None,
) -> Runs:
    """The runs of all the problems, together in memory."""
    problem, parts = kernel.problem, []
    alpha_size = sum(leaf.numel() for leaf in trees.leaves(kernel.own(kernel.alpha.example)))
    sizes = {"loss": problem.t_max, "residual": problem.t_max, "iterates": problem.t_max * problem.dimension}
    sizes |= {"theta": theta_size(problem), "alpha": alpha_size, "x": problem.dimension}
    what = f"keeping {sorted(keep)} for {problems.n:,} runs of up to {problem.t_max:,} steps"
    require_memory(
        problems.n * (16 + sum(map(sizes.__getitem__, keep))), what, "use a smaller n, or keep less, as in keep=()"
    )
    for part in map_blocks(functools.partial(run_block, kernel, problems.sampler, keep), problems.blocks(), executor):
        parts.append(part)
        report(min(len(parts) * len(parts[0]) / problems.n, 1.0))
    return join(parts)
