"""The algorithms by name, and those that `learn` chooses among."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..inference.race import SearchSpace
from ..interface.algorithm import Algorithm
from ..interface.examples import Examples
from ..interface.oracle import Oracle
from ..interface.problem import Problem
from ..utils.isolation import seeded
from ..utils.precision import Promote
from .bases import Basis, Cosine, Dense, Diagonal, LowRank
from .classical import levenberg_marquardt
from .classical.admm import ADMM
from .classical.first_order import FISTA, ISTA, GradientDescent, HeavyBall, Nesterov
from .classical.levenberg_marquardt import LevenbergMarquardt
from .classical.second_order import LBFGS, ConjugateGradients, DouglasRachford
from .classical.stochastic import SGD, Adam, PolyakSGD
from .learned.active_set import ActiveSet
from .learned.elimination import reduction
from .learned.interior_point import InteriorPoint
from .learned.levenberg_marquardt import LearnedLevenbergMarquardt
from .learned.message_passing import MessagePassing
from .learned.neural import CoordinatewiseNetwork
from .learned.neural_secant import NeuralSecant
from .learned.polyak import AveragedPolyak
from .learned.preconditioned import PreconditionedGradientDescent
from .learned.quasi_newton import QuasiNewton
from .learned.splitting import ProximalNewton, ProximalSplitting
from .learned.start import LearnedStart, regression
from .scales import coordinate_scales
from .secants import LARGE_DIMENSION

CLASSICAL: dict[str, Callable[[], Algorithm]] = {
    "gradient-descent": GradientDescent,
    "heavy-ball": HeavyBall,
    "nesterov": Nesterov,
    "ista": ISTA,
    "fista": FISTA,
    "lbfgs": LBFGS,
    "conjugate-gradients": ConjugateGradients,
    "douglas-rachford": DouglasRachford,
    "levenberg-marquardt": LevenbergMarquardt,
    "admm": ADMM,
    "sgd": SGD,
    "polyak-sgd": PolyakSGD,
    "adam": Adam,
}

LEARNED: dict[str, Callable[[], Algorithm]] = {
    "quasi-newton": QuasiNewton,
    "proximal-splitting": ProximalSplitting,
    "proximal-newton": ProximalNewton,
    "learned-levenberg-marquardt": LearnedLevenbergMarquardt,
    "active-set": ActiveSet,
    "interior-point": InteriorPoint,
    "averaged-polyak": AveragedPolyak,
    "preconditioned-gradient-descent": PreconditionedGradientDescent,
    "coordinatewise-network": CoordinatewiseNetwork,
    "neural-secant": NeuralSecant,
    "message-passing": MessagePassing,
}

_MEMORIES, _SWEEPS = (4, 8, 16, 64), (1, 2, 3, 4, 8, 12, 20, 32)
_SIZES = 8, 16, 24, 32, 48, 64, 96, 128, 192, 256
"""The ladders that variants climb: pairs of secants, sweeps in a step, and rows of an active set. Neighbours differ
enough in time for the race to tell them apart."""
_GUESSES = 16, 128, 1024
"""How many typical solutions a learned start may try, where there are several minima."""

_NEWTON_LIMIT, _DENSE_FIRST = 256, 64
"""Dimensions up to which a run may keep its own matrix, and up to which a dense basis costs next to nothing."""

_LOW_RANK_FROM = 128
"""Above this dimension, a product with the low-rank basis costs under a quarter of one with the dense basis."""

_UNEVEN, _UNEVEN_WITH_PENALTY = 1e3, 4.0
"""Ratios of scales from which scaled candidates enter the race. A smooth algorithm can precondition milder ones, but
splitting takes one step size for all coordinates."""


def _is_small_fit(problem: Problem) -> bool:
    is_small = problem.dimension <= _NEWTON_LIMIT or problem.rule.is_unit_free  # That rule needs JᵀJ in any case.
    return levenberg_marquardt.suits(problem) and problem.rows is None and is_small


def classical_algorithm(problem: Problem) -> Algorithm:
    """What one would use without learning."""
    if problem.constraints is not None:
        return ADMM()
    if _is_small_fit(problem):
        return LevenbergMarquardt()
    if problem.penalty is not None:
        return FISTA()
    return LBFGS() if problem.rows is None else Adam()


def default_algorithm(problem: Problem, basis: Basis | None = None) -> Algorithm:
    """The learned algorithm for the problem's kind."""
    if problem.constraints is not None:
        return InteriorPoint()
    if basis is None and _is_small_fit(problem):
        return LearnedLevenbergMarquardt()
    basis = Diagonal() if basis is None else basis
    if problem.penalty is not None:
        return ProximalSplitting(basis, sweeps=2 if isinstance(basis, Diagonal) else 12)
    if problem.rows is not None:
        return AveragedPolyak(basis)
    return QuasiNewton(basis, memory=8 if problem.dimension <= LARGE_DIMENSION else 4)


