"""The Markov kernel of an algorithm on a problem: checked, captured once, and given to an engine."""

import contextlib
import warnings
import weakref
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from ..interface.algorithm import Algorithm, Alpha
from ..interface.problem import Problem
from ..utils import trees
from ..utils.digests import digest
from ..utils.errors import MistakeError, caller_level
from ..utils.isolation import LOCK, seeded
from ..utils.precision import CPU
from . import as_written
from .as_written import Dependencies
from .capture import Uncapturable, capture
from .counting import call_limit
from .dry_run import dry_run
from .graph import Graph
from .job import Runner
from .lockstep import Lockstep
from .memory import require_memory
from .native import compiler
from .native.arrays import Unsupported
from .native.choice import torch_is_quicker
from .native.program import Program, lower
from .native.runner import Native, abreast, generate, library_text
from .native.source import Source
from .run_time import RunTime, in_torch, seconds_to_draw
from .sampler import Sampler
from .stats import LAST_ONLY
from .transition import Layout, Transition

Engine = Literal["native", "torch"]

_NUMBERS_PER_OPERATION = 40_000
"""A batch in torch gives the average operation about this much to do: enough to hide overhead, and still in cache."""

_WIDER_ON_CPU, _WIDER_ON_GPU, _WIDEST = 1.5, 32, 8192
"""A batch starts wider than that, since it shrinks as runs finish. A GPU needs far more work to be kept busy."""
_UNCAPTURED_WORK = 2_000_000
"""It keeps the batches of code that cannot be looked into small."""
_COPIES_IN_A_RUN = 20
"""Even gradient descent holds about so many arrays the size of x and θ, while it is checked and captured."""

_IN_TORCH = "It runs in torch, which takes roughly 100 times as long for one instance and 5 times as long for a batch."
_ONE_BY_ONE = "It runs in torch, one instance at a time, which takes roughly 100 to 1,000 times as long."
_BY_DRAW = "It is drawn one value at a time, which adds roughly 0.3 ms to every step of every run."

_TOLD: "weakref.WeakKeyDictionary[Problem, set[str]]" = weakref.WeakKeyDictionary()


class SlowPathWarning(UserWarning):
    """A run cannot be compiled, or cannot be batched. Its results are still right."""


class Graphs(NamedTuple):
    """The captures of `Layout.begin` and `Layout.step`."""

    begin: Graph
    step: Graph


class StepCost(NamedTuple):
    """The `operations` of one step in torch, and the `work` that they do for one run, in numbers written."""

    operations: int
    work: int


def _checked(device: str | torch.device, engine: Engine | None) -> torch.device:
    if engine not in (None, "native", "torch"):
        raise ValueError(f"engine must be 'native', 'torch' or None, not {engine!r}")
    try:
        torch.empty(0, device=device)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"the device {str(device)!r} is not available to this build of torch; use 'cpu'") from error
    if torch.device(device).type == "cpu":
        return CPU
    if engine == "native":
        raise ValueError(f"the native engine runs on the CPU, not on {str(device)!r}; leave out engine or device")
    return torch.device(device)


