"""Argument checks and root finding that err on the safe side."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

ROUNDING = 1e-13
"""Relative margin on every bound. It covers the float64 error of evaluating the formula."""


def confidence_cost(delta: float) -> float:
    """ln(1/δ)."""
    if not 0 < delta < 1:
        raise ValueError(f"delta must lie strictly between 0 and 1, not {delta}; 0.05 gives 95% confidence")
    return -math.log(delta)


def unit_values(values: ArrayLike) -> Floats:
    """`values` in float64, after checking that there are some and that all lie in [0, 1]."""
    array = np.asarray(values, dtype=np.float64)
    if array.size == 0 or not np.all((array >= 0) & (array <= 1)):
        raise ValueError("a bound needs at least one value, and every value must lie in [0, 1]")
    return array


def round_up(bound: float, limit: float = 1.0) -> float:
    """`bound` moved outwards and clipped to [0, limit]. NaN gives the limit."""
    return limit if math.isnan(bound) else min(max(float(bound) * (1 + ROUNDING), 0.0), limit)


def least_rejected(rejects: Callable[[float], bool]) -> float:
    """The least m in [0, 1] that a monotone test rejects, from above, or 1 if it rejects none."""
    low, high = 0.0, 1.0
    for _ in range(60):
        middle = (low + high) / 2
        if middle == high:
            break
        low, high = (low, middle) if rejects(middle) else (middle, high)
    return round_up(high)
