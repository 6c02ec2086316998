"""What a solver consists of, and so what its file holds."""

from dataclasses import dataclass

from torch import Tensor

from ..certificates.certificate import Certificate
from ..engine.kernel import Engine
from ..inference.distributions import Drawn
from ..interface.algorithm import Algorithm
from ..interface.problem import Problem
from ..timing import Timing


@dataclass(frozen=True, eq=False, repr=False)
class Contents:
    """`Solver` describes the fields. `forced_engine` is the engine that the user asked for, if any."""

    problem: Problem
    deployed: Algorithm
    certificate: Certificate
    prior: Drawn
    posterior: Drawn
    history: tuple[float, ...]
    parameters: dict[str, Tensor]
    forced_engine: Engine | None
    timing: Timing | None = None
