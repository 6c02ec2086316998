"""Classical and learned algorithms, written on the public interface as a user would."""

from .bases import Cosine, Dense, Diagonal, LowRank
from .classical.admm import ADMM
from .classical.first_order import FISTA, ISTA, GradientDescent, HeavyBall, Nesterov
from .classical.levenberg_marquardt import LevenbergMarquardt
from .classical.second_order import LBFGS, ConjugateGradients, DouglasRachford
from .classical.stochastic import SGD, Adam, PolyakSGD
from .learned.active_set import ActiveSet
from .learned.interior_point import InteriorPoint
from .learned.levenberg_marquardt import LearnedLevenbergMarquardt
from .learned.message_passing import MessagePassing
from .learned.neural import CoordinatewiseNetwork
from .learned.neural_secant import NeuralSecant
from .learned.polyak import AveragedPolyak
from .learned.preconditioned import PreconditionedGradientDescent
from .learned.quasi_newton import QuasiNewton
from .learned.splitting import ProximalNewton, ProximalSplitting
from .learned.start import LearnedStart
from .safeguard import Safeguard

__all__ = [
    "ADMM",
    "FISTA",
    "ISTA",
    "LBFGS",
    "SGD",
    "ActiveSet",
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
    "InteriorPoint",
    "LearnedLevenbergMarquardt",
    "LearnedStart",
    "LevenbergMarquardt",
    "LowRank",
    "MessagePassing",
    "Nesterov",
    "NeuralSecant",
    "PolyakSGD",
    "PreconditionedGradientDescent",
    "ProximalNewton",
    "ProximalSplitting",
    "QuasiNewton",
    "Safeguard",
]
