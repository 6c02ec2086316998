"""The native engine: a compiled program, and the jobs that `driver.c` does with it."""

import ctypes
import math
import time
from collections.abc import Sequence
from functools import cached_property
from importlib import resources
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..job import Job
from ..stats import Status
from . import compiler
from .layout import aligned
from .products import RUNS_TOGETHER
from .program import Program
from .source import ABREAST, HEADER_BYTES, Source, preamble

_JOB_FIELDS = (
    "begin step constants work_bytes state_bytes together status steps fault inputs noise curves results "
    "memory capacity next end pause budget first_fault faulty_run"
)
_JOB = np.dtype([(name, np.int64) for name in _JOB_FIELDS.split()])
"""The struct `job` of driver.c."""

_FIRST_SECONDS, _SECONDS_PER_CALL = 1e-3, 0.02
"""Calls into C start short, and double until they take about so long, so that Python can see Ctrl-C."""

_SECONDS_PER_SHARD = 5e-5
"""Less work in the first step of a shard would not repay handing it to a thread."""

_SHARDS_PER_CORE = 8
"""Runs differ in length, so each core gets several shards, and none waits long for another."""
_SHARD_BYTES, _NOISE_BYTES = 2**26, 2**18
"""The most memory for one shard, and what is set aside in it for each run's next stretch of noise."""
_MOST_UNKNOWNS, _MOST_WORK_BYTES = 12, 24_000
"""For runs abreast. Only few unknowns leave a register's lanes idle, and only small runs stay in the cache."""
_WORTH_A_BUILD, _SECONDS_TO_LOAD = 1e-3, 0.005
"""Modelled seconds of a batch's first step, and how long to wait for a build that may be in the cache."""

_EXPORTS = """
EXPORT void begin_run(const constants *c, work *w) { begin(c, w); }
EXPORT void step_runs(const constants *c, work *const *runs, int64_t count) { step(c, runs, count); }
"""


class Link(NamedTuple):
    """The struct `link` of driver.c."""

    address: int
    run_stride: int
    step_stride: int
    offset: int
    bytes: int
    item_bytes: int


def _links(links: Sequence[Link]) -> NDArray[np.int64]:
    return np.array([*links, Link(0, 0, 0, 0, bytes=-1, item_bytes=0)], np.int64)


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _with_contiguous_rows(tensor: Tensor) -> Tensor:
    """Rows that are all the same stay one row."""
    return tensor[:1].contiguous().expand_as(tensor) if tensor.stride(0) == 0 else tensor.contiguous()


def generate(program: Program) -> Source:
    """The C for this processor."""
    return Source(program, compiler.registers(), together=True)


def abreast(source: Source, unknowns: int) -> Source | None:
    """The C for runs abreast, if they are small enough to gain by it."""
    is_small = unknowns <= _MOST_UNKNOWNS and source.work_bytes <= _MOST_WORK_BYTES
    if not is_small or source.program.noise or source.abreast or not source.can_go_abreast:
        return None
    return Source(source.program, compiler.registers(), together=False, abreast=True)


def library_text(source: Source) -> str:
    """A whole C file, with the two functions that the driver calls."""
    return preamble(source.text) + source.text + _EXPORTS


