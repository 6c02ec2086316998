"""Showing an algorithm the prior problems, for `Algorithm.calibrate`."""

from functools import partial

import torch
from torch import Tensor

from ..interface.algorithm import Algorithm, Alpha, Examples
from ..interface.instances import Theta
from ..interface.oracle import Oracle
from ..interface.problem import Problem
from ..process.blocks import theta_size
from ..process.runs import Runs
from ..utils import trees
from ..utils.isolation import one_thread, seeded
from ..utils.precision import Promote
from .training import Tensors, Training

_NUMBERS_AT_ONCE = 2**18


def flat_x(runs: Runs) -> Tensors:
    return {"x": torch.cat([part.reshape(len(runs), -1) for part in trees.leaves(runs.x)], 1)}


def calibrate(problem: Problem, algorithm: Algorithm, theta: Theta, ends: Tensor, training: Training) -> Alpha:
    """The entries of α that `algorithm` measures on the problems `theta`, where its runs stopped at `ends`."""

    def work() -> Tensors:
        with seeded(training.next_seed()), one_thread(), torch.no_grad():
            with Promote(problem.dtype):
                starts = torch.stack([problem.initial_point(trees.take(theta, i)) for i in range(len(ends))])
            finite = torch.where(ends.isfinite().all(1, keepdim=True), ends, starts)
            calibrated = algorithm.calibrate(problem, Examples(starts, finite, partial(_gradients, problem, theta)))
        return trees.cast(calibrated, problem.dtype)

    return dict(sorted(training.once(work).items()))


def _gradients(problem: Problem, theta: Theta, points: Tensor) -> Tensor:
    theta, count = trees.take(theta, slice(len(points))), points.shape[1]
    chunk = max(1, _NUMBERS_AT_ONCE // (problem.dimension + theta_size(problem)))

    def together(instance: Theta, batch: Tensor) -> Tensor:
        return torch.vmap(lambda x: Oracle(problem, instance, vectorised=True).gradient(x), chunk_size=chunk)(batch)

    def alone(instance: Theta, x: Tensor) -> Tensor:
        try:
            return Oracle(problem, instance).gradient(x)
        except Exception:
            return torch.full_like(x, torch.nan)

    with Promote(problem.dtype):
        try:
            return torch.vmap(together, chunk_size=max(1, chunk // count))(theta, points)
        except Exception:  # Either vmap cannot follow the loss, or the loss fails at some of these points.
            return trees.stack(
                [trees.stack([alone(trees.take(theta, i), x) for x in xs]) for i, xs in enumerate(points)]
            )
