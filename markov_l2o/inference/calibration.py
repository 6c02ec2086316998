"""Showing an algorithm the prior problems, for `Algorithm.calibrate`."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..engine.capture import Uncapturable, capture
from ..interface.algorithm import Algorithm, Alpha
from ..interface.examples import Examples
from ..interface.instances import Theta
from ..interface.oracle import Oracle
from ..interface.problem import Problem
from ..process.blocks import theta_size
from ..utils import trees
from ..utils.isolation import one_thread, seeded
from ..utils.precision import Promote
from .checkpoint import Tensors
from .training import Training

_NUMBERS_AT_ONCE = 2**18
"""Gradients are taken in batches of so many numbers of x and θ, whose temporaries stay in the cache."""


def examples_of(problem: Problem, theta: Theta, ends: Tensor, solved: Tensor) -> Examples:
    """The problems `theta`, whose runs stopped at `ends`."""
    count = len(ends) if callable(problem.start) else 1
    with seeded(0), Promote(problem.dtype):
        starts = torch.stack([problem.initial_point(trees.take(theta, i)) for i in range(count)]).expand_as(ends)
    finite = torch.where(ends.isfinite().all(1, keepdim=True), ends, starts)
    return Examples(
        starts, finite, partial(_gradients, problem, cache(partial(_gradient_function, problem)), theta), theta, solved
    )


def calibrate(problem: Problem, algorithm: Algorithm, examples: Examples, training: Training) -> Alpha:
    """The entries of α that `algorithm` measures on these examples."""

    def work() -> Tensors:
        with seeded(training.next_seed()), one_thread(), torch.no_grad():
            return trees.cast(algorithm.calibrate(problem, examples), problem.dtype)

    return dict(sorted(training.once(work).items()))


def _gradient_function(problem: Problem) -> Callable[[Theta, Tensor], Tensor]:
    """The gradient at one point, in a form that `vmap` can usually map."""
    example = problem.examples[0]

    def gradient(x: Tensor, *values: Tensor) -> list[Tensor]:
        with Promote(problem.dtype):
            return [Oracle(problem, dict(zip(example, values, strict=True))).gradient(x)]

    try:
        graph = capture(gradient, [problem.initial_point(example), *example.values()])
    except Uncapturable:
        return lambda theta, x: Oracle(problem, theta, vectorised=True).gradient(x)
    return lambda theta, x: graph(x, *(theta[key] for key in example))[0]


def _gradients(problem: Problem, function: Callable[[], Any], theta: Theta, points: Tensor) -> Tensor:
    theta, count = trees.take(theta, slice(len(points))), points.shape[1]
    chunk = max(1, _NUMBERS_AT_ONCE // (problem.dimension + theta_size(problem)))

    def alone(instance: Theta, x: Tensor) -> Tensor:
        try:
            return Oracle(problem, instance).gradient(x)
        except Exception:  # A loss need not be defined everywhere.
            return torch.full_like(x, torch.nan)

    with Promote(problem.dtype):
        together = torch.vmap(function(), in_dims=(None, 0), chunk_size=chunk)
        try:
            return torch.vmap(together, chunk_size=max(1, chunk // count))(theta, points)
        except Exception:  # Either vmap cannot follow the loss, or the loss fails at some of these points.
            return trees.stack(
                [trees.stack([alone(trees.take(theta, i), x) for x in xs]) for i, xs in enumerate(points)]
            )