class Kernel:
    """A kernel that is not `detailed` skips the work of the events and of counting calls.

    `graphs` hold a copy of all that the run's code reads, so nothing that changes later affects them. If the code
    cannot be captured they are None, `obstacle` says why, and the code itself runs at every step.
    """

    quiet = False
    """Whether to give no `SlowPathWarning`, as for a copy in another process, whose original has given it."""

    def __init__(
        self,
        problem: Problem,
        algorithm: Algorithm,
        *,
        detailed: bool = True,
        device: str | torch.device = CPU,
        engine: Engine | None = None,
    ) -> None:
        self.problem, self.algorithm, self.device, self.forced = problem, algorithm, _checked(device, engine), engine
        size = problem.dimension + sum(value.numel() for value in problem.examples[0].values())
        require_memory(_COPIES_IN_A_RUN * size, f"a run on {size:,} numbers of x and θ", "use a smaller problem")
        shape = torch.zeros(problem.dimension, dtype=problem.dtype)
        self.alpha = Sampler(partial(algorithm.prior, problem), "prior", problem.dtype)
        self.noise = Sampler(partial(algorithm.noise, problem, shape), "noise", problem.dtype)
        if not isinstance(self.alpha.example, dict):
            raise MistakeError('prior must return a dict, as in {"rate": pyro.sample("rate", ...)}')
        shared = self.alpha.constants()
        self.varying = [key for key in self.alpha.example if key not in shared]
        transition = Transition(problem, algorithm, shared, detailed, {})
        self.transition, self.layout = dry_run(transition, self.own(self.alpha.example), self.noise.example)
        self.graphs, self.obstacle = _captured(self.transition, self.layout)
        self.keys_read = tuple(filter(self._keys_read().__contains__, self.layout.start.theta))
        """The entries of θ that a run looks at."""
        reaches = [sampler.reach for sampler in (self.alpha, self.noise) if not sampler.vectorised]
        self.dependencies = Dependencies(reaches if self.graphs else [*reaches, self.transition.reach], self._keys_read)
        self.call_limit = call_limit(self.transition, self.layout, self.graphs is not None) if detailed else None
        """The most oracle calls that a run can make, unless Python's control flow decides their number."""

    def _keys_read(self) -> set[str]:
        if self.graphs is None:
            return as_written.keys_read(self.transition, self.layout)
        (begin, step), shared = self.graphs, self.layout.shared_inputs
        used, first = begin.used() | step.used(), (len(begin.inputs) - shared, len(step.outputs))
        inputs = zip(self.layout.start.theta, begin.inputs[first[0] :], step.inputs[first[1] :], strict=False)
        return {key for key, *values in inputs if used.intersection(values)}

    def digest(self) -> str:
        """A name that changes whenever the runs would."""
        written = [list(values.values()) for values in self.dependencies.values]
        program = [graph.digest() for graph in self.graphs] if self.graphs else written
        return digest(program, self.problem.t_max, self.alpha.digest(), self.noise.digest())

    def on(self, device: str | torch.device, engine: Engine | None) -> "Kernel":
        """The same capture, for another device or engine."""
        other = object.__new__(Kernel)
        vars(other).update(self._portable(), device=_checked(device, engine), forced=engine)
        return other

    def with_prior(self, algorithm: Algorithm) -> "Kernel":
        """The same capture and build, for an algorithm that differs only in the distribution of its sites."""
        other = object.__new__(Kernel)
        alpha = Sampler(partial(algorithm.prior, self.problem), "prior", self.problem.dtype)
        vars(other).update(vars(self), algorithm=algorithm, alpha=alpha)
        return other

    def _portable(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("runner", "_source", "run_time")}

    def __getstate__(self) -> dict[str, Any]:
        """Another process uses the engine that was chosen here, and builds it for itself."""
        return self._portable() | {"forced": self.engine, "quiet": True}

    def own(self, alpha: Alpha) -> Alpha:
        """The entries of α that each run has for itself."""
        return {key: alpha[key] for key in self.varying}

    def program(self) -> Program:
        """What C is generated from. It raises `Unsupported` if there is none."""
        if self.graphs is None:
            raise Unsupported(self.obstacle)
        last_only = [number for number, name in enumerate(self.layout.stats) if name in LAST_ONLY]
        with LOCK:
            return lower(*self.graphs, len(self.layout.stats), self.layout.shared_inputs, last_only)

    @property
    def engine(self) -> Engine:
        """The engine that runs it. Asking builds it."""
        return "native" if isinstance(self.runner, Native) else "torch"

    @cached_property
    def _source(self) -> Source | None:
        """None if torch is to run it. It raises `Unsupported` if C would be quicker, but there is none."""
        suits = self.device == CPU and self.graphs is not None and not torch_is_quicker(self.graphs.step)
        return generate(self.program()) if self.forced == "native" or (self.forced is None and suits) else None

    def build_ahead(self, for_batches: bool = False) -> None:
        """Start to compile, so that other work can go on meanwhile."""
        with contextlib.suppress(Unsupported):  # `runner` tells of it.
            if self._source is not None:
                compiler.build_ahead(library_text(self._source))
                if for_batches and (source := abreast(self._source, self.problem.dimension)):
                    compiler.build_ahead(library_text(source))

    @cached_property
    def runner(self) -> Runner:
        """The engine, set up for this kernel. A slow path is told of, once for each problem."""
        reason = None
        if not self.noise.vectorised:
            code = getattr(getattr(self.algorithm, "inner", self.algorithm).noise, "__code__", None)
            where = f" ({Path(code.co_filename).name}, line {code.co_firstlineno})" if code else ""
            self._tell(f"This run's noise{where} cannot be batched: it is not just independent Pyro sites. {_BY_DRAW}")
        try:
            if self._source is not None:
                return Native(self._source, list(self.layout.stats))
        except Unsupported as error:
            if self.forced:
                raise ValueError(f"the native engine cannot run {self.algorithm.label()}: {error}") from error
            reason = str(error)
        obstacle = self.obstacle if self.graphs is None else Lockstep.obstacle(self.graphs)
        if obstacle:
            self._tell(f"This run cannot be batched or compiled: {obstacle}. {_ONE_BY_ONE}")
        elif reason:
            self._tell(f"This run cannot be compiled: {reason}. {_IN_TORCH}")
        parts = Layout.begin, Layout.step
        begin, step = self.graphs or (
            partial(as_written.call, part, self.layout, self.transition, self.device) for part in parts
        )
        return Lockstep(begin, step, self.layout, self.device, None if obstacle else self.width)

    def _tell(self, message: str) -> None:
        if not self.quiet and message not in (told := _TOLD.setdefault(self.problem, set())):
            told.add(message)
            warnings.warn(message, SlowPathWarning, stacklevel=caller_level())

    @cached_property
    def step_cost(self) -> StepCost:
        """Code that was not captured counts as one large operation."""
        if self.graphs is None:
            return StepCost(1, _UNCAPTURED_WORK)
        return StepCost(len(self.graphs.step.calls), max(self.graphs.step.work, 1))

    @property
    def width(self) -> int:
        """The runs in a full batch of the torch engine, which is a power of two."""
        operations, work = self.step_cost
        runs = _NUMBERS_PER_OPERATION * operations / work * (_WIDER_ON_CPU if self.device == CPU else _WIDER_ON_GPU)
        return min(2 ** int(runs).bit_length(), _WIDEST)

    @cached_property
    def run_time(self) -> RunTime:
        """The modelled seconds of a run on the engine that it will have. Nothing is built to find them."""
        noise = seconds_to_draw(self.noise)
        with contextlib.suppress(Unsupported):
            if self._source is not None:
                return RunTime(self._source.seconds[0], self._source.seconds[1] + noise)
        step = None if self.graphs is None else self.graphs.step
        is_batched = self.graphs is not None and not Lockstep.obstacle(self.graphs)
        run_time = in_torch(step, self.width if is_batched else None)
        return run_time._replace(step=run_time.step + noise)


def _captured(transition: Transition, layout: Layout) -> tuple[Graphs | None, str | None]:
    try:
        with seeded(0):
            begin = capture(partial(layout.begin, transition, CPU), trees.leaves(layout.start))
            step = capture(partial(layout.step, transition, CPU), trees.leaves((layout.carry, layout.eta)))
    except Uncapturable as error:
        return None, str(error)
    return Graphs(begin, step), None