class Native:
    """`fields` names the stats, whose arrays are the program's first slots."""

    threaded = True

    def __init__(self, source: Source, fields: Sequence[str]) -> None:
        self.program = program = source.program
        self.work_bytes, self.seconds = source.work_bytes, source.seconds
        self._library = compiler.library(library_text(source))
        driver = compiler.library(resources.files(__package__).joinpath("driver.c").read_text("ascii"))
        self.drive = driver.drive_abreast if source.abreast else driver.drive
        self._source, self._names = source, fields
        self._unknowns = sum(
            slot.current.size for name, slot in zip(fields, program.slots, strict=False) if name == "x"
        )
        self._abreast: Native | None = None
        self.drive.argtypes = ctypes.c_void_p, ctypes.c_int64
        self.first_budget = max(int(_FIRST_SECONDS / max(self.seconds)), RUNS_TOGETHER + 1)
        self._constants = aligned(source.constants.bytes)
        self._constants[:] = np.concatenate([part.view(np.uint8) for part in source.constants.contents().values()])

        scratch, slots = HEADER_BYTES + 2 * source.state.bytes, [slot.current for slot in program.slots]
        self._inputs, self._noise = (
            [(scratch + source.scratch.offset(array), array.size * array.dtype.itemsize) for array in part]
            for part in (program.inputs, program.noise)
        )
        self._fields = {
            name: (source.state.offset(slot), slot.size * slot.dtype.itemsize)
            for name, slot in zip(fields, slots, strict=False)
        }
        self._settings = {
            "begin": _address(self._library.begin_run),
            "step": _address(self._library.step_runs),
            "constants": self._constants.ctypes.data,
            "work_bytes": source.work_bytes,
            "state_bytes": source.state.bytes,
            "together": RUNS_TOGETHER if source.shared else 1,
            "status": self._fields["status"][0],
            "steps": self._fields["steps"][0],
            "fault": source.state.offset(slots[-1]),
        }

    @cached_property
    def _source_abreast(self) -> Source | None:
        return abreast(self._source, self._unknowns)

    def for_batch(self, n: int) -> "Native":
        """The quickest form that is ready for n runs that keep no curves. All give the same bits, so none waits for a
        build, which a large batch starts."""
        if self._abreast is None and n * sum(self.seconds) > _WORTH_A_BUILD and (source := self._source_abreast):
            compiler.build_ahead(text := library_text(source))
            if compiler.is_ready(text, _SECONDS_TO_LOAD):
                self._abreast = Native(source, self._names)
        return self._abreast if self._abreast is not None and n >= ABREAST else self

    def shard_size(self, n: int, cores: int) -> int:
        """No result depends on it."""
        even = math.ceil(n / (1 if cores == 1 else cores * _SHARDS_PER_CORE))
        size = max(even, int(_SECONDS_PER_SHARD / sum(self.seconds)), min(RUNS_TOGETHER, math.ceil(n / cores)))
        own_bytes = self.work_bytes + _NOISE_BYTES if self._noise else sum(size for _, size in self._inputs)
        return max(min(size, _SHARD_BYTES // own_bytes), 1)

    def task(
        self, runs: range, inputs: Sequence[Tensor], stats: dict[str, Tensor], curves: dict[str, Tensor]
    ) -> "Task":
        """A task that reads and writes these tensors in place. Those of `inputs` have contiguous rows."""
        # With noise, all runs wait for their next η together, and so each needs memory of its own.
        capacity = len(runs) if self._noise else min(len(runs), self._settings["together"])
        task = Task(self, aligned(capacity * self.work_bytes), runs)
        task.set(**self._settings, memory=task.memory.ctypes.data, capacity=capacity, end=runs.stop, pause=2**62)
        task.link("inputs", inputs, self._inputs, runs.start)
        task.link("results", list(stats.values()), [self._fields[name] for name in stats], 0)
        by_run = [table.transpose(0, 1) for table in curves.values()]
        task.link("curves", by_run, [self._fields[name] for name in curves], run=0, step=0)
        task.link("noise", [], [], 0)
        return task

    def run(self, job: Job, runs: range, inputs: Sequence[Tensor]) -> None:
        task = self.task(runs, [_with_contiguous_rows(leaf) for leaf in inputs], job.stats, job.curves)
        status = job.stats["status"].numpy()[runs.start : runs.stop]
        status[:], taken = Status.RUNNING.value, 0
        while not job.cancelled and len(waiting := np.flatnonzero(status == Status.RUNNING.value)):
            if job.noise is not None:
                length, leaves = job.noise.stretch(waiting + runs.start, taken)
                tables = [leaf.new_empty(len(runs), *leaf.shape[1:]) for leaf in leaves]
                for table, leaf in zip(tables, leaves, strict=True):
                    table[waiting] = leaf
                task.link("noise", tables, self._noise, runs.start, taken)
                task.set(pause=(taken := taken + length))
            while task.advance() and not job.cancelled:
                pass
        if fault := task.fault():
            job.errors[fault[0]] = fault[1]


class Task:
    """One `job` of driver.c, with the memory that it points to."""

    def __init__(self, native: Native, memory: NDArray[np.uint8], runs: range) -> None:
        self.memory, self._native, self._first = memory, native, runs.start
        self._job = np.zeros((), _JOB)
        self._address = self._job.ctypes.data
        self._next, self._first_fault = self._job["next"], self._job["first_fault"]
        self._budget = native.first_budget
        self._kept: dict[str, object] = {}
        self.rewind()

    def set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._job[name] = value

    def link(
        self, name: str, tensors: Sequence[Tensor], places: Sequence[tuple[int, int]], run: int, step: int | None = None
    ) -> None:
        """Connect places in a run's memory to tensors that start at this `run` and, on a second axis, this `step`."""
        links = []
        for tensor, (offset, size) in zip(tensors, places, strict=True):
            assert size == tensor.itemsize * math.prod(tensor.shape[1 if step is None else 2 :]) and tensor.is_cpu
            by_run, by_step = (tensor.itemsize * n for n in (tensor.stride(0), 0 if step is None else tensor.stride(1)))
            address = tensor.data_ptr() - run * by_run - (step or 0) * by_step
            links.append(Link(address, by_run, by_step, offset, size, tensor.itemsize))
        table = _links(links)
        self._kept[name], self._job[name] = (table, tensors), table.ctypes.data

    def rewind(self) -> None:
        """Make the runs ready to begin, or to begin again after they have all ended."""
        self._next[()], self._first_fault[()] = self._first, 0

    def advance(self) -> int:
        """Work for a moment, and tell whether there is more to do."""
        began = time.perf_counter()
        has_more = self._native.drive(self._address, self._budget)
        if has_more and time.perf_counter() - began < _SECONDS_PER_CALL:
            self._budget *= 2
        return has_more

    def fault(self) -> tuple[int, str] | None:
        """The first run that failed a check, and the message."""
        if not self._first_fault:
            return None
        return int(self._job["faulty_run"]), self._native.program.messages[int(self._first_fault) - 1]
