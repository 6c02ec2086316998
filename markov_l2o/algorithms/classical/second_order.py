"""Classical methods that use curvature."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.algorithm import Algorithm, Alpha
from ...interface.oracle import Oracle, slack
from ..bases import require_dense
from ..parameters import require_smooth
from ..secants import Secants, dot
from ..sweeps import dense_damping, douglas_rachford
from ..trials import Trial

_LEAST_COSINE, _GROWTH = 1e-10, 4.0
"""L-BFGS does not use a secant whose s and y are orthogonal to rounding. If that step descended, the next is longer."""
_PROBE = 8
"""Conjugate gradients take a difference over so many step lengths. On a quadratic, a long one rounds less."""


class Search(NamedTuple):
    """The state of L-BFGS. `scale` is its initial matrix, and `noise` the rounding in the first loss."""

    x: Tensor
    secants: Secants
    scale: Tensor
    length: Tensor
    noise: Tensor


@dataclass(frozen=True)
class LBFGS(Algorithm):
    """Limited-memory BFGS (Liu and Nocedal, 1989): x ← x − length·H·∇f(x). Nothing is learned.

    H is (sᵀy/yᵀy)·I, updated to map each of the last `memory` changes y of the gradient to its move s. The length
    is 1, and shrinks until the loss falls. Each trial point is one step.
    """

    memory: int = 10

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Search:
        require_smooth(self, oracle.problem)
        scale = 1 / oracle.gradient(x).norm()
        return Search(x, Secants.empty(self.memory, x), scale, torch.ones_like(scale), slack(oracle.loss(x)))

    def step(self, alpha: Alpha, oracle: Oracle, state: Search, eta: None) -> Search:
        x, gradient = state.x, oracle.gradient(state.x)
        s = -state.length * state.secants.solve(gradient, lambda v: state.scale * v)
        point = x + s
        trial = Trial.of(
            gradient, s, oracle.gradient(point) - gradient, oracle.loss(point) - oracle.loss(x), state.noise
        )
        curved = trial.descends & (trial.sy > _LEAST_COSINE * s.norm() * trial.y.norm())
        pushed = state.secants.pushed(s, trial.y, curved)
        return Search(
            oracle.choose(trial.descends, point, x),
            Secants(*(torch.where(curved, new, old) for new, old in zip(pushed, state.secants, strict=True))),
            torch.where(curved, trial.sy / dot(trial.y, trial.y), state.scale),
            torch.where(curved, 1.0, state.length * torch.where(trial.descends, _GROWTH, trial.shrink)),
            state.noise,
        )


class Conjugate(NamedTuple):
    """The state of conjugate gradients. `length` is about that of the last step, along `direction`."""

    x: Tensor
    gradient: Tensor
    direction: Tensor
    length: Tensor


@dataclass(frozen=True)
class ConjugateGradients(Algorithm):
    """For quadratic losses (Hestenes and Stiefel, 1952). With the gradient g and the Hessian H,

        x ← x − (gᵀd/dᵀHd)·d;    d ← −g⁺ + (g⁺ᵀHd/dᵀHd)·d.

    One gradient call gives the product Hd. Nothing is learned.
    """

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Conjugate:
        require_smooth(self, oracle.problem)
        gradient = oracle.gradient(x)
        return Conjugate(x, gradient, -gradient, 1 / gradient.norm())

    def step(self, alpha: Alpha, oracle: Oracle, state: Conjugate, eta: None) -> Conjugate:
        x, gradient, direction, probe = state
        product = (oracle.gradient(x + _PROBE * probe * direction) - gradient) / (_PROBE * probe)
        length = -dot(gradient, direction) / dot(direction, product)
        new = gradient + length * product
        beta = dot(new, product) / dot(direction, product)
        return Conjugate(x + length * direction, new, beta * direction - new, torch.maximum(length.abs(), probe / 2))


class Splitting(NamedTuple):
    """The state of Douglas-Rachford. `calibrated` holds ρ and the factorised Hessian, if the run measured its own."""

    x: Tensor
    z: Tensor
    calibrated: tuple[Tensor, ...]


@dataclass(frozen=True, eq=False)
class DouglasRachford(Algorithm):
    """Douglas-Rachford splitting, which is ADMM, for a quadratic loss with a penalty (Lions and Mercier, 1979).

    x = prox_h(z) and z ← z + relax·(prox_f(2x − z) − x), at step 1/rho. `rho` defaults to the Hessian's mean diagonal.
    Unless the `hessian` is given, each run measures its own at the start, for d oracle calls.
    """

    rho: float | None = None
    relax: float = 1.0
    hessian: Tensor | None = None

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Splitting:
        require_dense(oracle.problem)
        if self.hessian is not None:
            return Splitting(x, x, ())
        gradients = torch.stack([oracle.gradient(x + unit) for unit in torch.eye(len(x), dtype=x.dtype)])
        return Splitting(x, x, self._factorised(gradients - oracle.gradient(x)))

    def step(self, alpha: Alpha, oracle: Oracle, state: Splitting, eta: None) -> Splitting:
        rho, damping = state.calibrated if self.hessian is None else self._factorised(self.hessian)
        z = douglas_rachford(
            oracle.prox, state.x, oracle.gradient(state.x), state.z, rho, self.relax, lambda v: v @ damping, sweeps=1
        )
        return Splitting(oracle.prox(z, 1 / rho), z, state.calibrated)

    def _factorised(self, hessian: Tensor) -> tuple[Tensor, ...]:
        rho = hessian.diagonal().mean() if self.rho is None else hessian.new_full((), self.rho)
        return rho, dense_damping(hessian, rho)
