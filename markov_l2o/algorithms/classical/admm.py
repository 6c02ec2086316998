"""The classical method for linear constraints."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.algorithm import Algorithm, Alpha
from ...interface.oracle import Oracle
from ..bases import require_dense

_PROXIMAL, _EQUALITY = 1e-6, 1e3
"""The weight σ, relative to the curvature, and the factor on ρ for an equality. Both are as in OSQP."""


def loss_scale(hessian: Tensor, gradient: Tensor, x: Tensor) -> Tensor:
    """A typical curvature. Where the loss is linear, it is the one that would move x by its own size."""
    curvature, slope = hessian.diagonal().abs().mean(), gradient.abs().max() / (1 + x.abs().max())
    scale = torch.where(curvature > 1e-6 * slope, curvature, slope)
    return scale.where(scale > 0, 1.0)


def row_weights(matrix: Tensor) -> Tensor:
    """1/‖row‖², or 1 for a row of zeros."""
    squares = matrix.square().sum(1)
    return 1 / squares.where(squares > 0, 1.0)


class Alternating(NamedTuple):
    """z follows A·x within the limits. The last changes of the dual and of x are offered as proofs."""

    x: Tensor
    dual: Tensor
    z: Tensor
    infeasibility: Tensor
    ray: Tensor
    rho: Tensor
    inverse: Tensor


@dataclass(frozen=True, eq=False)
class ADMM(Algorithm):
    """The alternating direction method of multipliers, in the form of OSQP (Stellato and others, arXiv 1711.08013).

        s = −(H + σI + AᵀρA)⁻¹·(∇f(x) + Aᵀ(y + ρ(Ax − z)));    x ← x + relax·s;
        w = z + relax·(A(x_old + s) − z);    z ← Π(w + y/ρ);    y ← y + ρ(w − z).

    Each row's ρ is `rho` times the mean curvature over the row's squared length. H is the Hessian at the start, which
    takes one oracle call for each unknown unless the `hessian` is given.
    """

    rho: float = 1.0
    relax: float = 1.6
    hessian: Tensor | None = None

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Alternating:
        require_dense(oracle.problem)
        matrix, lower, upper = oracle.constraints
        hessian = oracle.hessian(x) if self.hessian is None else self.hessian
        scale = loss_scale(hessian, oracle.gradient(x), x) if self.hessian is None else hessian.diagonal().mean()
        rho = self.rho * scale * row_weights(matrix) * torch.where(lower == upper, _EQUALITY, 1.0)
        system = hessian + (matrix.T * rho) @ matrix + _PROXIMAL * scale * torch.eye(len(x), dtype=x.dtype)
        z, zero = torch.minimum(torch.maximum(matrix @ x, lower), upper), torch.zeros_like(rho)
        return Alternating(x, zero, z, zero, torch.zeros_like(x), rho, torch.linalg.inv_ex(system).inverse.contiguous())

    def step(self, alpha: Alpha, oracle: Oracle, state: Alternating, eta: None) -> Alternating:
        (matrix, lower, upper), rho = oracle.constraints, state.rho
        miss = matrix @ state.x - state.z
        s = -(oracle.gradient(state.x) + (state.dual + rho * miss) @ matrix) @ state.inverse
        w = state.z + self.relax * (miss + matrix @ s)
        z = torch.minimum(torch.maximum(w + state.dual / rho, lower), upper)
        change = rho * (w - z)
        return Alternating(state.x + self.relax * s, state.dual + change, z, change, s, rho, state.inverse)
