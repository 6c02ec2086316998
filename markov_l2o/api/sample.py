"""`ml.sample`."""

from collections.abc import Collection
from concurrent.futures import Executor
from functools import partial

import numpy as np
import torch

from ..certificates.data_split import DEFAULT_PROBLEMS, MAX_PROBLEMS
from ..engine.kernel import Engine, Kernel
from ..engine.reachable import require_reachable
from ..interface.algorithm import Algorithm, Deploys, as_algorithm
from ..interface.problem import Problem
from ..process.blocks import Problems, run_all
from ..process.runs import KEEPABLE, Runs
from ..utils import trees
from ..utils.errors import whole_number
from ..utils.isolation import derive, plain_torch
from ..utils.progress import Report, reporting

KEEP = ("loss", "residual", "theta", "x")


@plain_torch()
def sample(
    problem: Problem,
    algorithm: Algorithm | Deploys,
    n: int | None = None,
    *,
    seed: int = 0,
    keep: Collection[str] = KEEP,
    executor: Executor | None = None,
    device: str | torch.device = "cpu",
    engine: Engine | None = None,
    progress: bool | Report = False,
) -> Runs:
    """Run `algorithm` on n problems, each with its own noise and, if the algorithm has a prior, its own α.

    Algorithms that are given one seed meet the same problems. n defaults to 1,000, or to all of the problem's own
    instances in their order; any other number of those is drawn at random. `keep` chooses among the curves "loss",
    "residual" and "iterates", and "theta", "alpha" and the last "x". Functionals and events need none of them.

    >>> import markov_l2o as ml
    >>> runs = ml.sample(ml.problems.lasso(12, 8), ml.algorithms.FISTA(), n=100)
    >>> runs.x.shape, bool(runs.solved.all())
    (torch.Size([100, 8]), True)
    """
    keep = {keep} if isinstance(keep, str) else set(keep)
    if not keep <= set(KEEPABLE):
        raise ValueError(f"keep can hold {list(KEEPABLE)}, but not {sorted(keep - set(KEEPABLE))}")
    root = derive("sample", whole_number("seed", seed, 0))
    total = problem.instance_count
    n = whole_number("n", (total or DEFAULT_PROBLEMS) if n is None else n, 1, MAX_PROBLEMS)
    kernel = Kernel(problem, as_algorithm(algorithm), device=device, engine=engine)
    require_reachable(kernel, n)
    data = problem.own_instances
    if total is not None and n != total:
        data = trees.take(data, np.random.default_rng(root).choice(total, n, replace=n > total))
    with reporting(progress) as report:
        return run_all(kernel, Problems(problem, n, root, data), keep, executor, partial(report, "Sampling"))
