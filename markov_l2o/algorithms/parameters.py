"""Pieces that the learned algorithms' priors share."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..interface.algorithm import Algorithm, Alpha
from ..interface.problem import Problem
from ..utils.errors import MistakeError

_MOST_GROUPS = 8
"""Scales for the tensors of a start. So few stay within reach of score-function gradients."""


def normal(name: str, centre: Tensor | float, spread: float, *shape: int) -> Tensor:
    """A Pyro site of independent normal numbers."""
    location = torch.as_tensor(centre, dtype=torch.float64)
    return pyro.sample(
        name, dist.Normal(location.expand(shape or location.shape), spread, validate_args=False).to_event()
    )


def spread_out(*shape: int) -> Tensor:
    """Fixed numbers in [−1, 1] that look random, from which a network's weights can start."""
    return torch.arange(torch.Size(shape).numel()).double().square().sin().reshape(shape)


def require_smooth(algorithm: Algorithm, problem: Problem) -> None:
    """Raise if the problem has a penalty."""
    if problem.penalty is not None:
        raise MistakeError(f"{algorithm.label()} cannot handle a penalty; use FISTA, or let ml.learn choose")


def preconditioner(alpha: Alpha) -> Tensor:
    """(curvature + damping)^(−power) for each direction, relative to the largest curvature, which sets the units."""
    top = alpha["curvature"].max()
    return (-alpha["power"] * (alpha["curvature"] / top + alpha["damping"].exp()).log()).exp() / top


def group_count(problem: Problem) -> int:
    """One for each tensor of a start that is a dict, and for many, one for several neighbours."""
    return min(len(problem.shapes), _MOST_GROUPS) if isinstance(problem.shapes, dict) else 1


def group_scales(alpha: Alpha, problem: Problem) -> Tensor:
    """exp(α["groups"]) for each coordinate."""
    shapes = problem.shapes.values() if isinstance(problem.shapes, dict) else [problem.shapes]
    scales = alpha["groups"].exp()
    return torch.cat([scales[i * len(scales) // len(shapes)].expand(shape.numel()) for i, shape in enumerate(shapes)])
