"""The built-in classes of problems, written on the public interface as a user would."""

from .imaging import deblurring, sparse_coding
from .least_squares import lasso, quadratics, rotated_quadratics
from .networks import network, network_minibatch

__all__ = ["deblurring", "lasso", "network", "network_minibatch", "quadratics", "rotated_quadratics", "sparse_coding"]
