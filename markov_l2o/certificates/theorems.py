"""The PAC-Bayes theorems in one form, which serves both as a bound and as the factor in SVI's model.

Each bounds the mean of values X in [0, 1] through the means of some statistics of X. `settled` sets a theorem's free
parameter from pilot values, which never come from the certification problems.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from .. import bounds
from ..bounds.numerics import Floats, confidence_cost

EXPECTED_COMPLEXITY = 1.0
"""The KL that free parameters are tuned for."""
_MOST_FOR_TUNING = 4096
"""The pilot is repeated to n values, or to so many, beyond which the best γ is not worth the time."""


class Theorem(ABC):
    """A bound on a mean, together with the factor that makes SVI minimise that bound."""

    @abstractmethod
    def settled(self, pilot: Floats | None, n: int, delta: float, span: float) -> "Theorem":
        """This theorem with nothing left to choose. `span` is the length of the functional's range."""

    @abstractmethod
    def bound(self, means: Floats, n: int, complexity: float, delta: float) -> float:
        """The bound on E X, from the mean of each statistic."""

    @abstractmethod
    def log_factor(self, values: Floats, n: int) -> Floats:
        """Each run's factor in the model whose ELBO is, up to a monotone map, minus the bound."""

    def statistics(self, values: Floats) -> Floats:
        """The statistics along a new first axis. Each is 0 at X = 0, increasing and convex."""
        return values[None]


@dataclass(frozen=True)
class Hedged(Theorem):
    """The default bound on a mean, which adapts to the variance by mixing Catoni's bound over its parameter γ.

    Half of its weight is on `gamma`, by default the best one on other problems. It is (M) in docs/certificates.md.
    """

    gamma: float | None = None

    def settled(self, pilot: Floats | None, n: int, delta: float, span: float) -> "Hedged":
        if self.gamma is not None or pilot is None:
            return self
        # One failure is added, since a small pilot can miss those that the certification set will hold.
        padded = np.append(np.resize(pilot, min(n, _MOST_FOR_TUNING)), 1.0)
        return Hedged(bounds.best_gamma(padded, n, EXPECTED_COMPLEXITY, delta))

    def statistics(self, values: Floats) -> Floats:
        return np.stack([bounds.log_loss(values, gamma) for gamma in bounds.hedge(self.gamma)[0]])

    def bound(self, means: Floats, n: int, complexity: float, delta: float) -> float:
        return bounds.hedged(means, *bounds.hedge(self.gamma), n, complexity, delta)

    def log_factor(self, values: Floats, n: int) -> Floats:
        return -bounds.log_loss(values, self.gamma or 0.5)

    def __str__(self) -> str:
        return "hedged PAC-Bayes bound (M)" + (f", γ = {self.gamma:.4g}" if self.gamma else "")


@dataclass(frozen=True)
class Hoeffding(Theorem):
    """The papers' stopping-time and rate theorems. `lam` is in the functional's own units, as in the papers."""

    lam: float | None = None
    span: float = 1.0

    def settled(self, pilot: Floats | None, n: int, delta: float, span: float) -> "Hoeffding":
        best = math.sqrt(2 * n * (EXPECTED_COMPLEXITY + confidence_cost(delta))) / span
        return Hoeffding(best if self.lam is None else self.lam, span)

    def bound(self, means: Floats, n: int, complexity: float, delta: float) -> float:
        return bounds.hoeffding(means[0], 1.0, n, complexity, _chosen(self.lam) * self.span, delta)

    def log_factor(self, values: Floats, n: int) -> Floats:
        return -_chosen(self.lam) * self.span / n * values

    def __str__(self) -> str:
        return f"Sucker and Ochs' theorem, λ = {self.lam:.4g}"


@dataclass(frozen=True)
class Catoni(Theorem):
    """The papers' convergence theorem, for the probability of an event (arXiv 2410.07704).

    Its λ is `lam`, or else the best one on other problems. `ml.bounds.catoni` has the formula.
    """

    lam: float | None = None

    def settled(self, pilot: Floats | None, n: int, delta: float, span: float) -> "Catoni":
        gamma = Hedged().settled(pilot, n, delta, span).gamma or 0.5
        return self if self.lam is not None else Catoni(-n * math.log1p(-gamma))

    def bound(self, means: Floats, n: int, complexity: float, delta: float) -> float:
        return bounds.catoni(means[0], n, complexity, _chosen(self.lam), delta)

    def log_factor(self, values: Floats, n: int) -> Floats:
        return -_chosen(self.lam) / n * values

    def __str__(self) -> str:
        return f"Catoni's bound, λ = {self.lam:.4g}"


def _chosen(lam: float | None) -> float:
    if lam is None or not lam > 0:
        raise ValueError(f"lam must be positive, not {lam}")
    return lam
