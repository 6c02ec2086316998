"""The built-in classes of problems, written on the public interface as a user would."""

from .curves import diffusion, spots
from .fitting import curve_fit
from .imaging import deblurring, sparse_coding
from .linear import lasso, quadratics, rotated_quadratics
from .modelling import from_cvxpy
from .networks import network, network_minibatch
from .quadratic_programs import Plant, control, equalities, masses, portfolio, predictive_control
from .recovery import recovery_error, sparse_recovery

__all__ = [
    "Plant",
    "control",
    "curve_fit",
    "deblurring",
    "diffusion",
    "equalities",
    "from_cvxpy",
    "lasso",
    "masses",
    "network",
    "network_minibatch",
    "portfolio",
    "predictive_control",
    "quadratics",
    "recovery_error",
    "rotated_quadratics",
    "sparse_coding",
    "sparse_recovery",
    "spots",
]
