"""Sweeps of Douglas-Rachford splitting, on a penalty plus a quadratic."""

from collections.abc import Callable

import torch
from torch import Tensor


def douglas_rachford(
    prox: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    gradient: Tensor,
    z: Tensor,
    rho: Tensor,
    relax: Tensor | float,
    damp: Callable[[Tensor], Tensor],
    sweeps: int,
) -> Tensor:
    """Sweeps from z on the penalty plus the loss's quadratic model at x. `damp` multiplies by B·(B + ρI)⁻¹."""
    step = 1 / rho
    pull = step * gradient
    centre = x + pull
    for _ in range(sweeps):
        point = prox(z, step)
        z = torch.lerp(z, point - pull - damp(torch.lerp(z, point, 2.0) - centre), relax)
    return z


def dense_damping(curvature: Tensor, rho: Tensor) -> Tensor:
    """B·(B + ρI)⁻¹ for a symmetric B."""
    identity = torch.eye(len(curvature), dtype=curvature.dtype)
    return (identity - torch.linalg.inv_ex(curvature / rho + identity).inverse).contiguous()
