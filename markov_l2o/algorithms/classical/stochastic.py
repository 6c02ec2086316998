"""Classical mini-batch methods. On a problem that declares no rows they take the full gradient."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.algorithm import Algorithm, Alpha
from ...interface.oracle import Oracle
from ...interface.problem import Problem
from ..parameters import require_smooth
from ..secants import dot


class MiniBatch(Algorithm):
    """An algorithm whose η is the rows of a mini-batch."""

    def noise(self, problem: Problem, x: Tensor) -> Tensor | None:
        return None if problem.rows is None else problem.rows.sample()


class Velocity(NamedTuple):
    """The state of SGD."""

    x: Tensor
    velocity: Tensor


@dataclass(frozen=True)
class SGD(MiniBatch):
    """v ← momentum·v + g and x ← prox(x − rate·v), where g is the mini-batch gradient (Robbins and Monro, 1951)."""

    rate: float = 1e-3
    momentum: float = 0.0

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Velocity:
        return Velocity(x, torch.zeros_like(x))

    def step(self, alpha: Alpha, oracle: Oracle, state: Velocity, eta: Tensor | None) -> Velocity:
        velocity = self.momentum * state.velocity + oracle.gradient(state.x, eta)
        return Velocity(oracle.prox(state.x - self.rate * velocity, self.rate), velocity)


@dataclass(frozen=True)
class PolyakSGD(SGD):
    """Heavy ball with Polyak's step rate·f/‖g‖², for losses whose least value is near 0 (arXiv 2406.04142)."""

    rate: float = 0.5
    momentum: float = 0.7

    def step(self, alpha: Alpha, oracle: Oracle, state: Velocity, eta: Tensor | None) -> Velocity:
        require_smooth(self, oracle.problem)
        gradient = oracle.gradient(state.x, eta)
        size = self.rate * (oracle.loss(state.x, eta) / dot(gradient, gradient)).nan_to_num(0, 0, 0)
        velocity = self.momentum * state.velocity + size * gradient
        return Velocity(state.x - velocity, velocity)


class Moments(NamedTuple):
    """The state of Adam: the running means of g and g², and the steps so far."""

    x: Tensor
    first: Tensor
    second: Tensor
    age: Tensor


@dataclass(frozen=True)
class Adam(MiniBatch):
    """x ← x − rate·m/(√v + eps), where m and v are unbiased running means of g and g² (arXiv 1412.6980)."""

    rate: float = 1e-2
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Moments:
        require_smooth(self, oracle.problem)
        return Moments(x, torch.zeros_like(x), torch.zeros_like(x), x.new_zeros(()))

    def step(self, alpha: Alpha, oracle: Oracle, state: Moments, eta: Tensor | None) -> Moments:
        gradient, age = oracle.gradient(state.x, eta), state.age + 1
        first, second = gradient.lerp(state.first, self.beta1), gradient.square().lerp(state.second, self.beta2)
        move = first / (1 - self.beta1**age) / ((second / (1 - self.beta2**age)).sqrt() + self.eps)
        return Moments(state.x - self.rate * move, first, second, age)
