"""What an algorithm may ask about one instance."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..utils.errors import MistakeError
from ..utils.tensors import is_transformed, mapped_count
from .constraints import System
from .instances import Theta
from .memo import Memo
from .problem import Problem

Smooth = Callable[[Tensor, Theta], Tensor]
"""A loss without its penalty, at a flat x."""

Linearised = Callable[[Tensor, Theta], Sequence[Tensor]]
"""The residuals at a flat x, and their Jacobian transposed."""

_LEAST_WEIGHT = 0.2
"""A robust loss is flat or concave at an outlier. Steps give such a point this share of its weight in the gradient."""

SLACK = 16
"""Two losses are told apart only if they differ by more than this many units of rounding."""


def slack(loss: Tensor) -> Tensor:
    """The change in `loss` that rounding alone could explain."""
    return SLACK * torch.finfo(loss.dtype).eps * loss.abs()


class Oracle:
    """The loss, its gradient, the proximal map and θ of one instance, at flat points x.

    Values are computed on demand and remembered for as long as the same tensor is passed or stays in the state.
    Each answer is a copy, which the caller may change.
    The loss and the gradient at one point count as one call, and a Jacobian as one for each parameter. The proximal map
    is free.
    """

    QUERIES = (
        "loss", "gradient", "objective", "penalty", "prox", "stationarity", "choose", "check", "subgradient", "losses",
        "residuals", "jacobian", "gauss_newton", "hessian",
    )  # fmt: skip
    """The methods from tensors to tensors. A saved program calls these."""

    def __init__(
        self,
        problem: Problem,
        theta: Theta,
        *,
        vectorised: bool = False,
        smooth: Smooth | None = None,
        linearised: Linearised | None = None,
    ) -> None:
        self.problem, self.theta, self.memo = problem, theta, Memo()
        self._vectorised, self._smooth = vectorised, smooth or problem.value
        self._linearised = linearised
        self.state: Any = None
        """For a stopping rule, the state whose x it judges."""
        self._charge: Tensor | float | None = 1.0
        """What a call counts as: 1, a condition's 0 or 1 after `when`, or None for an `observer`."""

    def loss(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        """The smooth part f(x), on the mini-batch `rows` if given."""
        known = self._ask("loss", x, rows)
        if "loss" not in known:
            known["loss"] = self._function(rows)(x)
        return known["loss"].clone()

    def gradient(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        """∇f(x), on the mini-batch `rows` if given."""
        known = self._ask("gradient", x, rows)
        if "gradient" not in known:
            known["gradient"], value = self._differentiate(self._function(rows), x)
            known.setdefault("loss", value)
        return known["gradient"].clone()

    def hessian(self, x: Tensor) -> Tensor:
        """∇²f(x), for one call for each unknown. The loss and the gradient cost nothing more."""
        self._ask("gradient", x, None, len(x))
        function = self._function(None)
        if self._vectorised or is_transformed(x):
            return torch.func.jacrev(torch.func.grad(function))(x)
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(function(leaf), leaf, create_graph=True)
            if not gradient.requires_grad:
                return x.new_zeros(len(x), len(x))
            pull = partial(torch.autograd.grad, gradient, leaf, retain_graph=True, materialize_grads=True)
            return torch.vmap(lambda unit: pull(unit)[0])(torch.eye(len(x), dtype=x.dtype, device=x.device))

    @property
    def constraints(self) -> System:
        """The matrix and the limits of lower ≤ A·x ≤ upper. They are free."""
        if self.problem.constraints is None:
            raise MistakeError("this algorithm needs a problem with constraints=ml.constraints.linear(...)")
        return self.problem.constraints.at(self.theta, self.problem.dimension, self.problem.dtype)

    def losses(self, points: Tensor) -> Tensor:
        """f at each row of `points`, for one call each."""
        if self._charge is not None:
            self.memo.calls = self.memo.calls + self._charge * len(points)
            self.memo.most_calls += len(points)
        return torch.vmap(self._function(None))(points)

    def residuals(self, x: Tensor) -> Tensor:
        """r(x), for a loss from `ml.least_squares`."""
        known = self._ask("residuals", x, None)
        if "residuals" not in known:
            self.memo.evaluations += 1
            known["residuals"] = self.problem.residuals(x, self.theta)
        return known["residuals"].clone()

    def jacobian(self, x: Tensor) -> Tensor:
        """J(x), with a row for each residual."""
        known = self._ask("jacobian", x, None, len(x))
        if "jacobian" not in known:
            known["jacobian"] = self._linearise(x)[1].T
        return known["jacobian"].clone()

    def gauss_newton(self, x: Tensor) -> Tensor:
        """JᵀJ, with weights if the loss is robust or Poisson's. The loss and the gradient come with it."""
        known = self._ask("gauss_newton", x, None, len(x))
        if "gauss_newton" not in known:
            loss, gradient, known["gauss_newton"] = self._normal_equations(x, _LEAST_WEIGHT)
            known.setdefault("loss", loss)
            known.setdefault("gradient", gradient)
        return known["gauss_newton"].clone()

    def information(self, x: Tensor) -> Tensor:
        """`gauss_newton` with the weights that SciPy's standard errors take for a robust loss."""
        self._ask("gauss_newton", x, None, len(x))
        return self._normal_equations(x, torch.finfo(x.dtype).eps)[2]

    def _linearise(self, x: Tensor) -> Sequence[Tensor]:
        if self._linearised is not None:
            return self._linearised(x, self.theta)
        function = partial(self.problem.residuals, theta=self.theta)
        self.memo.evaluations += 2
        if self._vectorised or is_transformed(x):
            return function(x), torch.func.jacrev(function)(x).T
        return function(x), torch.autograd.functional.jacobian(function, x).T

    def _normal_equations(self, x: Tensor, floor: float) -> tuple[Tensor, Tensor, Tensor]:
        r, columns = self._linearise(x)
        assert self.problem.squares is not None
        terms = self.problem.squares.terms
        weights = terms.weight(r, self.theta, floor)
        rows = torch.cat([columns if weights is None else weights * columns, terms.slope(r, self.theta)[None]])
        products = rows @ columns.T
        return terms.value(r, self.theta).sum(), products[-1], products[:-1]

    def objective(self, x: Tensor) -> Tensor:
        """f(x) + h(x): the loss with its penalty."""
        return self.loss(x) if self.problem.penalty is None else self.loss(x) + self.penalty(x)

    def penalty(self, x: Tensor) -> Tensor:
        """h(x)."""
        known, penalty = self.memo.at(x).known, self.problem.penalty
        if "penalty" not in known:
            value = 0.0 if penalty is None else penalty.value(self.problem.shaped(x), self.theta)
            known["penalty"] = torch.as_tensor(value, dtype=x.dtype, device=x.device).reshape(())
        return known["penalty"].clone()

    def prox(self, x: Tensor, step: Tensor | float) -> Tensor:
        """The minimiser of h(u) + ‖u − x‖²/(2·step), which is x itself if there is no penalty.

        `step` is a number, or a vector that is constant within each of the penalty's `blocks`.
        """
        if self.problem.penalty is None:
            return x
        step = torch.as_tensor(step, dtype=x.dtype, device=x.device)
        return self.problem.penalty.prox(
            self.problem.shaped(x), self.problem.shaped(step) if step.numel() > 1 else step, self.theta
        ).reshape(-1)

    def subgradient(self, x: Tensor) -> Tensor:
        """The shortest subgradient of f + h."""
        if self.problem.penalty is None:
            return self.gradient(x)
        shaped = self.problem.shaped
        return self.problem.penalty.subgradient(shaped(x), shaped(self.gradient(x)), self.theta).reshape(-1)

    def stationarity(self, x: Tensor) -> Tensor:
        """The norm of the shortest subgradient of f + h, which is 0 at a critical point."""
        return self.subgradient(x).norm()

    def check(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The stopping rule's quantity at x, and whether x meets the rule. It is free."""
        return self.problem.rule.check(self.observer(), x)

    @property
    def start(self) -> Tensor:
        """The problem's own start, which a run that is warm-started does not have as its x₀."""
        return self.problem.initial_point(self.theta)

    @property
    def smoothness(self) -> Tensor | float | None:
        """The Lipschitz constant of ∇f, if the problem declares one."""
        declared = self.problem.smoothness
        return declared(self.theta) if callable(declared) else declared

    def choose(self, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
        """`torch.where` for points: the result keeps what is known at both, so a rejected trial costs nothing more."""
        if condition.numel() != 1:  # A mixture of two points is a new one.
            return torch.where(condition, yes, no)
        first, second, condition = self.memo.at(yes), self.memo.at(no), condition.reshape(())
        point = self.memo.at(torch.where(condition, yes, no))
        point.paid = torch.where(condition, first.paid, second.paid)
        point.surely_paid = min(first.surely_paid, second.surely_paid)
        for name in sorted(first.known.keys() & second.known.keys()):
            point.known[name] = torch.where(condition, first.known[name], second.known[name])
        return point.x

    def when(self, condition: Tensor) -> "Oracle":
        """An oracle for a branch that is taken only if `condition` holds, and whose calls count only then."""
        return self._charging(None if self._charge is None else self._charge * condition)

    def observer(self, state: Any = None) -> "Oracle":
        """An oracle whose calls are free, for the stopping rule and the events."""
        observer = self._charging(None)
        observer.state = state
        return observer

    @property
    def _is_certain(self) -> bool:
        return isinstance(self._charge, float)

    def _charging(self, charge: Tensor | float | None) -> "Oracle":
        other = copy.copy(self)
        other._charge = charge
        return other

    def _ask(self, name: str, x: Tensor, rows: Tensor | None, calls: int = 1) -> dict[str, Tensor]:
        """Charge for a query that costs so many `calls`, less what has been paid at x. Return what is known there."""
        point = self.memo.at(x, rows)
        if self._charge is not None:
            due = self._charge * (calls - point.paid).clamp_min(0)
            count = 1 if self._vectorised else max(mapped_count(x), 1 if rows is None else mapped_count(rows))
            self.memo.calls, point.paid = self.memo.calls + count * due, point.paid + due
            self.memo.most_calls += count * max(calls - max(point.surely_paid, point.most_asked), 0)
            self.memo.differentiated |= x.requires_grad or (count == 1 and is_transformed(x))
            point.surely_paid = max(point.surely_paid, calls * self._is_certain)
            point.most_asked = max(point.most_asked, calls)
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
        self.memo.evaluations += 1
        return lambda x: (self._smooth if rows is None else self.problem.value)(x, theta)

    def _differentiate(self, function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        if not self.problem.differentiable:
            function(x)  # A loss that fails outright explains itself better.
            raise MistakeError(
                "autograd cannot follow the loss from x; write it in torch without .item(), .detach() or NumPy, "
                "or use a gradient-free algorithm and stopping rule"
            )
        if self._vectorised or is_transformed(x):
            return torch.func.grad_and_value(function)(x)
        with torch.enable_grad():  # Plain autograd also handles sparse tensors and users' own autograd functions.
            leaf = x.detach().requires_grad_()
            value = function(leaf)
            return torch.autograd.grad(value, leaf)[0], value.detach()