def _candidates(problem: Problem, examples: Examples) -> list[Algorithm]:
    """The algorithms that enter the race, the most promising first."""
    if problem.constraints is not None:
        with seeded(0):
            return [ActiveSet(), InteriorPoint()] if reduction(problem, examples) else [InteriorPoint()]
    if _is_small_fit(problem):
        return [LearnedLevenbergMarquardt()]
    with seeded(0):
        scales = coordinate_scales(problem, examples)
    is_uneven = scales.max() / scales.min() > (_UNEVEN if problem.penalty is None else _UNEVEN_WITH_PENALTY)
    kinds: list[type[Basis]] = [Dense, Diagonal] if problem.dimension <= _DENSE_FIRST else [Diagonal, Dense]
    kinds += [LowRank] * (problem.dimension > _LOW_RANK_FROM)
    bases: list[Basis] = [kind(scaled) for scaled in ([True, False] if is_uneven else [False]) for kind in kinds]
    is_picture = Cosine().fits(problem) and len(problem.shapes) > 1
    bases += [Cosine()] if is_picture or not Dense().fits(problem) else []  # On a signal, it costs as much as Dense.
    found = [default_algorithm(problem, basis) for basis in bases if basis.fits(problem)]
    if is_uneven:
        found[:0] = _with_own_matrix(problem, found[0], examples)
    if is_picture and isinstance(found[-1], QuasiNewton):
        found.insert(0 if problem.dimension > _DENSE_FIRST else len(found), replace(found[-1], edges=True))
    return found


def _neighbours(setting: str, ladder: Sequence[int], algorithm: Any, examples: Examples) -> list[Algorithm]:
    """The algorithm with the next lower and the next higher value of a setting, if it has that setting."""
    if isinstance(algorithm, LearnedStart):
        return [replace(algorithm, inner=each) for each in _neighbours(setting, ladder, algorithm.inner, examples)]
    if (value := getattr(algorithm, setting, None)) not in ladder:
        return []
    place = ladder.index(value)
    return [replace(algorithm, **{setting: other}) for other in ladder[max(place - 1, 0) : place + 2] if other != value]


def _with_own_matrix(problem: Problem, algorithm: Algorithm, examples: Examples) -> list[Algorithm]:
    if not isinstance(algorithm, ProximalSplitting) or problem.dimension > _NEWTON_LIMIT:
        return []
    return [ProximalNewton(Dense(algorithm.basis.scaled), sweeps=12)]


def _with_start(problem: Problem, algorithm: Algorithm, examples: Examples) -> list[Algorithm]:
    if isinstance(algorithm, LearnedStart) or problem.constraints is not None:
        return []
    counts = [0] if regression(problem, examples) else []
    counts += _GUESSES if examples.has_several_minima and _takes_batches(problem) else ()
    return [LearnedStart(algorithm, count) for count in counts]


def _takes_batches(problem: Problem) -> bool:
    try:
        with seeded(0), Promote(problem.dtype):
            Oracle(problem, theta := problem.examples[0]).losses(problem.initial_point(theta)[None])
    except RuntimeError:  # The loss branches on x.
        return False
    return True


def default_search_space(problem: Problem) -> SearchSpace:
    """The classical algorithm, the learned one in each basis that fits, and the variants that challenge the winner."""
    variations = [
        partial(_with_own_matrix, problem),
        partial(_with_start, problem),
        partial(_neighbours, "network", (False, True)),
        partial(_neighbours, "memory", _MEMORIES),
        partial(_neighbours, "sweeps", _SWEEPS),
        partial(_neighbours, "size", _SIZES),
    ]
    return SearchSpace(classical_algorithm(problem), partial(_candidates, problem), variations)
