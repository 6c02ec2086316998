"""The built-in classes of problems, written on the public interface as a user would."""

from .imaging import deblurring, sparse_coding
from .least_squares import lasso, quadratics, rotated_quadratics
from .networks import network, network_minibatch
from .recovery import recovery_error, sparse_recovery

__all__ = [
    "deblurring",
    "lasso",
    "network",
    "network_minibatch",
    "quadratics",
    "recovery_error",
    "rotated_quadratics",
    "sparse_coding",
    "sparse_recovery",
]
