"""Sucker and Ochs' problem of fitting a small ReLU network to a noisy polynomial (arXiv 2408.11629)."""

import numpy as np
import torch
from torch import Tensor

from ..interface import stop
from ..interface.instances import Theta
from ..interface.problem import Problem
from ..interface.rows import Rows
from .linear import normal, uniform

POINTS, DEGREE = 50, 5


def _theta() -> Theta:
    powers = uniform("u", -2, 2, POINTS)[:, None] ** torch.arange(DEGREE + 1)
    targets = powers @ uniform("coefficients", -5, 5, DEGREE + 1) + normal("noise", POINTS)
    return {"features": powers[:, 1:], "targets": targets}


def _loss(weights: dict[str, Tensor], theta: Theta) -> Tensor:
    hidden = torch.relu(theta["features"] @ weights["hidden"] + weights["hidden_bias"])
    return ((hidden * weights["output"]).sum(-1) + weights["output_bias"] - theta["targets"]).square().mean()


def network(width: int = 50, seed: int = 0) -> Problem:
    """The mean squared error of a 5-50-1 network on 50 points, from fixed N(0, 1) weights down to 0.85."""
    rng = np.random.default_rng(seed)
    shapes = {"hidden": (DEGREE, width), "hidden_bias": (width,), "output": (width,), "output_bias": (1,)}
    return Problem(
        _theta,
        _loss,
        start={name: torch.from_numpy(rng.standard_normal(shape)) for name, shape in shapes.items()},
        stop=stop.loss_below(0.85),
        t_max=200,
        name="network",
        description=f"{width} hidden units, class seed {seed}",
    )


def network_minibatch(width: int = 50, seed: int = 0) -> Problem:
    """`network` down to 0.9, where a step sees 5 of the 50 points."""
    rows = Rows(("features", "targets"), count=POINTS, batch=5)
    return network(width, seed).replace(rows=rows, stop=stop.loss_below(0.9), t_max=2500, name="network-minibatch")
