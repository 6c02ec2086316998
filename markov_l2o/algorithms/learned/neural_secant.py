"""A neural update rule that takes every step it proposes, for the papers' experiments on convergence."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.algorithm import Algorithm, Alpha
from ...interface.examples import Examples
from ...interface.oracle import Oracle
from ...interface.problem import Problem
from ..bases import Diagonal
from ..parameters import group_count, group_scales, normal, preconditioner, require_smooth, spread_out
from ..secants import Secants, dot

_FEATURES, _HIDDEN, _LARGEST_FEATURE = 8, 12, 5.0
"""The network's inputs and hidden units. Inputs are clipped, so that one wild step cannot drive it far."""
_LEAST_COSINE = 1e-6
"""A secant whose s and y are closer than this to orthogonal is not used."""


class History(NamedTuple):
    """`features` describe the last step."""

    x: Tensor
    secants: Secants
    scale: Tensor
    length: Tensor
    features: Tensor
    age: Tensor


@dataclass(frozen=True)
class NeuralSecant(Algorithm):
    """x ← x − exp(net(features))·H·∇f(x), with no line search, no acceptance test and no safeguard.

    H is the L-BFGS matrix of the last `memory` steps, from a learned preconditioner with a weight for each coordinate.
    The network sees how the last step's change in the loss and in the slope compared with what was predicted, how long
    the new step is beside the last and beside the loss, and the step number. So whether the loss falls is up to what
    was learned. The first step is a learned share of Polyak's, which suits losses whose least value is near 0.

    The network and the preconditioner are learned. It is meant for the experiments of arXiv 2410.07704.
    """

    memory: int = 32

    def prior(self, problem: Problem) -> Alpha:
        require_smooth(self, problem)
        return Diagonal().uncalibrated(problem) | {
            "damping": normal("damping", -8.0, 4.0),
            "power": normal("power", 0.9, 0.15),
            "first": normal("first", -1.0, 0.5),
            "stride": normal("stride", -1.0, 0.4),
            "boost": normal("boost", 0.0, 0.7),
            "retention": normal("retention", 0.0, 1.5),
            "groups": normal("groups", 0.0, 2.0, group_count(problem)),
            "direct": normal("direct", 0.0, 0.1, _FEATURES),
            "weights": normal("weights", 0.0, 1.0, problem.dimension),
            "hidden": normal("hidden", spread_out(_HIDDEN, _FEATURES) / 2, 0.15),
            "output": normal("output", 0.0, 0.05, _HIDDEN),
        }

    def calibrate(self, problem: Problem, examples: Examples) -> Alpha:
        return Diagonal().calibrate(problem, examples)

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> History:
        gradient = oracle.gradient(x)
        scale = alpha["first"].exp() * oracle.loss(x).abs() / dot(gradient, _metric(alpha, oracle.problem) * gradient)
        one = torch.ones_like(scale)
        return History(x, Secants.empty(self.memory, x), scale, 0 * one, x.new_zeros(4), one)

    def step(self, alpha: Alpha, oracle: Oracle, state: History, eta: None) -> History:
        metric, gradient, loss = _metric(alpha, oracle.problem), oracle.gradient(state.x), oracle.loss(state.x)
        direction = state.secants.solve(gradient, lambda v: state.scale * metric * v)
        length, promised = dot(direction, direction / metric).sqrt(), dot(gradient, direction)
        ahead = torch.stack([(length / state.length).log() * (state.age > 1), (promised / loss.abs()).log() / 2])
        features = torch.cat([state.features, ahead, torch.stack([2 / state.age, torch.ones_like(loss)])])
        features = features.detach().nan_to_num(0, 0, 0).clamp(-_LARGEST_FEATURE, _LARGEST_FEATURE)
        stride = alpha["stride"] + dot(alpha["direct"], features)
        stride = stride + dot(alpha["output"], dot(alpha["hidden"], features).tanh())
        s = -stride.exp() * direction
        x = state.x + s
        y = oracle.gradient(x) - gradient
        slope, sy, yy = stride.exp() * promised, dot(s, y), dot(y, metric * y)
        curved = sy > _LEAST_COSINE * stride.exp() * length * yy.sqrt()
        scale = alpha["boost"].exp() * sy.where(curved, 1.0) / yy.where(curved, 1.0)
        scale = torch.where(
            curved, scale.lerp(state.scale, alpha["retention"].sigmoid() * (state.age > 2)), state.scale
        )
        gain = (loss - oracle.loss(x)) / slope
        fall, bend = 2 * gain - 1, (2 * sy / slope).asinh()
        cosine = sy / (stride.exp() * length * yy.sqrt())
        seen = torch.stack([fall, bend, cosine.clamp_min(0.01).log(), stride])
        return History(x, state.secants.pushed(s, y, curved), scale, stride.exp() * length, seen, state.age + 1)


def _metric(alpha: Alpha, problem: Problem) -> Tensor:
    return group_scales(alpha, problem) * alpha["weights"].exp() * preconditioner(alpha)
