"""`ml.model`."""

from collections.abc import Collection

from ..certificates.data_split import split
from ..certificates.issuing import Askable, as_objective
from ..certificates.methods import OneDraw
from ..certificates.questions import Plan
from ..engine.kernel import Engine, Kernel
from ..inference.bound_model import BoundModel
from ..inference.distributions import Drawn
from ..inference.evaluation import Evaluator
from ..inference.parameter_space import ParameterSpace
from ..inference.training import Training
from ..interface.algorithm import Algorithm, Deploys, as_algorithm
from ..interface.problem import Problem
from ..process.model import Model
from ..process.runs import KEEPABLE
from ..utils.isolation import derive, plain_torch

_DELTA = 0.05
"""An objective's free parameter, such as λ, is chosen for this δ if it is left out."""


@plain_torch()
def model(
    problem: Problem,
    algorithm: Algorithm | Deploys,
    *,
    objective: Askable | None = None,
    n: int | None = None,
    seed: int = 0,
    keep: Collection[str] = KEEPABLE,
    engine: Engine | None = None,
) -> Model:
    """A Pyro program of a number of problems, that draws one α, the problems and their noise, and runs them.

    The sites are `alpha/NAME`, `theta/NAME` and `eta/STEP/NAME`, the last two in the plate `problems`. The trajectory
    is recorded in the deterministic sites `run/NAME`. Noise is drawn for all `t_max` steps of every run, so a trace
    can be replayed under another α. `model.prior` is the program of α's sites alone, to build a guide from.

    objective: adds the factor `objective`, whose ELBO is the PAC-Bayes bound for `n` problems (by default 1,000 drawn
        from `seed`, or all of your own). Fit it with `ml.ELBO`, and then certify `model.posterior(guide)`.
    """
    kernel = Kernel(problem, as_algorithm(algorithm), engine=engine)
    if objective is None:
        return Model(kernel, keep)
    data = split(problem, 0, n, seed, "model", kernel.algorithm.seen(), kernel.keys_read)
    target = as_objective(objective).settled(Plan(kernel, OneDraw(0.0), data.n, _DELTA, None))
    training = Training(derive(data.test.seed, "training"), kernel.device, engine)
    return BoundModel(kernel, Evaluator(_space(kernel), target, data.test, training), data.used, keep)


def _space(kernel: Kernel) -> ParameterSpace:
    algorithm = kernel.algorithm
    return algorithm.space if isinstance(algorithm, Drawn) else ParameterSpace(kernel.problem, algorithm)
