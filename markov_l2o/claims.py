"""What `claims=` takes besides functionals and events, and the theorems that a claim can be bounded by."""

from .certificates.budgets import Band, Budget, ErrorQuantile, Quantile
from .certificates.convergence import ConvergenceConditions
from .certificates.issuing import DEFAULT
from .certificates.quality import Quality
from .certificates.questions import Mean, Share
from .certificates.theorems import Catoni, Hedged, Hoeffding

__all__ = [
    "DEFAULT",
    "Band",
    "Budget",
    "Catoni",
    "ConvergenceConditions",
    "ErrorQuantile",
    "Hedged",
    "Hoeffding",
    "Mean",
    "Quality",
    "Quantile",
    "Share",
]
