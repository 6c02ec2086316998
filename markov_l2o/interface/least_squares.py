"""Losses that are sums over residuals, and say so, which gives the oracle their Jacobian."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .instances import Theta


class Terms:
    """φ in the loss Σ φ(rᵢ). Here it is r²/2."""

    is_robust = False

    def value(self, r: Tensor, theta: Theta) -> Tensor:
        return r * r / 2

    def slope(self, r: Tensor, theta: Theta) -> Tensor:
        """φ′(r)."""
        return r

    def weight(self, r: Tensor, theta: Theta, floor: float) -> Tensor | None:
        """What stands for φ″(r), at least `floor` times φ′(r)/r. None means 1."""
        return None


_RHO: dict[str, Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]] = {
    "soft_l1": lambda z: (2 * z / (1 + (1 + z).sqrt()), (1 + z).rsqrt(), -0.5 * (1 + z).rsqrt() / (1 + z)),
    "huber": lambda z: (
        torch.where(z <= 1, z, 2 * z.clamp_min(1).sqrt() - 1),
        z.clamp_min(1).rsqrt(),
        torch.where(z <= 1, 0.0, -0.5 * z.clamp_min(1).rsqrt() / z.clamp_min(1)),
    ),
    "cauchy": lambda z: (z.log1p(), 1 / (1 + z), -1 / (1 + z) ** 2),
    "arctan": lambda z: (z.atan(), 1 / (1 + z * z), -2 * z / (1 + z * z) ** 2),
}
"""ρ(z), ρ′(z) and ρ″(z), under SciPy's names."""


@dataclass(frozen=True)
class Robust(Terms):
    """φ(r) = scale²·ρ(r²/scale²)/2."""

    name: str
    scale: float
    is_robust = True

    def _rho(self, r: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return _RHO[self.name]((r / self.scale) ** 2)

    def value(self, r: Tensor, theta: Theta) -> Tensor:
        return self.scale**2 / 2 * self._rho(r)[0]

    def slope(self, r: Tensor, theta: Theta) -> Tensor:
        return r * self._rho(r)[1]

    def weight(self, r: Tensor, theta: Theta, floor: float) -> Tensor:
        _, first, second = self._rho(r)
        return torch.maximum(first + 2 * second * (r / self.scale) ** 2, floor * first)


@dataclass(frozen=True)
class Poisson(Terms):
    """Half the deviance of the counts y = θ[key], where r = mean − y. The weights are Fisher's, 1/mean."""

    key: str

    def _counts(self, theta: Theta) -> Tensor:
        return theta[self.key].nan_to_num(1.0).reshape(-1)  # A missing point has r = 0.

    def value(self, r: Tensor, theta: Theta) -> Tensor:
        y = self._counts(theta)
        return torch.where((r + y >= 0) & (y >= 0), r - y * (r / y.where(y > 0, torch.inf)).log1p(), torch.nan)

    def slope(self, r: Tensor, theta: Theta) -> Tensor:
        return torch.where(self._counts(theta) > 0, r * self.weight(r, theta, 0), 1.0)

    def weight(self, r: Tensor, theta: Theta, floor: float) -> Tensor:
        return 1 / (r + self._counts(theta)).clamp_min(torch.finfo(r.dtype).eps)


@dataclass(frozen=True, eq=False)
class LeastSquares:
    """The loss Σ φ(rᵢ(x, θ)). `count(θ)` tells how many of the residuals are real, if some only fill a gap."""

    residuals: Callable[[Any, Theta], Tensor]
    terms: Terms = field(default_factory=Terms)
    absolute_sigma: bool = False
    count: Callable[[Theta], Tensor] | None = None

    def flat(self, x: Any, theta: Theta) -> Tensor:
        """The residuals as one real vector. Complex ones give their real parts, and then their imaginary parts."""
        r = self.residuals(x, theta).reshape(-1)
        return torch.cat([r.real, r.imag]) if r.is_complex() else r

    def __call__(self, x: Any, theta: Theta) -> Tensor:
        return self.terms.value(self.flat(x, theta), theta).sum()


def robust_terms(loss: str, f_scale: float) -> Terms:
    """The terms for SciPy's arguments `loss` and `f_scale`."""
    if loss not in ("linear", *_RHO):
        raise ValueError(f"loss must be one of {['linear', *_RHO]}, not {loss!r}")
    if not 0 < f_scale < math.inf:
        raise ValueError(f"f_scale must be positive and finite, not {f_scale}")
    return Terms() if loss == "linear" else Robust(loss, float(f_scale))


def least_squares(
    residuals: Callable[[Any, Theta], Tensor],
    *,
    loss: str = "linear",
    f_scale: float = 1.0,
    absolute_sigma: bool = False,
) -> LeastSquares:
    """The loss ½‖residuals(x, theta)‖² for `ml.Problem`, with its structure declared.

    Algorithms can then ask for the residuals and their Jacobian, `learn` chooses Levenberg-Marquardt, and solutions
    have standard errors. Residuals may have any shape, and may be complex. To weight them, divide by their deviations.

    loss, f_scale: "soft_l1", "huber", "cauchy" or "arctan" limit the pull of residuals beyond `f_scale`, as in SciPy.
    absolute_sigma: the residuals have variance 1, so that standard errors are not scaled by the fit's own scatter.
    """
    if not callable(residuals):
        raise ValueError("residuals must be a function of (x, theta)")
    return LeastSquares(residuals, robust_terms(loss, f_scale), absolute_sigma)
