"""The algorithms by name, and those that `learn` chooses among."""

import dataclasses
from collections.abc import Callable
from functools import partial

from ..inference.prior import Menu
from ..interface.algorithm import Algorithm
from ..interface.problem import Problem
from .bases import Cosine, Dense, Diagonal
from .classical.first_order import FISTA, ISTA, GradientDescent, HeavyBall, Nesterov
from .classical.second_order import LBFGS, ConjugateGradients, DouglasRachford
from .classical.stochastic import SGD, Adam, PolyakSGD
from .learned.neural import CoordinatewiseNetwork
from .learned.polyak import AveragedPolyak
from .learned.preconditioned import PreconditionedGradientDescent
from .learned.quasi_newton import QuasiNewton
from .learned.splitting import ProximalNewton, ProximalSplitting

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
