"""`ml.solve`."""

from typing import Any

from ..algorithms.catalogue import classical_algorithm
from ..engine.kernel import Engine, Kernel
from ..interface.algorithm import Algorithm, Deploys, as_algorithm
from ..interface.problem import Problem
from ..solution import Solution
from ..solving import Solving


def solve(
    problem: Problem,
    theta: Any = None,
    algorithm: Algorithm | Deploys | None = None,
    *,
    start: Any = None,
    max_steps: int | None = None,
    seed: int = 0,
    engine: Engine | None = None,
) -> Solution:
    """Solve instances with no learning and no certificate, by default with the usual classical algorithm.

    It suits a handful of instances, and a first look. `theta` defaults to the problem's own instances. The other
    arguments are those of `Solver.solve`, which is far quicker to call, since each call here compiles anew.

    >>> import markov_l2o as ml
    >>> line = ml.problems.curve_fit(lambda t, p: p[0] * t + p[1], [0, 1, 2, 3], [1, 3, 5, 7], start=[0, 0])
    >>> ml.solve(line).x.round(decimals=6).tolist()
    [[2.0, 1.0]]
    """
    if (theta := problem.own_instances if theta is None else theta) is None:
        raise ValueError("this problem draws its θ from a program, so pass the instances to solve")
    chosen = classical_algorithm(problem) if algorithm is None else as_algorithm(algorithm)
    solving = Solving(Kernel(problem, chosen, detailed=False, engine=engine), None)
    return solving(theta, seed, start, max_steps)
