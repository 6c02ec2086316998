"""The natural scale of each coordinate, for problems whose parameters come in very different units."""

import torch
from torch import Tensor

from ..interface.examples import Examples
from ..interface.problem import Problem

_SWEEPS, _PROBES, _MOST_EXAMPLES, _MOST_NUMBERS = 6, 4, 16, 2**17
"""Rounds of balancing, directions in each, and limits on the examples and their numbers. Scales need only be right to a
factor of about two, so these are small."""


def _positive(values: Tensor) -> Tensor:
    """Entries that are zero or not finite take the median of the others."""
    usable = values.isfinite() & (values > 0)
    return values.where(usable, values[usable].median() if usable.any() else 1.0)


def coordinate_scales(problem: Problem, examples: Examples) -> Tensor:
    """The s for which the rows of diag(s)·H·diag(s) are equally long, where H is the Hessian (Ruiz, 2001).

    H is probed by differences of gradients, which move each coordinate by a small part of its own size. Coordinates
    that the penalty ties together share one scale, and the geometric mean of all is 1.
    """
    count = min(len(examples.end), _MOST_EXAMPLES, max(2, _MOST_NUMBERS // problem.dimension))
    start, end = examples.start[:count, None], examples.end[:count, None]
    size = _positive(((end - start).abs() + 1e-3 * end.abs()).median(0).values[0])
    scale, here = size, examples.gradients(end)
    for _ in range(_SWEEPS):
        step = torch.finfo(end.dtype).eps ** (1 / 4) / (scale / size).max().sqrt() / (scale / size).median().sqrt()
        signs = torch.randint(2, (count, _PROBES, problem.dimension)) * 2 - 1
        rows = (scale * (examples.gradients(end + step * scale * signs) - here)).square().mean(1).sqrt()
        rows = (rows / rows.amax(1, keepdim=True)).nanmean(0)
        scale = scale * _positive(rows).rsqrt()
    if problem.penalty is not None:
        scale = problem.penalty.tied(scale.log()).exp()
    return scale / scale.log().mean().exp()
