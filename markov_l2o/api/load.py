"""`ml.load`."""

from pathlib import Path

from ..engine.kernel import Engine
from ..interface.algorithm import Algorithm, Deploys
from ..interface.problem import Problem
from ..solver import Solver
from ..storage.files import read


def load(
    path: str | Path, problem: Problem, algorithm: Algorithm | Deploys | None = None, *, engine: Engine | None = None
) -> Solver:
    """Open a saved solver. No code is run from the file, so an `algorithm` of your own class must be passed again.

    Raises `ValueError` if `problem` or `algorithm` is not the one that was certified. A problem that holds your own
    instances is taken to come from the certified distribution.
    """
    return Solver(**vars(read(Path(path), problem, algorithm, same_distribution=True, engine=engine)))
