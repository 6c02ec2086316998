"""Classical and learned algorithms, written on the public interface as a user would."""

from .bases import Cosine, Dense, Diagonal
from .first_order import FISTA, ISTA, GradientDescent, HeavyBall, Nesterov
from .neural import CoordinatewiseNetwork
from .polyak import AveragedPolyak
from .preconditioned import PreconditionedGradientDescent
from .quasi_newton import QuasiNewton
from .safeguard import Safeguard
from .second_order import LBFGS, ConjugateGradients, DouglasRachford
from .splitting import ProximalNewton, ProximalSplitting
from .stochastic import SGD, Adam, PolyakSGD

__all__ = [
    "FISTA",
    "ISTA",
    "LBFGS",
    "SGD",
    "Adam",
    "AveragedPolyak",
    "ConjugateGradients",
    "CoordinatewiseNetwork",
    "Cosine",
    "Dense",
    "Diagonal",
    "DouglasRachford",
    "GradientDescent",
    "HeavyBall",
    "Nesterov",
    "PolyakSGD",
    "PreconditionedGradientDescent",
    "ProximalNewton",
    "ProximalSplitting",
    "QuasiNewton",
    "Safeguard",
]
