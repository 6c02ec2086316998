"""The Markov kernel for a batch of runs."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..algorithm import Algorithm, Alpha
from ..errors import MistakeError
from ..isolation import LOCK, seeded
from ..precision import CPU, Promote
from ..problem import Problem
from .dry_run import dry_run
from .law import Law, theta_law
from .runs import Setting
from .tape import Function, record
from .taped import Taped
from .transition import Transition

_NUMBERS_PER_OPERATION = 40_000
"""One thread's batch gives the average operation about this much to do: enough to hide overhead, and still in cache."""


def as_device(device: str | torch.device) -> torch.device:
    try:
        torch.empty(0, device=device)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"the device {str(device)!r} is not available to this build of torch; use 'cpu'") from error
    return torch.device(device)


class Kernel:
    """An algorithm on a problem, checked and ready for `rollout`.

    `begin` and `advance` map the transition of one run over a batch, so runs cannot influence one another. They take
    and return the leaves of a `Carry`, the ledger's first. A kernel that is not `detailed` skips the events' work.
    """

    def __init__(
        self, problem: Problem, algorithm: Algorithm, *, detailed: bool = True, device: str | torch.device = CPU
    ) -> None:
        self.problem, self.algorithm, self.device = problem, algorithm, as_device(device)
        self._options: dict[str, Any] = {"detailed": detailed, "device": self.device}
        shape = torch.zeros(problem.dimension, dtype=problem.dtype)
        self.alpha = Law(partial(algorithm.prior, problem), "prior", problem.dtype)
        self.noise = Law(partial(algorithm.noise, problem, shape), "noise", problem.dtype)
        if not isinstance(self.alpha.example, dict):
            raise MistakeError('prior must return a dict, as in {"rate": pyro.sample("rate", ...)}')
        shared = self.alpha.constants()
        self.varying = [key for key in self.alpha.example if key not in shared]
        alpha = self.own(self.alpha.example)
        found = dry_run(Transition(problem, algorithm, shared, detailed, {}, False), alpha, self.noise.example)
        self.fields, self.setting = list(found.carry.ledger), Setting.of(problem, algorithm.label(), found.call_limit)
        self._promoted = found.promoted or self.device != CPU
        self._start_spec = trees.flatten((found.carry.ledger["horizon"], found.carry.theta, alpha))[1]
        example, self._step_spec = trees.flatten((found.carry, self.noise.example))
        self.example, self.carry_spec = trees.flatten(found.carry)
        try:
            self._set_up(dataclasses.replace(found.transition, vectorised=True), example)
        except Exception:  # It ran for one instance, so the cause is something vmap cannot follow, such as an `if`.
            self._set_up(found.transition, example)

    def __reduce__(self) -> Any:
        return partial(Kernel, **self._options), (self.problem, self.algorithm), {"setting": self.setting}

    @cached_property
    def theta(self) -> Law | None:
        return theta_law(self.problem)

    @property
    def differentiable(self) -> bool:
        """Whether pathwise gradients can flow through a step."""
        return self.transition.vectorised and self.problem.differentiable

    def own(self, alpha: Alpha) -> Alpha:
        """The entries of α that each run has for itself."""
        return {key: alpha[key] for key in self.varying}

    def seconds(self, runs: float) -> float:
        """A model of the time of one step of so many runs. Budgets use it, not a clock, to stay reproducible."""
        return 4e-6 * self.operations * max(1.0, runs / self.width) + 0.45e-9 * self.work * runs

    @property
    def seconds_per_run(self) -> float:
        """The modelled time of one run's step in a full batch."""
        return self.seconds(self.width) / self.width

    def context(self) -> Any:
        """The mode in which users' code must run."""
        return Promote(self.problem.dtype, self.device) if self._promoted else nullcontext()

    def _begin_one(self, *leaves: Tensor) -> list[Tensor]:
        with self.context():
            return trees.leaves(self.transition.begin(*trees.unflatten(leaves, self._start_spec))[0])

    def _advance_one(self, *leaves: Tensor) -> list[Tensor]:
        with self.context():
            return trees.leaves(self.transition.advance(*trees.unflatten(leaves, self._step_spec))[0])

    def _set_up(self, transition: Transition, example: list[Tensor]) -> None:
        self.transition, self.lane_size = transition, math.inf
        """The fewest runs that make a thread of their own worth while."""
        self.begin: Function
        self.advance: Function
        if not transition.vectorised:
            self.begin, self.advance = partial(_loop, self._begin_one), partial(_loop, self._advance_one)
            self.operations, self.work, self.width = 1, 2_000_000, 16
            return
        self.begin = begin = Taped(torch.vmap(self._begin_one))
        self.advance = advance = Taped(torch.vmap(self._advance_one))
        pair = [torch.stack([leaf, leaf]).to(self.device) for leaf in example]
        carry = trees.unflatten(pair, self._step_spec)[0]
        with seeded(0), torch.no_grad():
            begin.function(*trees.leaves((carry.ledger["horizon"], carry.theta, carry.alpha)))
            tape = record(advance.function, pair)[1]
        self.operations, self.work = tape.operations, max(tape.work // 2, 1)
        share = _NUMBERS_PER_OPERATION * self.operations / self.work
        self.width = 2 ** min(int(share * (1.5 if self.device == CPU else 32)).bit_length(), 13)
        if self.device == CPU:
            self.lane_size = max(share / 2, 1)


def _loop(function: Callable[..., Sequence[Tensor]], *batch: Tensor) -> list[Tensor]:
    with LOCK, torch.no_grad():
        results = [function(*leaves) for leaves in zip(*batch, strict=True)]
    return [torch.stack(parts) for parts in zip(*results, strict=True)]
