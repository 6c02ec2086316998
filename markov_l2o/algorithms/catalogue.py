"""The algorithms by name, and those that `learn` chooses among."""

import dataclasses
from collections.abc import Callable
from functools import partial

from ..algorithm import Algorithm
from ..learning.prior import Menu
from ..problem import Problem
from .bases import Cosine, Dense, Diagonal
from .first_order import FISTA, ISTA, GradientDescent, HeavyBall, Nesterov
from .neural import CoordinatewiseNetwork
from .polyak import AveragedPolyak
from .preconditioned import PreconditionedGradientDescent
from .quasi_newton import QuasiNewton
from .second_order import LBFGS, ConjugateGradients, DouglasRachford
from .splitting import ProximalNewton, ProximalSplitting
from .stochastic import SGD, Adam, PolyakSGD

CLASSICAL: dict[str, Callable[[], Algorithm]] = {
    "gradient-descent": GradientDescent,
    "heavy-ball": HeavyBall,
    "nesterov": Nesterov,
    "ista": ISTA,
    "fista": FISTA,
    "lbfgs": LBFGS,
    "conjugate-gradients": ConjugateGradients,
    "douglas-rachford": DouglasRachford,
    "sgd": SGD,
    "polyak-sgd": PolyakSGD,
    "adam": Adam,
}

LEARNED: dict[str, Callable[[], Algorithm]] = {
    "quasi-newton": QuasiNewton,
    "proximal-splitting": ProximalSplitting,
    "proximal-newton": ProximalNewton,
    "averaged-polyak": AveragedPolyak,
    "preconditioned-gradient-descent": PreconditionedGradientDescent,
    "coordinatewise-network": CoordinatewiseNetwork,
}

_NEWTON_LIMIT = 256


def default_menu(problem: Problem) -> Menu:
    """The learned algorithm for the problem's kind, in each basis that fits, cheapest first."""
    bases = [basis for basis in (Diagonal(), Cosine(), Dense()) if basis.fits(problem)]
    if problem.penalty is not None:
        reserve = ProximalNewton() if problem.dimension <= _NEWTON_LIMIT else None
        return Menu([ProximalSplitting(basis) for basis in bases], FISTA(), reserve)
    if problem.rows is not None:
        return Menu([AveragedPolyak(basis) for basis in bases])
    pictures = [QuasiNewton(Cosine(), edges=True)] if Cosine() in bases and len(problem.shapes) > 1 else []
    longer = partial(dataclasses.replace, memory=64) if 16 < problem.dimension <= 512 else None
    return Menu([*map(QuasiNewton, bases), *pictures], upgrade=longer)
