"""PAC-Bayes bounds.

`complexity` is KL(ρ‖π) for a statement about the posterior ρ, or ln(dρ/dπ)(α) for one draw α from it. Every other
parameter must be fixed before the data are seen.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from .numerics import Floats, confidence_cost, least_rejected, round_up, unit_values

GAMMAS = tuple(-math.expm1(-(2.0**j)) for j in range(-6, 4))
"""The ten values of γ that the default bound hedges over."""


def hoeffding(mean: float, limit: float, n: int, complexity: float, lam: float, delta: float) -> float:
    """Sucker and Ochs' stopping-time theorem (`limit` is t_max) and rate theorem (`limit` is r_max).

    E X ≤ mean + (complexity + λ²·limit²/(2n) + ln(1/δ))/λ. Reference: arXiv 2408.11629.

    >>> round(hoeffding(100, 500, 1000, 2, 0.2, 0.05), 6)
    149.978661
    """
    _check_lambda(lam)
    return round_up(mean + (complexity + (lam * limit) ** 2 / (2 * n) + confidence_cost(delta)) / lam, limit)


def catoni(share: float, n: int, complexity: float, lam: float, delta: float) -> float:
    """Catoni's bound on a failure probability, from the `share` of n runs that failed.

    P ≤ Φ⁻¹(share + (complexity + ln(1/δ))/λ), where Φ⁻¹(p) = (1 − exp(−pλ/n))/(1 − exp(−λ/n)).
    Reference: arXiv 2410.07704.

    >>> round(catoni(0.02, 500, 1.5, 300, 0.05), 6)
    0.04604
    """
    _check_lambda(lam)
    exponent = max(share * lam + complexity + confidence_cost(delta), 0.0) / n
    return round_up(math.expm1(-exponent) / math.expm1(-lam / n))


def log_loss(values: ArrayLike, gamma: float) -> Floats:
    """−ln(1 − γX) for each X in [0, 1]. Its mean is G_γ."""
    if not 0 < gamma < 1:
        raise ValueError(f"gamma must lie strictly between 0 and 1, not {gamma}")
    return -np.log1p(-gamma * unit_values(values))


def default(mean_log_loss: float, gamma: float, n: int, complexity: float, delta: float) -> float:
    """Bound (B): E X ≤ (1 − exp(−G_γ − (complexity + ln(1/δ))/n))/γ.

    >>> round(default(log_loss([0.1, 0.3], 0.9).mean(), 0.9, 1000, 2, 0.05), 6)
    0.210017
    """
    return round_up(-math.expm1(-max(mean_log_loss + (complexity + confidence_cost(delta)) / n, 0.0)) / gamma)


def hedge(favourite: float | None = None) -> tuple[Sequence[float], Sequence[float]]:
    """The values of γ and their weights: half on `favourite`, if there is one, and the rest on `GAMMAS`."""
    if favourite is None:
        return GAMMAS, [0.1] * 10
    return (favourite, *GAMMAS), [0.5] + [0.05] * 10


def hedged(
    mean_log_losses: ArrayLike, gammas: ArrayLike, weights: ArrayLike, n: int, complexity: float, delta: float
) -> float:
    """Bound (M): the root m of ln Σ_j w_j·exp(−n·G_j)·(1 − γ_j·m)^(−n) = complexity + ln(1/δ).

    >>> gammas, weights = hedge()
    >>> round(hedged([log_loss([0.1, 0.3], g).mean() for g in gammas], gammas, weights, 1000, 0, 0.05), 6)
    0.209001
    """
    if np.sum(weights) > 1 + 1e-12:
        raise ValueError("the weights of a hedge must sum to at most 1")
    threshold = complexity + confidence_cost(delta)
    offsets = np.log(weights) - n * np.asarray(mean_log_losses)
    return least_rejected(lambda m: np.logaddexp.reduce(offsets - n * np.log1p(-m * np.asarray(gammas))) >= threshold)


def best_gamma(pilot: ArrayLike, n: int, complexity: float, delta: float) -> float:
    """The γ that would minimise (B) on n values like `pilot`, which must not be certification data."""
    gammas = -np.expm1(-np.geomspace(2.0**-8, 8, 45))
    return float(min(gammas, key=lambda g: default(log_loss(pilot, g).mean(), g, n, complexity, delta)))


def _check_lambda(lam: float) -> None:
    if not 0 < lam < math.inf:
        raise ValueError(f"lam must be positive and finite, not {lam}")
