"""What every stage of learning minimises.

`learn(objective=...)` also takes any functional or event, which gets the default bound.
The claim of the same name is then bounded by the same theorem. A `lam` that is left out is chosen without looking at
the certification problems.
"""

from .certificates.convergence import ConvergenceConditions
from .certificates.questions import Mean, Seconds
from .certificates.theorems import Catoni, Hoeffding
from .process import functionals

__all__ = ["convergence_theorem", "default", "rate_theorem", "stopping_time_theorem"]


def default() -> Mean:
    """Quick solves: the default bound on the mean stopping time, where the algorithm with the fewest seconds wins.

    For the fewest steps whatever they cost, pass `objective="stopping_time"`.
    """
    return Seconds(functionals.stopping_time)


def stopping_time_theorem(lam: float | None = None) -> Mean:
    """Sucker and Ochs' bound on the mean stopping time, whose best posterior is ∝ π·exp(−λ·mean τ)."""
    return Mean(functionals.stopping_time, Hoeffding(lam))


def rate_theorem(lam: float | None = None) -> Mean:
    """Sucker and Ochs' bound on the mean rate."""
    return Mean(functionals.rate, Hoeffding(lam))


def convergence_theorem(
    a: float | None = None,
    b: float | None = None,
    radius: float | None = None,
    lam: float | None = None,
    tolerance: float | None = None,
) -> ConvergenceConditions:
    """Catoni's bound on the share of runs in A_desc ∩ A_rerr ∩ A_bd ∩ A_conv (Sucker and Ochs, arXiv 2410.07704).

    `a`, `b`, `radius` and `tolerance` are the four events' constants, as in `ml.claims.ConvergenceConditions`.
    """
    return ConvergenceConditions(a, b, radius, Catoni(lam), tolerance)
