"""What an algorithm may ask about one instance."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .errors import MistakeError
from .instances import Theta
from .problem import Problem

SLACK = 16
"""Two losses are told apart only if they differ by more than this many units of rounding."""


def slack(loss: Tensor) -> Tensor:
    """The change in `loss` that rounding alone could explain."""
    return SLACK * torch.finfo(loss.dtype).eps * loss.abs()


@dataclass
class Point:
    """What is known at one x. `paid` is 1 once the algorithm has been charged for it."""

    x: Tensor
    paid: Tensor
    known: dict[str, Tensor] = field(default_factory=dict)
    asked: set[str] = field(default_factory=set)


@dataclass
class Memo:
    """The points met in one step, by identity, and the calls charged for them."""

    calls: Tensor | float = 0.0
    points: dict[Any, Point] = field(default_factory=dict)

    def at(self, x: Tensor, rows: Tensor | None = None) -> Point:
        key = id(x) if rows is None else (id(x), id(rows))
        if key not in self.points:  # A point keeps its tensors alive, so that their identities are not reused.
            self.points[key] = Point(x, torch.zeros((), dtype=x.dtype), {} if rows is None else {"rows": rows})
        return self.points[key]


class Oracle:
    """The loss, its gradient, the proximal map and θ of one instance, at flat points x.

    Values are computed on demand and remembered for as long as the same tensor is passed or stays in the state.
    The loss and the gradient at one point count as one call. The proximal map is free.
    """

    def __init__(self, problem: Problem, theta: Theta, *, vectorised: bool = True) -> None:
        self.problem, self.theta, self.memo = problem, theta, Memo()
        self._vectorised = vectorised
        self._charge: Tensor | float | None = 1.0

    def loss(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        """The smooth part f(x), on the mini-batch `rows` if given."""
        known = self._ask("loss", x, rows)
        if "loss" not in known:
            known["loss"] = self._function(rows)(x)
        return known["loss"]

    def gradient(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        """∇f(x), on the mini-batch `rows` if given."""
        known = self._ask("gradient", x, rows)
        if "gradient" not in known:
            known["gradient"], value = self._differentiate(self._function(rows), x)
            known.setdefault("loss", value)
        return known["gradient"]

    def objective(self, x: Tensor) -> Tensor:
        """f(x) + h(x): the loss with its penalty."""
        return self.loss(x) if self.problem.penalty is None else self.loss(x) + self.penalty(x)

    def penalty(self, x: Tensor) -> Tensor:
        """h(x)."""
        known, penalty = self.memo.at(x).known, self.problem.penalty
        if "penalty" not in known:
            value = 0.0 if penalty is None else penalty.value(self._shaped(x), self.theta)
            known["penalty"] = torch.as_tensor(value, dtype=x.dtype, device=x.device).reshape(())
        return known["penalty"]

    def prox(self, x: Tensor, step: Tensor | float) -> Tensor:
        """The minimiser of h(u) + ‖u − x‖²/(2·step), which is x itself if there is no penalty."""
        if self.problem.penalty is None:
            return x
        step = torch.as_tensor(step, dtype=x.dtype, device=x.device)
        return self.problem.penalty.prox(self._shaped(x), step, self.theta).reshape(-1)

    def stationarity(self, x: Tensor) -> Tensor:
        """The norm of the shortest subgradient of f + h."""
        if self.problem.penalty is None:
            return self.gradient(x).norm()
        return self.problem.penalty.subgradient(self._shaped(x), self._shaped(self.gradient(x)), self.theta).norm()

    @property
    def smoothness(self) -> Tensor | float | None:
        """The Lipschitz constant of ∇f, if the problem declares one."""
        declared = self.problem.smoothness
        return declared(self.theta) if callable(declared) else declared

    def choose(self, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
        """`torch.where` for points: the result keeps what is known at both, so a rejected trial costs nothing more."""
        first, second = self.memo.at(yes), self.memo.at(no)
        point = self.memo.at(torch.where(condition, yes, no))
        point.paid = torch.where(condition, first.paid, second.paid)
        for name in sorted(first.known.keys() & second.known.keys()):
            point.known[name] = torch.where(condition, first.known[name], second.known[name])
        return point.x

    def when(self, condition: Tensor) -> "Oracle":
        """An oracle for a branch that is taken only if `condition` holds, and whose calls count only then."""
        return self._charging(None if self._charge is None else self._charge * condition)

    def observer(self) -> "Oracle":
        """An oracle whose calls are free, for the stopping rule and the events."""
        return self._charging(None)

    def _charging(self, charge: Tensor | float | None) -> "Oracle":
        other = copy.copy(self)
        other._charge = charge
        return other

    def _ask(self, name: str, x: Tensor, rows: Tensor | None) -> dict[str, Tensor]:
        point = self.memo.at(x, rows)
        if self._charge is not None:
            due = self._charge * (1 - point.paid)
            self.memo.calls, point.paid = self.memo.calls + due, point.paid + due
            point.asked.add(name)
        return point.known

    def _function(self, rows: Tensor | None) -> Callable[[Tensor], Tensor]:
        theta = self.theta
        if rows is not None:
            if self.problem.rows is None:
                raise MistakeError(
                    "mini-batches need a problem that declares its rows: Problem(..., rows=ml.Rows(...))"
                )
            theta = self.problem.rows.select(theta, rows)
        return lambda x: self.problem.value(x, theta)

    def _differentiate(self, function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        if not self.problem.differentiable:
            function(x)  # A loss that fails outright explains itself better.
            raise MistakeError(
                "autograd cannot follow the loss from x; write it in torch without .item(), .detach() or NumPy, "
                "or use a gradient-free algorithm and stopping rule"
            )
        if self._vectorised:
            return torch.func.grad_and_value(function)(x)
        with torch.enable_grad():  # Plain autograd also handles sparse tensors and users' own autograd functions.
            leaf = x.detach().requires_grad_()
            value = function(leaf)
            return torch.autograd.grad(value, leaf)[0], value.detach()

    def _shaped(self, x: Tensor) -> Tensor:
        return x if isinstance(self.problem.shapes, dict) else self.problem.unflatten(x)
