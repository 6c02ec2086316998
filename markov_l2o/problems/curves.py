"""Two fits that imaging repeats for every spot and every voxel."""

import torch
from torch import Tensor

from ..interface.problem import Problem
from .fitting import curve_fit
from .linear import normal, uniform

PIXELS = torch.cartesian_prod(torch.arange(5.0), torch.arange(5.0)).double().T
B_VALUES = torch.tensor([0, 10, 20, 30, 50, 75, 100, 150, 200, 300, 400, 500, 600, 700, 800, 1000]).double()


def _numbers(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def spot(pixels: Tensor, p: Tensor) -> Tensor:
    """a·exp(−((u − u₀)² + (v − v₀)²)/2s²) + c, for p = (a, u₀, v₀, s, c)."""
    return p[0] * (((pixels[0] - p[1]) ** 2 + (pixels[1] - p[2]) ** 2) * (-0.5 / p[3] ** 2)).exp() + p[4]


def spots() -> Problem:
    """A Gaussian spot on 5 × 5 pixels, after Gpufit's benchmark: (500, 2, 2, 1, 10) ± 10%, and noise N(0, 17²)."""
    start = _numbers(500, 2, 2, 1, 10)

    def curve() -> Tensor:
        return spot(PIXELS, start * uniform("truth", 0.9, 1.1, 5)) + 17 * normal("noise", 25)

    return curve_fit(spot, PIXELS, curve, start, name="spots")


def ivim(b: Tensor, p: Tensor) -> Tensor:
    """S·(f·exp(−b·D*) + (1 − f)·exp(−b·D)), for p = (S, f, D, D*)."""
    return p[0] * (p[1] * (-b * p[3]).exp() + (1 - p[1]) * (-b * p[2]).exp())


def diffusion() -> Problem:
    """The IVIM model of diffusion MRI at 16 values of b, in natural units and with bounds. The noise is N(0, 5²)."""
    low, high = _numbers(800, 0.1, 0.0007, 0.02), _numbers(1200, 0.35, 0.0019, 0.06)
    bounds = _numbers(0, 0, 0, 0.005), _numbers(5000, 1, 0.005, 0.5)

    def curve() -> Tensor:
        return ivim(B_VALUES, low + (high - low) * uniform("truth", 0, 1, 4)) + 5 * normal("noise", 16)

    return curve_fit(ivim, B_VALUES, curve, _numbers(1000, 0.2, 0.001, 0.04), bounds, name="diffusion")
