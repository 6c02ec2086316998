"""The start and one step of one run: the algorithm, the oracle and the ledger together."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import trees
from ..algorithm import Algorithm, Alpha
from ..errors import MistakeError
from ..instances import Theta
from ..oracle import Oracle
from ..problem import Problem
from .ledger import Ledger, open_ledger, update_ledger


class Carry(NamedTuple):
    """All that one run takes from step to step. `memory` is what the oracle knows at points held in the state."""

    ledger: Ledger
    state: Any
    memory: dict[int, dict[str, Tensor]]
    theta: Theta
    alpha: Alpha


@dataclass(frozen=True)
class Transition:
    """`shared` is the part of α that all runs have in common.

    `remembered` maps a position among the state's leaves to the oracle's methods whose values there are carried to
    the next step. So a gradient that both the stopping rule and the algorithm need is computed once.
    """

    problem: Problem
    algorithm: Algorithm
    shared: Alpha
    detailed: bool
    remembered: dict[int, list[str]]
    vectorised: bool

    def begin(self, horizon: Tensor, theta: Theta, alpha: Alpha) -> tuple[Carry, Oracle]:
        oracle = Oracle(self.problem, theta, vectorised=self.vectorised)
        start = self.problem.initial_point(theta)
        state = self._checked(self.algorithm.init(self.shared | alpha, self._counting(oracle), start), "init")
        memory = self._remember(oracle, state)
        return Carry(
            open_ledger(oracle.observer(), state.x, horizon, self.detailed), state, memory, theta, alpha
        ), oracle

    def advance(self, carry: Carry, eta: Any) -> tuple[Carry, Oracle]:
        oracle = Oracle(self.problem, carry.theta, vectorised=self.vectorised)
        before = trees.leaves(carry.state)
        for position, known in carry.memory.items():
            point = oracle.memo.at(before[position])
            point.paid = known["paid"]
            point.known.update((name, known[name]) for name in self.remembered[position])
        eta = None if isinstance(eta, tuple) and not eta else eta
        state = self.algorithm.step(self.shared | carry.alpha, self._counting(oracle), carry.state, eta)
        state = self._checked(state, "step")
        if _form(state) != _form(carry.state):
            raise MistakeError(
                f"init made the state {_form(carry.state)} but step made {_form(state)}; make them agree"
            )
        memory = self._remember(oracle, state)
        ledger = update_ledger(carry.ledger, oracle.observer(), state.x)
        return carry._replace(ledger=ledger, state=state, memory=memory), oracle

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
        if state.x.shape != (self.problem.dimension,):
            raise MistakeError(f"{method} made x of shape {tuple(state.x.shape)}, not ({self.problem.dimension},)")
        return state


def _form(state: Any) -> dict[str, list[tuple[torch.dtype, tuple[int, ...]]]]:
    return {name: [(t.dtype, tuple(t.shape)) for t in trees.leaves(part)] for name, part in state._asdict().items()}
