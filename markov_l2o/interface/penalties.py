"""Non-smooth terms h(x, θ) with a proximal map. Each weight or limit is a number, a tensor or a key of θ."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from ..utils import trees
from ..utils.simplex import level
from .instances import Theta

Coefficient = float | Tensor | str
"""A weight or a limit, or the key of θ that holds it."""


@dataclass(frozen=True)
class Penalty:
    """A convex term, written for one instance. x has the shape of the start, or is flat if the start is a dict.

    `value(x, theta)` is h(x). `prox(x, step, theta)` minimises h(u) + ‖u − x‖²/(2·step) over u.
    `least_subgradient(x, gradient, theta)` is the shortest vector in gradient + ∂h(x). If it is left out, a very
    short proximal-gradient step approximates it.
    `requires` maps what must be true of θ, in words, to a test of it.
    `blocks` tells which coordinates may have a step of their own: "each" for a sum over the coordinates, or a label
    for each coordinate. `step` may then have the shape of x. By default all share one step.
    """

    value: Callable[[Tensor, Theta], Tensor]
    prox: Callable[[Tensor, Tensor, Theta], Tensor]
    least_subgradient: Callable[[Tensor, Tensor, Theta], Tensor] | None = None
    name: str = "custom"
    requires: Mapping[str, Callable[[Theta], Tensor]] = field(default_factory=dict, hash=False)
    blocks: Literal["each"] | Tensor | None = field(default=None, compare=False)

    def tied(self, values: Tensor) -> Tensor:
        """The mean of `values` over each coordinate's block."""
        if isinstance(self.blocks, str):
            return values
        labels = torch.zeros(len(values), dtype=torch.int64) if self.blocks is None else self.blocks.flatten()
        return (labels.bincount(values) / labels.bincount())[labels]

    def subgradient(self, x: Tensor, gradient: Tensor, theta: Theta) -> Tensor:
        """The shortest vector in gradient + ∂h(x)."""
        if self.least_subgradient is not None:
            return self.least_subgradient(x, gradient, theta)
        precision = torch.finfo(x.dtype)
        step = precision.eps ** (1 / 3) * (x.norm() + precision.eps) / (gradient.norm() + x.norm() + precision.eps)
        return (x - self.prox(x - step * gradient, step, theta)) / step


def _look_up(given: Coefficient, theta: Theta, x: Tensor) -> Tensor:
    return torch.as_tensor(theta[given] if isinstance(given, str) else given, dtype=x.dtype, device=x.device)


def _requirement(words: str, holds: Callable[..., Tensor], *parts: Coefficient) -> dict[str, Callable[[Theta], Tensor]]:
    """Constants are checked now, and keys of θ whenever there is a θ."""

    def test(theta: Theta) -> Tensor:
        values = (
            theta[item] if isinstance(item, str) else trees.real(item, "a penalty's weight or limit") for item in parts
        )
        return holds(*values).all()

    if keys := [f"θ[{given!r}]" for given in parts if isinstance(given, str)]:
        return {f"{words} ({' and '.join(keys)})": test}
    if not test({}):
        raise ValueError(f"{words}, but got {' and '.join(map(str, parts))}")
    return {}


def _weight_requirement(weight: Coefficient) -> dict[str, Callable[[Theta], Tensor]]:
    return _requirement("a penalty's weight must not be negative", lambda w: w >= 0, weight)


def l1(weight: Coefficient) -> Penalty:
    """The penalty Σ weight·|x|, which makes solutions sparse. `weight` is a number, an array or a key of θ."""
    requires = _weight_requirement(weight)

    def value(x: Tensor, theta: Theta) -> Tensor:
        w = _look_up(weight, theta, x)
        return (w * x.abs()).sum() if w.dim() else w * x.abs().sum()

    def prox(x: Tensor, step: Tensor, theta: Theta) -> Tensor:
        threshold = step * _look_up(weight, theta, x)
        return x - torch.minimum(torch.maximum(x, -threshold), threshold)

    def least_subgradient(x: Tensor, gradient: Tensor, theta: Theta) -> Tensor:
        shifted = gradient + _look_up(weight, theta, x) * x.sign()
        return torch.where(x == 0, prox(gradient, x.new_ones(()), theta), shifted)

    return Penalty(value, prox, least_subgradient, "l1", requires, "each")


