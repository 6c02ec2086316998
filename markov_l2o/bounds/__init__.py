"""Upper confidence bounds, as pure functions of numbers. `docs/certificates.md` states each theorem."""

from .comparison import cost_ratio
from .fixed import betting, clopper_pearson
from .pac_bayes import GAMMAS, best_gamma, catoni, default, hedge, hedged, hoeffding, log_loss

__all__ = [
    "GAMMAS",
    "best_gamma",
    "betting",
    "catoni",
    "clopper_pearson",
    "cost_ratio",
    "default",
    "hedge",
    "hedged",
    "hoeffding",
    "log_loss",
]
