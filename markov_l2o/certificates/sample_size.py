"""How many problems a tight certificate needs. It is worked out from runs on other problems."""

import bisect
import math

import numpy as np

from .. import bounds
from ..process.runs import Runs
from .methods import Method

GAP, SOLVED = 0.05, 0.999
"""The aims: a bound on the mean stopping time within this share of the observed mean, and this share solved."""

_UNSEEN_FAILURES = 2
"""A pilot cannot show failures as rare as those that matter, so there is room for so many."""

_NATS_FOR_HEDGING = 2.0
"""About what the mixture over γ in bound (M) costs."""
_MARGIN = 1.3
"""The pilot's mean and variance are themselves estimates."""

_WITHOUT_A_PILOT = 10_000
"""Enough for the aim on the mean if `t_max` is some fifty times the mean steps."""


def enough_problems(pilot: Runs | None, t_max: int, method: Method, delta: float) -> int:
    """The n that meets both aims, at a claim's share `delta` of the certificate's δ."""
    nats = method.complexity - math.log(delta) + _NATS_FOR_HEDGING * (method.default_theorem is not None)

    def shows_solved(n: int) -> bool:
        return bounds.clopper_pearson(_UNSEEN_FAILURES, n, math.exp(-nats) / 2) <= 1 - SOLVED

    for_solved = bisect.bisect_left(range(2**40), True, lo=_UNSEEN_FAILURES + 1, key=shows_solved)
    if pilot is None:
        return max(for_solved, _WITHOUT_A_PILOT)
    # The gap is about t_max·nats/n + deviation·√(2·nats/n), as in Bernstein's inequality.
    times = pilot.stopping_time.numpy()
    gap, spread = GAP * max(float(times.mean()), 1.0), float(np.std(times)) * math.sqrt(2 * nats)
    root = (spread + math.sqrt(spread**2 + 4 * gap * t_max * (nats + 2 * _UNSEEN_FAILURES))) / (2 * gap)
    return max(for_solved, math.ceil(_MARGIN * root**2))
