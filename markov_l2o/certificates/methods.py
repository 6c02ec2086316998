"""What a certificate is about, and how that turns the runs' values into a bound.

Values lie in [0, 1], with the problems along the last axis in the order they were drawn.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .. import bounds
from ..bounds.numerics import Floats
from .theorems import Hedged, Theorem


class Method(ABC):
    """What is certified (one α, or a posterior's average), and which bound is sound for that."""

    averages: ClassVar[bool] = False
    """Whether the certificate is about a posterior's average, for which only means and shares are certified."""
    default_theorem: ClassVar[Theorem | None] = Hedged()

    @abstractmethod
    def upper(self, values: Floats, theorem: Theorem | None, delta: float, binary: bool) -> float:
        """An upper bound on the mean that holds with probability 1 − delta. `binary` is known before the data."""

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """The method in words, and the price of learning."""

    def bound_name(self, theorem: Theorem | None, binary: bool) -> str:
        """What `upper` computes, in words."""
        return str(theorem or Hedged())

    def mean(self, values: Floats) -> float:
        """The empirical mean of what `upper` bounds."""
        return float(values.mean())

    def likeliest(self, values: Floats) -> Floats:
        """The values of a single algorithm: the likeliest, if they are those of several."""
        return values

    @property
    @abstractmethod
    def complexity(self) -> float:
        """The price of learning, in nats."""

    def floor(self, n: int, delta: float) -> float:
        """The bound on a share if none of n runs fails."""
        return Hedged().bound(np.zeros(len(bounds.GAMMAS)), n, self.complexity, delta)


@dataclass(frozen=True)
class Fresh(Method):
    """An algorithm that the problems did not shape, or one that they picked from a finite family with this `weight`."""

    weight: float = 1.0
    default_theorem: ClassVar[None] = None

    def upper(self, values: Floats, theorem: Theorem | None, delta: float, binary: bool) -> float:
        if theorem is not None:
            return OneDraw(0.0).upper(values, theorem, delta * self.weight, binary)
        if binary:
            return bounds.clopper_pearson(int(values.sum()), len(values), delta * self.weight)
        return bounds.betting(values, delta * self.weight)

    def bound_name(self, theorem: Theorem | None, binary: bool) -> str:
        return str(theorem or ("Clopper-Pearson" if binary else "betting bound"))

    @property
    def complexity(self) -> float:
        return abs(math.log(self.weight))

    def floor(self, n: int, delta: float) -> float:
        return bounds.clopper_pearson(0, n, delta * self.weight)

    def record(self) -> dict[str, Any]:
        if self.weight == 1:
            return {"method": "a fixed algorithm on fresh problems", "kl": 0.0}
        return {"method": "the best of a finite family, at its prior share of δ", "kl": self.complexity}


class PriorCentre(Fresh):
    """The one α on which the prior puts the mass `weight`. It was fixed before the problems were seen."""

    def record(self) -> dict[str, Any]:
        return {"method": "PAC-Bayes for the one deployed α, the prior's centre", "log_density_ratio": self.complexity}


@dataclass(frozen=True)
class OneDraw(Method):
    """One α drawn from the posterior, which pays its own ln(dρ/dπ)(α)."""

    log_ratio: float

    @property
    def complexity(self) -> float:
        return self.log_ratio

    def upper(self, values: Floats, theorem: Theorem | None, delta: float, binary: bool) -> float:
        theorem = theorem or Hedged()
        return theorem.bound(theorem.statistics(values).mean(-1), len(values), self.log_ratio, delta)

    def record(self) -> dict[str, Any]:
        return {"method": "PAC-Bayes for the one deployed draw of α", "log_density_ratio": self.log_ratio}


@dataclass(frozen=True, eq=False)
class PosteriorAverage(Method):
    """A certificate about the posterior's average, which pays `kl`."""

    kl: float
    averages: ClassVar[bool] = True

    @property
    def complexity(self) -> float:
        return self.kl


@dataclass(frozen=True, eq=False)
class FinitePosterior(PosteriorAverage):
    """The posterior over a finite family, with these `weights`. Values have a row for each candidate."""

    weights: Floats

    def upper(self, values: Floats, theorem: Theorem | None, delta: float, binary: bool) -> float:
        theorem = theorem or Hedged()
        return theorem.bound(theorem.statistics(values).mean(-1) @ self.weights, values.shape[-1], self.kl, delta)

    def mean(self, values: Floats) -> float:
        return float(values.mean(-1) @ self.weights)

    def likeliest(self, values: Floats) -> Floats:
        return values[self.weights.argmax()]

    def record(self) -> dict[str, Any]:
        return {"method": "PAC-Bayes for the posterior over a finite family, by exact sums", "kl": self.kl}


class ContinuousPosterior(PosteriorAverage):
    """The posterior itself, from one fresh α for each training problem.

    Those runs only estimate the posterior's mean of each statistic, so half of δ goes to bounding these means first.
    """

    def upper(self, values: Floats, theorem: Theorem | None, delta: float, binary: bool) -> float:
        theorem = theorem or Hedged()
        limits = theorem.statistics(np.ones(1))[:, 0]
        scaled = (theorem.statistics(values) / limits[:, None]).clip(0, 1)
        means = limits * [OneDraw(0.0).upper(row, None, delta / 2 / len(limits), False) for row in scaled]
        return theorem.bound(means, len(values), self.kl, delta / 2)

    def record(self) -> dict[str, Any]:
        return {"method": "PAC-Bayes for the posterior, with a fresh α for each problem", "kl": self.kl}


@dataclass(frozen=True, eq=False)
class Evidence:
    """A method with one claim's share of δ.

    `distinct` marks the instances that are neither copies nor known to the algorithm, if there are others. A repeat
    may be an accident or a problem that really recurs, so the worse of the two readings is reported.
    """

    method: Method
    delta: float
    distinct: NDArray[np.bool_] | None = None

    def readings(self, values: Floats) -> list[Floats]:
        return [values] if self.distinct is None else [values[..., self.distinct], values]

    def upper(self, values: NDArray[Any], theorem: Theorem | None, binary: bool, parts: int = 1) -> float:
        """The bound, as one of `parts` that hold together."""
        readings = self.readings(values.astype(np.float64))
        return max(self.method.upper(reading, theorem, self.delta / parts, binary) for reading in readings)

    def mean(self, values: Floats) -> float:
        return self.method.mean(self.readings(values)[0])
