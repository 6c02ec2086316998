"""Problems on crops of real pictures. `images` is a picture or a folder; matplotlib's photograph is the default."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ..interface import stop
from ..interface.instances import Theta
from ..interface.problem import Problem
from .crops import crops
from .linear import l1_least_squares, normal, uniform

GAUSSIAN = ((1, 4, 7, 4, 1), (4, 16, 26, 16, 4), (7, 26, 41, 26, 7), (4, 16, 26, 16, 4), (1, 4, 7, 4, 1))


def cosine_dictionary() -> Tensor:
    """The 64 × 144 overcomplete cosine dictionary, with unit columns."""
    atoms = torch.cos(torch.outer(torch.arange(8.0).double(), torch.arange(12.0).double()) * math.pi / 12)
    atoms[:, 1:] -= atoms[:, 1:].mean(0)
    atoms /= atoms.norm(dim=0)
    return torch.kron(atoms, atoms)


def sparse_coding(images: str | Path | None = None) -> Problem:
    """½‖Dx − b‖² + μ‖x‖₁, where b is an 8 × 8 patch less its mean, D a cosine dictionary and μ ~ U[0.01, 0.05]."""
    crop, pool = crops(images, 8)

    def theta() -> Theta:
        patch = crop().flatten()
        return {"b": patch - patch.mean(), "mu": uniform("mu", 0.01, 0.05)}

    return l1_least_squares(cosine_dictionary(), theta, torch.zeros(144), 1000, name="sparse-coding", description=pool)


def _blur(size: int) -> Callable[[Tensor], Tensor]:
    """Convolution with `GAUSSIAN`, mirrored about the border pixels.

    Cosines diagonalise it, and four matrix products are faster than conv2d in float64.
    """
    frequencies = torch.linspace(0, math.pi, size, dtype=torch.float64)
    cosines, taps = (torch.outer(places, frequencies).cos() for places in (torch.arange(size), torch.arange(-2, 3)))
    response, inverse = taps.T @ torch.tensor(GAUSSIAN, dtype=torch.float64) @ taps / 273, cosines.inverse()
    return lambda x: ((((x @ inverse.T).T @ inverse.T) * response) @ cosines.T).T @ cosines.T


def deblurring(images: str | Path | None = None, size: int = 64) -> Problem:
    """½‖k∗x − b‖² + μ·Σ√(∂₁x² + ∂₂x² + 0.01²), where b is a blurred, noisy crop and μ ~ U[0.05, 0.5]."""
    (crop, pool), blur = crops(images, size), _blur(size)

    def theta() -> Theta:
        return {
            "b": (blur(crop()) + 25 / 256 * normal("noise", size, size)).clamp(0, 1),
            "mu": uniform("mu", 0.05, 0.5),
        }

    def loss(x: Tensor, theta: Theta) -> Tensor:
        vertical, horizontal = x.diff(dim=0, append=x[-2:-1]), x.diff(dim=1, append=x[:, -2:-1])
        variation = (vertical.square() + horizontal.square() + 0.01**2).sqrt().sum()
        return 0.5 * (blur(x) - theta["b"]).square().sum() + theta["mu"] * variation

    return Problem(
        theta,
        loss,
        start=torch.zeros(size, size),
        stop=stop.gradient_below(1e-4),
        t_max=1000,
        name="deblurring",
        description=pool,
    )
