"""Bounds for an algorithm that was fixed before the data were seen."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betainc

from .numerics import confidence_cost, least_rejected, unit_values


def clopper_pearson(count: int, n: int, delta: float) -> float:
    """The exact upper bound on a probability whose event happened `count` times in n trials.

    It is the p at which P(Bin(n, p) ≤ count) = δ. Reference: Clopper and Pearson, Biometrika 26 (1934).

    >>> round(clopper_pearson(5, 1000, 0.05), 6)
    0.010484
    """
    confidence_cost(delta)
    if not 0 <= count <= n:
        raise ValueError(f"count must lie between 0 and n = {n}, not {count}")
    return 1.0 if count == n else least_rejected(lambda p: betainc(n - count, count + 1, 1 - p) <= delta)


def betting(values: ArrayLike, delta: float, c: float = 0.99) -> float:
    """Waudby-Smith and Ramdas' bound on the mean of values in [0, 1], taken in the order they were drawn.

    It is the least m at which the wealth Π(1 + λ_i·(m − X_i)) ever reaches 1/δ. The bet λ_i follows the variance of
    the earlier values and is at most c/(1 − m). Sorted values make the bound false. Reference: arXiv 2010.09686.

    >>> round(betting([0.1, 0.3] * 125, 0.05, c=0.5), 6)
    0.221805
    """
    x, cost = unit_values(values), confidence_cost(delta)
    if not 0 < c < 1:
        raise ValueError(f"c must lie strictly between 0 and 1, not {c}")
    counts = np.arange(2, x.size + 2)
    means = (0.5 + np.cumsum(x)) / counts
    variances = (0.25 + np.cumsum((x - means) ** 2)) / counts
    bets = np.sqrt(2 * cost / (x.size * np.concatenate([[0.25], variances[:-1]])))
    return least_rejected(lambda m: np.cumsum(np.log1p(np.minimum(bets, c / (1 - m)) * (m - x))).max() >= cost)
