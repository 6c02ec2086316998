"""Recovering a sparse signal, after Sambharya and Stellato (arXiv 2404.13831)."""

import numpy as np
import torch
from torch import Tensor

from ..interface import stop
from ..interface.instances import Theta
from ..interface.problem import Problem
from ..process.functionals import functional
from ..process.runs import Runs
from .linear import normal, uniform

DENSITY, SIGNAL_TO_NOISE_DB, STEPS = 0.1, 40, 10


def sparse_recovery(rows: int = 256, dimension: int = 512, seed: int = 0) -> Problem:
    """Ten steps on ½‖Dx − b‖², where b = Dz plus noise at 40 dB, and a tenth of z's entries are N(0, 1) and the rest 0.

    D is fixed, Gaussian with unit columns. θ holds z for `recovery_error` alone: the loss does not read it.
    """
    matrix = torch.from_numpy(np.random.default_rng(seed).standard_normal((rows, dimension)))
    matrix /= matrix.norm(dim=0)

    def theta() -> Theta:
        z = normal("z", dimension) * (uniform("kept", 0, 1, dimension) < DENSITY)
        clean = matrix @ z
        deviation = clean.square().mean().sqrt() * 10 ** (-SIGNAL_TO_NOISE_DB / 20)
        return {"b": clean + deviation * normal("noise", rows), "z": z}

    return Problem(
        theta,
        lambda x, theta: 0.5 * (x @ matrix.T - theta["b"]).square().sum(),
        start=torch.zeros(dimension),
        stop=stop.never(),
        t_max=STEPS,
        name="sparse-recovery",
        description=f"{rows} × {dimension}, class seed {seed}",
    )


@functional(-80, 20)
def recovery_error(run: Runs) -> Tensor:
    """10·log₁₀(‖x − z‖²/‖z‖²) in dB, kept within the limits."""
    z = run.theta["z"]
    return (10 * ((run.x - z).square().sum() / z.square().sum()).log10()).clamp(-80, 20)
