"""Making sure that the gradient which judges a run is that of the loss as written.

Autograd ignores whatever passes through `.detach()`, `no_grad`, `.item()` or NumPy, and believes the `backward` of a
user's own function. A captured graph holds the arithmetic alone, so its gradient misses nothing. Three cases follow:

- Autograd takes the same operations from the loss as from its graph. Then nothing is hidden, anywhere.
- It takes others, but the two agree where they are tried, as with a detached maximum. Then the graph's is used.
- There is no graph, or only differences of the loss bear autograd out. Then every solution is checked by differences.

A disagreement with those differences, at the start or at a solution, is an error.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..interface.instances import Theta
from ..interface.least_squares import Terms
from ..interface.oracle import Linearised, Oracle, Smooth
from ..interface.problem import Problem
from ..utils.errors import MistakeError
from .capture import Uncapturable, capture
from .complex_pairs import on_real_parts
from .graph import Graph
from .tangents import with_jacobian

_SPREADS = (1.0, 1e-1, 1e-3)
"""Distances from the start at which the gradient is tried, relative to the start's size."""

_STEPS = tuple(10.0**-k for k in range(2, 9))
"""The lengths of the differences, relative to x."""
_STEADY = 0.2
"""A miss that stays within this share over three lengths is no effect of rounding or of curvature."""
_MARGIN = 1000
"""Differences of the loss count only if they are so many times its rounding."""

_INEXACT = 1e-6
"""A gradient may be off by this share, as that of an inner solver is. It cannot then vanish in the wrong place."""


class Derivatives(NamedTuple):
    """How the oracle differentiates one loss.

    `smooth` replaces the loss when it is differentiated. With `needs_checking`, solutions must pass `require_true`.
    `linearised` gives the residuals and their Jacobian from a graph.
    """

    smooth: Smooth | None = None
    needs_checking: bool = False
    linearised: Linearised | None = None


def require_true(oracle: Oracle, x: Tensor) -> None:
    """Raise if the slope along a line misses both one-sided differences, by one amount at three lengths of step.

    At a kink the slope lies between the two. Rounding and curvature make errors that change with the length.
    """
    generator = torch.Generator().manual_seed(0)
    direction = torch.randn(len(x), dtype=x.dtype, generator=generator) * (x.abs() + x.abs().mean().clamp_min(1e-3))
    slope, here, misses = float(oracle.gradient(x) @ direction), float(oracle.loss(x)), []
    for h in _STEPS:
        try:
            sides = [(float(oracle.loss(x + step * direction)) - here) / step for step in (h, -h)]
        except Exception:  # The loss need not be defined that far away.
            continue
        miss = min(max(slope, min(sides)), max(sides)) - slope
        resolved = 0 not in sides and abs(miss) * h > _MARGIN * torch.finfo(x.dtype).eps * abs(here)
        misses.append(miss if resolved and abs(miss) > _INEXACT * abs(slope) else 0.0)
    for three in zip(misses, misses[1:], misses[2:], strict=False):
        if max(three) - min(three) < _STEADY * min(map(abs, three)):
            raise MistakeError(
                "autograd's gradient disagrees with the loss's differences; look for .item(), .detach(), "
                "torch.no_grad(), torch.tensor([...]) or NumPy applied to x, or for a wrong backward"
            )


def _all_replayed(graph: Graph, keys: tuple[str, ...], x: Tensor, theta: Theta) -> list[Tensor]:
    return graph(x, *(theta[key] for key in keys))


def _replayed(graph: Graph, keys: tuple[str, ...], x: Tensor, theta: Theta) -> Tensor:
    return _all_replayed(graph, keys, x, theta)[0]


def _probes(start: Tensor) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(0)
    for spread in _SPREADS:
        yield start + spread * (1 + start.abs()) * torch.randn(len(start), dtype=start.dtype, generator=generator)


def _summed(terms: Terms, residuals: Smooth, x: Tensor, theta: Theta) -> Tensor:
    return terms.value(residuals(x, theta), theta).sum()


def examine(problem: Problem, theta: Theta, start: Tensor) -> Derivatives:
    """How to take derivatives of this loss. Those of a captured sum of squares come from its residuals' graph."""
    derivatives, inputs, keys = _case(problem, theta, start), [start, *theta.values()], tuple(theta)
    if problem.squares is None or derivatives.needs_checking:
        return derivatives
    graph = capture(lambda x, *values: [problem.residuals(x, dict(zip(keys, values, strict=True)))], inputs)
    graph = on_real_parts(graph, inputs)
    smooth = partial(_summed, problem.squares.terms, partial(_replayed, graph, keys))
    try:
        return Derivatives(smooth, False, partial(_all_replayed, with_jacobian(graph, inputs), keys))
    except Uncapturable:  # Some operation has no second derivative, so the Jacobian is taken row by row.
        return Derivatives(smooth)


def _case(problem: Problem, theta: Theta, start: Tensor) -> Derivatives:
    """Which of the three cases this loss is."""

    def captured(ask: Callable[[Oracle, Tensor], Tensor], smooth: Smooth | None = None) -> Graph:
        def function(x: Tensor, *values: Tensor) -> list[Tensor]:
            return [ask(Oracle(problem, dict(zip(theta, values, strict=True)), smooth=smooth), x)]

        return capture(function, [start, *theta.values()])

    smooth: Smooth | None = None
    with contextlib.suppress(Uncapturable):
        smooth = partial(_replayed, captured(Oracle.loss), tuple(theta))
        if captured(Oracle.gradient).digest() == captured(Oracle.gradient, smooth).digest():
            return Derivatives()
    for x in _probes(start):
        try:
            gradients = [Oracle(problem, theta, smooth=function).gradient(x) for function in (None, smooth)]
        except Exception:  # The loss need not be defined away from the start.
            continue
        difference, size = (gradients[0] - gradients[1]).norm(), gradients[0].norm()
        if smooth is None or not difference <= _MARGIN * torch.finfo(x.dtype).eps * size:
            require_true(Oracle(problem, theta), x)
            smooth = smooth if not size.isfinite() else None
    return Derivatives(smooth, needs_checking=smooth is None)