@dataclass(frozen=True, kw_only=True, eq=False)
class Box(Penalty):
    """What `box` returns."""

    lower: Any
    upper: Any

    def limits(self, x: Tensor, theta: Theta) -> tuple[Tensor, Tensor]:
        return _look_up(self.lower, theta, x).expand_as(x), _look_up(self.upper, theta, x).expand_as(x)

    @property
    def has_names(self) -> bool:
        return isinstance(self.lower, Mapping) or isinstance(self.upper, Mapping)

    def by_position(self, shapes: Any) -> Penalty:
        """The box for a start with these named shapes."""

        def flat(limit: Any, default: float) -> Any:
            if not isinstance(limit, Mapping):
                return limit
            if unknown := [name for name in limit if not isinstance(shapes, dict) or name not in shapes]:
                raise ValueError(f"the bounds name {unknown}, but the start has no such entries")
            parts = (
                trees.real(limit.get(name, default), "a bound").double().expand(shape) for name, shape in shapes.items()
            )
            return torch.cat([part.reshape(-1) for part in parts])

        return box(flat(self.lower, -math.inf), flat(self.upper, math.inf))


def box(lower: Any = -math.inf, upper: Any = math.inf) -> Penalty:
    """The constraint lower ≤ x ≤ upper. If the start is a dict, a limit may be a dict of some of its names."""
    words = "a box is empty unless its lower limit is at most its upper limit"
    # Limits that are given by name are put in order and checked by the problem, which knows the start.
    by_name = isinstance(lower, Mapping) or isinstance(upper, Mapping)
    requires = {} if by_name else _requirement(words, operator.le, lower, upper)

    def value(x: Tensor, theta: Theta) -> Tensor:
        inside = (x >= _look_up(lower, theta, x)) & (x <= _look_up(upper, theta, x))
        return torch.where(inside.all(), x.new_zeros(()), math.inf)

    def prox(x: Tensor, step: Tensor, theta: Theta) -> Tensor:
        return torch.minimum(torch.maximum(x, _look_up(lower, theta, x)), _look_up(upper, theta, x))

    def least_subgradient(x: Tensor, gradient: Tensor, theta: Theta) -> Tensor:
        held_below = (x <= _look_up(lower, theta, x)) & (gradient > 0)
        held_above = (x >= _look_up(upper, theta, x)) & (gradient < 0)
        return torch.where(held_below | held_above, 0.0, gradient)

    return Box(value, prox, least_subgradient, "box", requires, "each", lower=lower, upper=upper)


def non_negative() -> Penalty:
    """The constraint x ≥ 0."""
    return box(lower=0.0)


def group(weight: Coefficient, groups: Tensor | list[int]) -> Penalty:
    """weight·Σ_g ‖x_g‖, where `groups` gives the number of each coordinate's group."""
    requires = _weight_requirement(weight)
    names, labels = torch.as_tensor(groups).flatten().unique(return_inverse=True)

    def squares(x: Tensor) -> Tensor:
        return x.new_zeros(len(names)).index_add(0, labels, x.flatten().square())

    def norms(x: Tensor) -> Tensor:
        return squares(x)[labels].reshape(x.shape).clamp_min(torch.finfo(x.dtype).tiny).sqrt()

    def value(x: Tensor, theta: Theta) -> Tensor:
        return _look_up(weight, theta, x) * squares(x).sqrt().sum()

    def prox(x: Tensor, step: Tensor, theta: Theta) -> Tensor:
        return x * (1 - step * _look_up(weight, theta, x) / norms(x)).clamp_min(0)

    def least_subgradient(x: Tensor, gradient: Tensor, theta: Theta) -> Tensor:
        at_zero = (squares(x) == 0)[labels].reshape(x.shape)
        shifted = gradient + _look_up(weight, theta, x) * x / norms(x)
        return torch.where(at_zero, prox(gradient, x.new_ones(()), theta), shifted)

    return Penalty(value, prox, least_subgradient, "group", requires, labels)


def simplex(total: float = 1.0) -> Penalty:
    """The constraint that x is not negative and sums to `total`."""
    if not 0 < total < math.inf:
        raise ValueError(f"the total of a simplex must be positive and finite, not {total}")

    def value(x: Tensor, theta: Theta) -> Tensor:
        inside = (x >= 0).all() & ((x.sum() - total).abs() <= torch.finfo(x.dtype).eps ** (2 / 3) * total)
        return torch.where(inside, x.new_zeros(()), math.inf)

    def prox(x: Tensor, step: Tensor, theta: Theta) -> Tensor:
        shares = (x.reshape(-1) - x.max()) / total  # Measured from the largest entry, little is lost in rounding.
        return (total * (shares - level(shares)).clamp_min(0)).reshape(x.shape)

    def subgradient(x: Tensor, gradient: Tensor, theta: Theta) -> Tensor:
        """Its multiplier for the sum is the best one near a solution, so elsewhere it may not be the shortest."""
        shifted = gradient - gradient.where(x > 0, 0.0).sum() / (x > 0).to(x.dtype).sum().clamp_min(1)
        return torch.where(x > 0, shifted, shifted.clamp_max(0))

    return Penalty(value, prox, subgradient, "simplex")
