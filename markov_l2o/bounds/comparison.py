"""A bound on the ratio of two mean costs, from paired runs."""

import math

import numpy as np
from numpy.typing import ArrayLike

from .numerics import confidence_cost, least_rejected, unit_values
from .pac_bayes import GAMMAS


def cost_ratio(costs: ArrayLike, baseline: ArrayLike, limit: float, delta: float, complexity: float = 0.0) -> float:
    """An upper bound κ on E cost / E baseline, for costs in [0, limit] and baseline costs that are not negative.

    If E cost ≥ κ·E baseline, the wealth Π(1 + γ·(κ·baseline − cost)/limit) has mean at most 1, and so has its average
    over γ. The wealth grows with κ, so the rejected values form an interval. It is infinite if none is rejected.
    An α that was drawn from a posterior pays its `complexity`, as in the PAC-Bayes bounds.

    >>> round(cost_ratio([10] * 1000, [100] * 1000, 500, 0.05), 3)
    0.121
    """
    scaled = np.stack([unit_values(np.asarray(costs) / limit), np.asarray(baseline) / limit])
    if not np.all((scaled[1] >= 0) & np.isfinite(scaled[1])):
        raise ValueError("baseline costs must be finite and not negative")
    (ours, theirs), counts = np.unique(scaled, axis=1, return_counts=True)
    gammas = np.array(GAMMAS)[:, None]
    threshold = confidence_cost(delta) + complexity + math.log(len(gammas))

    def rejects(m: float) -> bool:
        return np.logaddexp.reduce(np.log1p(gammas * (m / (1 - m) * theirs - ours)) @ counts) >= threshold

    m = least_rejected(rejects)  # κ = m/(1 − m) maps the unit interval onto all ratios.
    return m / (1 - m) if m < 1 else math.inf
