"""The built-in classes by name."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from ..algorithms import MessagePassing
from ..certificates.budgets import Quantile
from ..interface.problem import Problem
from .curves import diffusion, spots
from .imaging import deblurring, sparse_coding
from .linear import lasso, quadratics, rotated_quadratics
from .networks import network, network_minibatch
from .quadratic_programs import control, equalities, masses, portfolio
from .recovery import recovery_error, sparse_recovery


class Entry(NamedTuple):
    """`make` of a class with `images` takes a picture or a folder of them.

    `n_prior` and `n` are the papers', which the benchmarks use. `options` are the class's defaults for `learn`.
    """

    make: Callable[..., Problem]
    n_prior: int
    n: int
    summary: str
    images: bool = False
    options: Mapping[str, Any] = MappingProxyType({})


_RECOVERY = {"algorithm": MessagePassing(), "objective": recovery_error, "claims": [Quantile(0.9, of=recovery_error)]}

CATALOGUE = {
    "quadratics": Entry(quadratics, 750, 1000, "ill-conditioned diagonal least squares"),
    "rotated-quadratics": Entry(rotated_quadratics, 750, 1000, "the same, in a fixed random basis"),
    "lasso": Entry(lasso, 500, 500, "least squares with an l1 penalty"),
    "network": Entry(network, 500, 500, "fitting a small ReLU network"),
    "network-minibatch": Entry(network_minibatch, 750, 1000, "the same, from 5 of 50 points a step"),
    "deblurring": Entry(deblurring, 750, 1000, "total-variation deblurring of 64 × 64 crops", images=True),
    "sparse-coding": Entry(sparse_coding, 1000, 5000, "sparse codes for 8 × 8 patches", images=True),
    "spots": Entry(spots, 2000, 10_000, "fitting a Gaussian spot on 5 × 5 pixels"),
    "diffusion": Entry(diffusion, 2000, 10_000, "fitting the IVIM model of diffusion MRI"),
    "masses": Entry(masses, 2000, 10_000, "predictive control of six masses on springs"),
    "control": Entry(control, 2000, 10_000, "predictive control of a random plant"),
    "equalities": Entry(equalities, 2000, 10_000, "a quadratic program with 50 equalities"),
    "portfolio": Entry(portfolio, 2000, 10_000, "a portfolio of 100 assets, on the simplex"),
    "sparse-recovery": Entry(
        sparse_recovery, 2000, 10_000, "a sparse signal from half as many measurements", options=_RECOVERY
    ),
}
