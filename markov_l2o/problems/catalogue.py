"""The built-in classes by name, with the numbers of problems that the papers use."""

from collections.abc import Callable
from typing import NamedTuple

from ..interface.problem import Problem
from .imaging import deblurring, sparse_coding
from .least_squares import lasso, quadratics, rotated_quadratics
from .networks import network, network_minibatch


class Entry(NamedTuple):
    """`make` of a class with `images` takes a picture or a folder of them."""

    make: Callable[..., Problem]
    n_prior: int
    n: int
    summary: str
    images: bool = False


CATALOGUE = {
    "quadratics": Entry(quadratics, 750, 1000, "ill-conditioned diagonal least squares"),
    "rotated-quadratics": Entry(rotated_quadratics, 750, 1000, "the same, in a fixed random basis"),
    "lasso": Entry(lasso, 500, 500, "least squares with an l1 penalty"),
    "network": Entry(network, 500, 500, "fitting a small ReLU network"),
    "network-minibatch": Entry(network_minibatch, 750, 1000, "the same, from 5 of 50 points a step"),
    "deblurring": Entry(deblurring, 750, 1000, "total-variation deblurring of 64 × 64 crops", images=True),
    "sparse-coding": Entry(sparse_coding, 1000, 5000, "sparse codes for 8 × 8 patches", images=True),
}
