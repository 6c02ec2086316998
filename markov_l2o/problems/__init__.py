"""The built-in classes of problems, written on the public interface as a user would."""

from .curves import diffusion, spots
from .fitting import curve_fit
from .imaging import deblurring, sparse_coding
from .linear import lasso, quadratics, rotated_quadratics
from .networks import network, network_minibatch
from .recovery import recovery_error, sparse_recovery

__all__ = [
    "curve_fit",
    "deblurring",
    "diffusion",
    "lasso",
    "network",
    "network_minibatch",
    "quadratics",
    "recovery_error",
    "rotated_quadratics",
    "sparse_coding",
    "sparse_recovery",
    "spots",
]
