"""Telling whether a problem or an algorithm is still the one that was certified.

Code cannot be stored safely, so its behaviour is: the values it gives at a few stored inputs. The θ among those are
averages of instances, so no instance of the user's is written to a file.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..engine.draws import GivenNoise
from ..engine.kernel import Kernel
from ..engine.rollout import Batch
from ..engine.sampler import theta_sampler
from ..interface.instances import Theta
from ..interface.oracle import Oracle
from ..interface.problem import Problem
from ..process.blocks import theta_size
from ..process.runs import run
from ..utils import trees
from ..utils.isolation import seeded
from ..utils.precision import Promote

_STEPS = 3
"""Steps that are compared point by point. They are too few for rounding to grow."""
_DRAWS, _NUMBERS_DRAWN = 1024, 2**18
"""The draws whose mean stands for the distribution of θ, and a limit on their numbers that keeps `load` quick."""
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}
"""Relative differences that another machine's rounding can explain."""


def facts(problem: Problem) -> dict[str, Any]:
    """What can be compared in words."""
    shapes = problem.shapes
    return {
        "stopping rule": str(problem.rule),
        "t_max": problem.t_max,
        "precision": str(problem.dtype),
        "shape of the start": [[k, list(s)] for k, s in shapes.items()] if isinstance(shapes, dict) else list(shapes),
        "shape of θ": {key: list(value.shape) for key, value in sorted(problem.examples[0].items())},
        "labels of θ": {key: list(map(str, labels)) for key, labels in sorted(problem.labels.items())},
        "penalty": problem.penalty and problem.penalty.name,
        "constraints": "linear" if problem.constraints else None,
        "mini-batch": problem.rows and [sorted(problem.rows.keys), problem.rows.count, problem.rows.batch],
    }


def averages(problem: Problem) -> Theta:
    """Two values of θ, each the average of half of the examples or of the instances."""
    pool = problem.own_instances or trees.stack(problem.examples)

    def middle(values: Tensor) -> Tensor:
        return values.nanmean(0) if values.is_floating_point() else values.long().median(0).values.to(values.dtype)

    return {key: torch.stack([middle(v[::2]), middle(v[len(v) > 1 :: 2])]) for key, v in pool.items()}


def mean_of_draws(problem: Problem) -> Theta | None:
    """The mean θ over many seeded draws, in which a rare kind of problem shows too, unless no seed fixes them."""
    sampler = theta_sampler(problem)
    if sampler is None or not sampler.is_seeded():
        return None
    n = max(min(_DRAWS, _NUMBERS_DRAWN // max(theta_size(problem), 1)), 1) // (1 if sampler.vectorised else 4) or 1
    return {key: values.double().nanmean(0) for key, values in sampler.draw(n, 0).items()}


def random_numbers() -> Tensor:
    """If these change between versions of torch, so do the examples, and the distribution of θ cannot be compared."""
    with seeded(0):
        return torch.cat(
            [torch.rand(20), torch.randn(20), torch.randn(20, dtype=torch.float64), torch.randint(99, (4,))]
        )


def probe_points(problem: Problem, theta: Theta) -> Tensor:
    """For each θ, points at four distances from the start."""
    with seeded(0), Promote(problem.dtype):
        starts = torch.stack([problem.initial_point(trees.take(theta, i)) for i in range(2)])[:, None]
        spreads = torch.tensor([0.0, 0.01, 0.3, 10.0])[:, None]
        return starts + spreads * (1 + starts.abs()) * torch.randn(2, 4, problem.dimension)


def behaviour(problem: Problem, theta: Theta, points: Tensor) -> dict[str, Tensor]:
    """What each part of the problem gives at the probes, under the name that a message would use."""

    def declared(oracle: Oracle, x: Tensor) -> Any:
        optimum = problem.optimum(oracle.theta) if callable(problem.optimum) else problem.optimum
        return [torch.nan if value is None else float(value) for value in (optimum, oracle.smoothness)]

    parts: dict[str, Callable[[Oracle, Tensor], Any]] = {
        "start": lambda oracle, x: problem.initial_point(oracle.theta),
        "loss": lambda oracle, x: oracle.loss(x),
        "penalty": lambda oracle, x: torch.cat([oracle.penalty(x)[None], oracle.prox(x, 1e-3), oracle.prox(x, 1.0)]),
        "declared optimum or smoothness": declared,
    }
    if problem.constraints is not None:
        parts["constraints"] = lambda oracle, x: torch.cat([oracle.constraints.matrix @ x, *oracle.constraints[1:]])
    return {
        name: _table(problem, theta, points[:, : 1 if name == "start" else None], part) for name, part in parts.items()
    }


def _table(problem: Problem, theta: Theta, points: Tensor, part: Callable[[Oracle, Tensor], Any]) -> Tensor:
    rows = []
    for i, batch in enumerate(points):
        for x in batch:
            try:
                with seeded(0), torch.no_grad(), Promote(problem.dtype):
                    value = part(Oracle(problem, trees.take(theta, i)), x)
                rows.append(torch.as_tensor(value, dtype=torch.float64).flatten())
            except Exception:  # Failing at a probe is behaviour too.
                rows.append(torch.tensor([torch.nan], dtype=torch.float64))
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    """Whether two tables of `behaviour` are equal, row by row, up to rounding."""
    return trees.same(list(ours), list(theirs), _TOLERANCES[dtype])


def stops(problem: Problem, theta: Theta, points: Tensor) -> Tensor:
    """Whether the stopping rule holds at each point, for the first θ."""
    return _table(problem, theta, points[None], lambda oracle, x: problem.rule.check(oracle, x)[1])[:, 0] == 1


def stopping_boundary(kernel: Kernel, theta: Theta) -> Tensor:
    """Two points just outside and just inside the stopping set, which pin down a rule that is a user's function."""
    problem = kernel.problem
    runs = run(kernel, Batch(trees.take(theta, slice(1)), 1), ["x"])
    inside = torch.cat([part.flatten() for part in trees.leaves(runs.x)])
    outside = probe_points(problem, theta)[0, 0]
    end = inside
    for _ in range(200 if runs.solved else 0):
        if (inside - outside).norm() <= 1e-3 * (inside - end).norm():
            break
        middle = (inside + outside) / 2
        outside, inside = (outside, middle) if stops(problem, theta, middle[None]) else (middle, inside)
    gap = inside - outside if runs.solved else torch.zeros_like(inside)
    return torch.stack([outside - gap, inside + gap])


def probe_noise(kernel: Kernel) -> list[Tensor]:
    """The η for `first_steps`."""
    return [leaf.contiguous() for leaf in kernel.noise.draw_leaves(_STEPS, 0)]


def first_steps(kernel: Kernel, theta: Theta, noise: list[Tensor], alpha: dict[str, Any]) -> Tensor:
    """How x moves in the first steps on the first θ, under the given noise and α."""
    given = GivenNoise([leaf[None] for leaf in noise])
    batch = Batch(
        trees.take(theta, slice(1)), 1, 0, trees.take(alpha, None), given, horizon=min(_STEPS, kernel.problem.t_max)
    )
    runs = run(kernel, batch, ["iterates"])
    path = torch.cat([part.reshape(part.shape[1], -1) for part in trees.leaves(runs.iterates)], 1)
    return path - path[0]
