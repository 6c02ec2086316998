"""Classical first-order methods. Each applies the penalty's proximal map, if there is one.

A `rate` of None means 1/L. L is the problem's `smoothness`, or else an estimate at the start for 20 oracle calls.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.algorithm import Algorithm, Alpha
from ...interface.oracle import Oracle

_POWER_ITERATIONS, _MARGIN = 19, 1.1
"""L is estimated by power iteration on differences of gradients. That approaches it from below, hence the margin."""


def initial_rate(rate: float | None, oracle: Oracle, x: Tensor) -> Tensor:
    """The given `rate`, or else 1/L."""
    if rate is not None:
        return x.new_full((), rate)
    if oracle.smoothness is not None:
        return x.new_ones(()) / oracle.smoothness
    gradient, h = oracle.gradient(x), torch.finfo(x.dtype).eps ** (1 / 3) * (1 + x.norm())
    direction = torch.arange(1, len(x) + 1, dtype=x.dtype, device=x.device).square().sin()
    for _ in range(_POWER_ITERATIONS):
        direction = (oracle.gradient(x + h * direction / direction.norm()) - gradient) / h
    return 1 / (_MARGIN * direction.norm())


class Descent(NamedTuple):
    """The state of gradient descent."""

    x: Tensor
    rate: Tensor


@dataclass(frozen=True)
class GradientDescent(Algorithm):
    """x ← prox(x − rate·∇f(x)) (Cauchy, 1847). Nothing is learned.

    `rate` defaults to 1/L, where L is the problem's `smoothness` or else is estimated at the start, for 20 calls.
    """

    rate: float | None = None

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Descent:
        return Descent(x, initial_rate(self.rate, oracle, x))

    def step(self, alpha: Alpha, oracle: Oracle, state: Descent, eta: None) -> Descent:
        return Descent(oracle.prox(state.x - state.rate * oracle.gradient(state.x), state.rate), state.rate)


class ISTA(GradientDescent):
    """x ← prox(x − rate·∇f(x)): gradient descent under the name it has when there is a penalty."""


class Momentum(NamedTuple):
    """The state of the heavy ball, with the `previous` x."""

    x: Tensor
    previous: Tensor
    rate: Tensor


@dataclass(frozen=True)
class HeavyBall(Algorithm):
    """x ← prox(x − rate·∇f(x) + momentum·(x − previous x)) (Polyak, 1964). Nothing is learned.

    `rate` defaults to 1/L, as for `GradientDescent`.
    """

    rate: float | None = None
    momentum: float = 0.9

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Momentum:
        return Momentum(x, x, initial_rate(self.rate, oracle, x))

    def step(self, alpha: Alpha, oracle: Oracle, state: Momentum, eta: None) -> Momentum:
        x, previous, rate = state
        return Momentum(oracle.prox(x - rate * oracle.gradient(x) + self.momentum * (x - previous), rate), x, rate)


class Extrapolated(NamedTuple):
    """The state of Nesterov's method, which takes its next gradient at y."""

    x: Tensor
    y: Tensor
    t: Tensor
    rate: Tensor


@dataclass(frozen=True)
class Nesterov(Algorithm):
    """x⁺ = prox(y − rate·∇f(y)) and y⁺ = x⁺ + β·(x⁺ − x), where β is `momentum` or else (t − 1)/t⁺.

    With `restart`, β is dropped whenever (y − x⁺)·(x⁺ − x) > 0. Reference: O'Donoghue and Candès, arXiv 1204.3982.
    """

    rate: float | None = None
    momentum: float | None = None
    restart: bool = False

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Extrapolated:
        return Extrapolated(x, x, x.new_ones(()), initial_rate(self.rate, oracle, x))

    def step(self, alpha: Alpha, oracle: Oracle, state: Extrapolated, eta: None) -> Extrapolated:
        x = oracle.prox(state.y - state.rate * oracle.gradient(state.y), state.rate)
        move, t = x - state.x, (1 + (1 + 4 * state.t**2).sqrt()) / 2
        beta = (state.t - 1) / t if self.momentum is None else self.momentum
        if self.restart:
            uphill = ((state.y - x) * move).sum() > 0
            beta, t = torch.where(uphill, 0.0, beta + torch.zeros_like(t)), torch.where(uphill, 1.0, t)
        return Extrapolated(x, x + beta * move, t, state.rate)


@dataclass(frozen=True)
class FISTA(Nesterov):
    """x⁺ = prox(y − rate·∇f(y)) and y⁺ = x⁺ + (t − 1)/t⁺·(x⁺ − x), where t⁺ = (1 + √(1 + 4t²))/2.

    It is `Nesterov` with restart. Reference: Beck and Teboulle, SIAM Journal on Imaging Sciences 2 (2009).
    """

    restart: bool = True
