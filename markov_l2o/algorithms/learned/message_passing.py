"""A learned algorithm for recovering a sparse signal from linear measurements."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.algorithm import Algorithm, Alpha
from ...interface.examples import Examples
from ...interface.oracle import Oracle
from ...interface.problem import Problem
from ..bases import Dense, without_flat_directions
from ..parameters import normal, require_smooth

_LARGEST_SLOPE = 0.95
"""The correction divides by 1 − slope, so a denoiser that changes nothing must not be taken at its word."""


class Estimates(NamedTuple):
    """`extrinsic` is x less its dependence on the last linear stage. `power` is the signal's mean square."""

    x: Tensor
    extrinsic: Tensor
    power: Tensor
    age: Tensor


def _denoised(noisy: Tensor, noise: Tensor, logits: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """The posterior mean under a mixture of centred normals, seen through normal noise; and its mean slope."""
    total = (variances + noise)[:, None]
    weights, gains = (logits[:, None] - (total.log() + noisy**2 / total) / 2).softmax(0), variances[:, None] / total
    gain = (weights * gains).sum(0)
    slope = gain + noisy**2 / noise * (weights * (gains - gain) ** 2).sum(0)
    return gain * noisy, slope.mean()


@dataclass(frozen=True)
class MessagePassing(Algorithm):
    """Vector approximate message passing for f(x) = ½‖Dx − b‖², with a learned denoiser for each step.

    With H = DᵀD, the error variance v = 2f(r)/tr H and G = (H + σ²/v)⁻¹, a step is

        u = r − G·∇f(r)/a, where a = tr(GH)/d;    x = η(u);    r = (x − η′·u)/(1 − η′).

    η is the posterior mean under a mixture of `components` centred normals, at the noise variance c·v·(1/a − 1), and η′
    its mean slope. The mixture's weights and variances, c and σ² are learned for each of `steps` steps, from a start
    that knows nothing of the signal. Reference: Rangan, Schniter and Fletcher, arXiv 1610.03082.
    """

    steps: int = 10
    components: int = 3

    def prior(self, problem: Problem) -> Alpha:
        require_smooth(self, problem)
        shape = self.steps, self.components
        return Dense().uncalibrated(problem) | {
            "logits": normal("logits", 0.0, 1.0, *shape),
            "variances": normal("variances", torch.linspace(-5, 1, self.components), 2.0, *shape),
            "noise": normal("noise", -5.0, 2.0, self.steps),
            "spread": normal("spread", 0.0, 0.3, self.steps),
        }

    def calibrate(self, problem: Problem, examples: Examples) -> Alpha:
        return without_flat_directions(Dense().calibrate(problem, examples))

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Estimates:
        return Estimates(x, x, 2 * oracle.loss(x) / alpha["curvature"].sum(), torch.tensor(0))

    def step(self, alpha: Alpha, oracle: Oracle, state: Estimates, eta: None) -> Estimates:
        r, curvature, basis = state.extrinsic, alpha["curvature"], alpha["basis"]
        now = {
            name: alpha[name][state.age.clamp_max(self.steps - 1)]
            for name in ("logits", "variances", "noise", "spread")
        }
        gradient, variance = oracle.gradient(r), 2 * oracle.loss(r) / curvature.sum()
        gains = 1 / (curvature + now["noise"].exp() * state.power * curvature.mean() / variance)
        share = (gains * curvature).sum() / len(r)
        noisy = r - (gains * (gradient @ basis)) @ basis.T / share
        noise = now["spread"].exp() * variance * (1 / share - 1)
        x, slope = _denoised(noisy, noise, now["logits"], now["variances"].exp() * state.power)
        slope = slope.clamp_max(_LARGEST_SLOPE)
        return Estimates(x, (x - slope * noisy) / (1 - slope), state.power, state.age + 1)
