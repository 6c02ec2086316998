"""Longer steps at the edges of a picture.

Losses that keep edges sharp are stiff where the picture is flat and slack where it jumps. No fixed basis can follow
that, so the preconditioner gains a diagonal term that grows with the current iterate's local roughness.
"""

import torch
from torch import Tensor

from ...interface.algorithm import Alpha
from ...interface.examples import Examples
from ...interface.problem import Problem
from ..parameters import normal


def _axes(problem: Problem) -> range:
    return range(-min(len(problem.shapes), 2), 0)


def _squared_slopes(problem: Problem, x: Tensor) -> Tensor:
    image = problem.unflatten(x)
    return torch.stack([image.diff(dim=a, append=image.narrow(a, -1, 1)).square() for a in _axes(problem)]).sum(0)


def prior() -> Alpha:
    """`edges` holds the logs of the term's gain, of the slope at which it sets in, and of its power."""
    return {"roughness": torch.ones(()), "edges": normal("edges", torch.tensor([0.7, 0.0, 0.2]), 0.4)}


def calibrate(problem: Problem, examples: Examples) -> Alpha:
    """The typical slope of the solutions, which tells an edge from a flat region."""
    typical = _squared_slopes(problem, examples.end).sqrt().mean()
    return {"roughness": typical if typical > 0 else torch.ones(())}


def diagonal(alpha: Alpha, problem: Problem, x: Tensor) -> Tensor:
    """The extra term, in single precision. It is zero where x is flat."""
    gain, threshold, power = alpha["edges"].exp().float()
    flatness = (1 + _squared_slopes(problem, (x.detach() / alpha["roughness"]).float()) / threshold**2).rsqrt()
    around = torch.stack([flatness + flatness.roll(1, a) for a in _axes(problem)]).mean(0) / 2
    return (gain * (-power * around.log()).expm1()).flatten()
