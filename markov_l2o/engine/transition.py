"""The start and one step of one run: the algorithm, the oracle and the stats together."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..interface.algorithm import Algorithm, Alpha
from ..interface.instances import Theta
from ..interface.oracle import Oracle
from ..interface.problem import Problem
from ..utils import trees
from ..utils.errors import MistakeError
from ..utils.precision import CPU, Promote
from ..utils.reach import Reach
from .gradients import Derivatives
from .stats import Stats, initial_stats, updated_stats


class Start(NamedTuple):
    """What a run is given. It begins at `x` if it is `warm`, and otherwise at the problem's own start."""

    horizon: Tensor
    warm: Tensor
    x: Tensor
    theta: Theta
    alpha: Alpha

    @classmethod
    def cold(cls, problem: Problem, horizon: int, theta: Theta, alpha: Alpha) -> "Start":
        unused = torch.zeros(problem.dimension, dtype=problem.dtype)
        return cls(torch.tensor(horizon), torch.tensor(False), unused, theta, alpha)


class Carry(NamedTuple):
    """All that one run takes from step to step. `memory` is what the oracle knows at points held in the state."""

    stats: Stats
    state: Any
    memory: dict[int, dict[str, Tensor]]
    theta: Theta
    alpha: Alpha


@dataclass(frozen=True)
class Transition:
    """`shared` is the part of α that all runs have in common.

    `remembered` maps a position among the state's leaves to the oracle's methods whose values there are carried to
    the next step. So a gradient that both the stopping rule and the algorithm need is computed once. `prepaid` gives
    the calls that have always been charged at a position. `promoted` tells that users' code needs its tensors cast.
    """

    problem: Problem
    algorithm: Algorithm
    shared: Alpha
    detailed: bool
    remembered: dict[int, list[str]]
    prepaid: dict[int, int] = field(default_factory=dict)
    promoted: bool = False
    vectorised: bool = False
    derivatives: Derivatives = field(default_factory=Derivatives)

    def reach(self) -> Reach:
        """What the code of a run can reach."""
        return Reach(self.algorithm.init, self.algorithm.step, *self.problem.functions, ignoring=(Problem,))

    def oracle(self, theta: Theta) -> Oracle:
        return Oracle(
            self.problem,
            theta,
            vectorised=self.vectorised,
            smooth=self.derivatives.smooth,
            linearised=self.derivatives.linearised,
        )

    def context(self, device: torch.device = CPU) -> AbstractContextManager[Any]:
        """The mode in which users' code must run."""
        return Promote(self.problem.dtype, device) if self.promoted or device != CPU else nullcontext()

    def begin(self, start: Start) -> tuple[Carry, Oracle]:
        horizon, warm, x, theta, alpha = start
        oracle = self.oracle(theta)
        x = torch.where(warm, x, self.problem.initial_point(theta))
        state = self._checked(self.algorithm.init(self.shared | alpha, self._counting(oracle), x), "init")
        memory = self._remember(oracle, state)
        stats = initial_stats(oracle.observer(state), state.x, horizon, self.detailed)
        return Carry(stats, state, memory, theta, alpha), oracle

    def advance(self, carry: Carry, eta: Any) -> tuple[Carry, Oracle]:
        oracle = self.oracle(carry.theta)
        before = trees.leaves(carry.state)
        for position, known in carry.memory.items():
            point = oracle.memo.at(before[position])
            point.paid, point.surely_paid = known["paid"], self.prepaid.get(position, 0)
            point.known.update((name, known[name]) for name in self.remembered[position])
        eta = None if isinstance(eta, tuple) and not eta else eta
        state = self.algorithm.step(self.shared | carry.alpha, self._counting(oracle), carry.state, eta)
        state = self._checked(state, "step")
        if _form(state) != _form(carry.state):
            raise MistakeError(
                f"init made the state {_form(carry.state)} but step made {_form(state)}; make them agree"
            )
        memory = self._remember(oracle, state)
        stats = updated_stats(carry.stats, oracle.observer(state), state.x)
        return carry._replace(stats=stats, state=state, memory=memory), oracle

    def _counting(self, oracle: Oracle) -> Oracle:
        return oracle if self.detailed else oracle.observer()

    def _remember(self, oracle: Oracle, state: Any) -> dict[int, dict[str, Tensor]]:
        leaves, observer = trees.leaves(state), oracle.observer()
        return {
            position: {name: getattr(observer, name)(leaves[position]) for name in names}
            | {"paid": oracle.memo.at(leaves[position]).paid}
            for position, names in self.remembered.items()
        }

    def _checked(self, state: Any, method: str) -> Any:
        if "x" not in getattr(state, "_fields", ()) or any(leaf is None for leaf in trees.leaves(state)):
            raise MistakeError(f"{method} must return a NamedTuple of tensors with a field x")
        state = trees.cast(state, self.problem.dtype)
        if state.x.shape != (self.problem.dimension,) or state.x.dtype != self.problem.dtype:
            found = f"shape {tuple(state.x.shape)} and type {state.x.dtype}"
            raise MistakeError(f"{method} made x of {found}, not ({self.problem.dimension},) and real")
        return state


def _form(state: Any) -> dict[str, list[tuple[torch.dtype, tuple[int, ...]]]]:
    return {name: [(t.dtype, tuple(t.shape)) for t in trees.leaves(part)] for name, part in state._asdict().items()}


@dataclass(frozen=True, eq=False)
class Layout:
    """An example of what a run is given and carries, which says how engines see it: as flat lists of tensors.

    `begin` maps the leaves of a `Start` to the `carried` leaves, the stats first. `step` maps those, the last
    `shared_inputs` leaves of the start (θ and α) and the leaves of η to the next carried leaves.
    """

    start: Start
    carry: Carry
    eta: Any

    @property
    def stats(self) -> Stats:
        return self.carry.stats

    @property
    def carried(self) -> list[Tensor]:
        return trees.leaves(self.carry[:3])

    @property
    def shared_inputs(self) -> int:
        return len(trees.leaves(self.carry[3:]))

    def begin(self, transition: Transition, device: torch.device, *leaves: Tensor) -> Sequence[Tensor]:
        start = trees.like(self.start, leaves)
        with transition.context(device):
            return trees.leaves(transition.begin(start)[0][:3])

    def step(self, transition: Transition, device: torch.device, *leaves: Tensor) -> Sequence[Tensor]:
        carry, eta = trees.like((self.carry, self.eta), leaves)
        with transition.context(device):
            return trees.leaves(transition.advance(carry, eta)[0][:3])
