"""A neural update rule in the style of Sucker and Ochs' experiments, to reproduce and to extend."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from ...interface.algorithm import Algorithm, Alpha, module_prior
from ...interface.oracle import Oracle
from ...interface.problem import Problem
from ...utils.isolation import Stream
from ..classical.first_order import Momentum, initial_rate
from ..parameters import normal


@dataclass(frozen=True)
class CoordinatewiseNetwork(Algorithm):
    """Heavy ball in which one small network sets the step size and the momentum of each coordinate i:

        x_i ← x_i − exp(rate + weights_i + a_i)·∇_i f(x)/L + sigmoid(momentum + b_i)·(x_i − previous x_i).

    The network gives (a_i, b_i) from the coordinate's gradient and last move, each divided by its norm, their product,
    and the log ratio of the norms. Its output starts at zero, and it is learned with `rate`, `weights` and `momentum`.
    With a penalty, the step of length 1/L is proximal. It follows the rules of Sucker and Ochs, arXiv 2408.11629.
    """

    width: int = 24

    @cached_property
    def network(self) -> nn.Module:
        with Stream(0):
            first, last = (nn.Linear(*sizes, dtype=torch.float64) for sizes in ((4, self.width), (self.width, 2)))
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        return nn.Sequential(first, nn.Tanh(), last)

    def prior(self, problem: Problem) -> Alpha:
        return {
            "network": module_prior(self.network, scale=0.03),
            "rate": normal("rate", -0.3, 0.5),
            "momentum": normal("momentum", 1.0, 1.0),
            "weights": normal("weights", 0.0, 0.2, problem.dimension),
        }

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Momentum:
        return Momentum(x, x, initial_rate(None, oracle, x))

    def step(self, alpha: Alpha, oracle: Oracle, state: Momentum, eta: None) -> Momentum:
        x, previous, rate = state
        descent, move = oracle.prox(x - rate * oracle.gradient(x), rate) - x, x - previous
        sizes = torch.stack([descent, move]).detach().square().mean(1).sqrt() + torch.finfo(x.dtype).tiny
        a, b = descent / sizes[0], move / sizes[1]
        features = torch.stack([a, b, a * b, (sizes[1] / sizes[0]).log().expand_as(x) / 3], -1).detach().clamp(-5, 5)
        gain, inertia = torch.func.functional_call(self.network, alpha["network"], features).unbind(-1)
        point = x + (alpha["rate"] + alpha["weights"] + gain).exp() * descent
        point = point + (alpha["momentum"] + inertia).sigmoid() * move
        if oracle.problem.penalty is not None:  # Only a proximal step lands exactly on the penalty's zeros and limits.
            point = oracle.prox(point - descent - rate * oracle.gradient(x), rate)
        return Momentum(point, x, rate)
