"""Sucker and Ochs' quadratic and lasso problems (arXiv 2408.11629). `seed` draws the parts that a class keeps fixed."""

from collections.abc import Callable

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..interface import penalties, stop
from ..interface.instances import Theta
from ..interface.problem import Problem


def uniform(name: str, low: float, high: float, *shape: int) -> Tensor:
    """A Pyro site of independent uniform numbers in float64."""
    return pyro.sample(name, dist.Uniform(torch.full(shape, low, dtype=torch.float64), high).to_event())


def normal(name: str, *shape: int) -> Tensor:
    """A Pyro site of independent standard normal numbers in float64."""
    return pyro.sample(name, dist.Normal(torch.zeros(shape, dtype=torch.float64), 1.0).to_event())


def _right_hand_side(rng: np.random.Generator, size: int) -> Callable[[], Tensor]:
    """The distribution b ~ N(c, CᵀC), with the entries of c and C from U[−5, 5]."""
    mean, factor = torch.from_numpy(rng.uniform(-5, 5, size)), torch.from_numpy(rng.uniform(-5, 5, (size, size)))
    return lambda: mean + normal("z", size) @ factor


def _quadratics(name: str, dimension: int, seed: int, rotated: bool) -> Problem:
    rng = np.random.default_rng(seed)
    draw_b, grid = _right_hand_side(rng, dimension), torch.linspace(0, 1, dimension, dtype=torch.float64)
    q, r = np.linalg.qr(rng.standard_normal((dimension, dimension) if rotated else (1, 1)))
    rotation = torch.from_numpy(q * np.sign(np.diag(r)))

    def theta() -> Theta:
        least, greatest = uniform("m", 0.001, 0.005).sqrt(), uniform("L", 100, 500).sqrt()
        return {"diagonal": least + (greatest - least) * grid, "b": draw_b()}

    def loss(x: Tensor, theta: Theta) -> Tensor:
        return 0.5 * (theta["diagonal"] * (x @ rotation.T if rotated else x) - theta["b"]).square().sum()

    return Problem(
        theta,
        loss,
        start=torch.zeros(dimension),
        stop=stop.loss_below(1e-12),
        t_max=500,
        optimum=0.0,
        smoothness=lambda theta: theta["diagonal"][-1] ** 2,
        name=name,
        description=f"dimension {dimension}, class seed {seed}",
    )


def quadratics(dimension: int = 200, seed: int = 0) -> Problem:
    """½‖Ax − b‖², where the diagonal of A runs evenly from √m to √L, m ~ U[0.001, 0.005] and L ~ U[100, 500]."""
    return _quadratics("quadratics", dimension, seed, rotated=False)


def rotated_quadratics(dimension: int = 200, seed: int = 0) -> Problem:
    """`quadratics` with AQ for A, where Q is a fixed random rotation."""
    return _quadratics("rotated-quadratics", dimension, seed, rotated=True)


def l1_least_squares(
    matrix: Tensor, theta: Callable[[], Theta], start: Tensor, t_max: int, *, name: str, description: str
) -> Problem:
    """½‖matrix·x − b‖² + μ‖x‖₁, to a proximal residual of 1e-6 at step 1/‖matrix‖²."""
    smoothness = float(torch.linalg.matrix_norm(matrix, 2) ** 2)
    return Problem(
        theta,
        lambda x, theta: 0.5 * (x @ matrix.T - theta["b"]).square().sum(),
        start=start,
        stop=stop.residual_below(1e-6, step=1 / smoothness),
        t_max=t_max,
        penalty=penalties.l1("mu"),
        smoothness=smoothness,
        name=name,
        description=description,
    )


def lasso(rows: int = 35, dimension: int = 70, seed: int = 0) -> Problem:
    """½‖Ax − b‖² + μ‖x‖₁, where A is fixed from U[−0.5, 0.5], the start from U[−100, 100], and μ ~ U[5, 10]."""
    rng = np.random.default_rng(seed)
    matrix, draw_b = torch.from_numpy(rng.uniform(-0.5, 0.5, (rows, dimension))), _right_hand_side(rng, rows)
    start = torch.from_numpy(rng.uniform(-100, 100, dimension))

    def theta() -> Theta:
        return {"b": draw_b(), "mu": uniform("mu", 5, 10)}

    return l1_least_squares(
        matrix, theta, start, 600, name="lasso", description=f"{rows} × {dimension}, class seed {seed}"
    )
