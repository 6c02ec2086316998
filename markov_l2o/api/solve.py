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
    """
    if (theta := problem.own_instances if theta is None else theta) is None:
        raise ValueError("this problem draws its θ from a program, so pass the instances to solve")
    chosen = classical_algorithm(problem) if algorithm is None else as_algorithm(algorithm)
    solving = Solving(Kernel(problem, chosen, detailed=False, engine=engine), None)
    return solving(theta, seed, start, max_steps)
