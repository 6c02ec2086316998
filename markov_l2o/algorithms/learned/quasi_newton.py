"""The learned algorithm for smooth losses."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.algorithm import Algorithm, Alpha
from ...interface.examples import Examples
from ...interface.oracle import Oracle, slack
from ...interface.problem import Problem
from ..bases import Basis, Diagonal
from ..parameters import normal, preconditioner, require_smooth, spread_out
from ..secants import LARGE_DIMENSION, Secants, dot
from ..trials import Trial, keep_better
from . import edges

_FEATURES, _HIDDEN, _LARGEST_FEATURE = 8, 16, 4
"""The network's inputs and hidden units. Inputs are clipped, so that one wild step cannot drive it far."""
_HANDOVER_AGE = 15
"""At this step the network and the constants `late` count alike."""
_CLUSTERED = 0.6
"""Solutions cluster if a jump to their mean leaves at most this share of the way to them."""
_LEAST_BEND = 0.1
"""With less curvature along a step than this share of its slope, the minimum on the line is too far to trust."""
_LEAST_COSINE, _WILDEST_RISE = 1e-8, 100
"""A secant is not used if s and y are orthogonal to rounding, or if the loss rose by so many times the slope."""
_SETTLING_STEPS = 3
"""In the first few steps the scale may fall freely, since its first value was a guess."""
_GROWTH, _SHRINKAGE, _LEAST_TRUST = 3, 0.7, 1e-3
"""Factors on the next step: after one that descends but shows no curvature, and after a rejection whose secant has
corrected H already. Where steps have shrunk to the last share the run is at a kink, and a full one is tried again."""


class QuasiNewtonState(NamedTuple):
    """x is the best point so far. Steps start at `anchor`. Gradients, `direction` and `secants` are in the basis.

    `trust` is a factor on the next step, `noise` the rounding in the first loss, and `age` the number of the step.
    """

    x: Tensor
    x_gradient: Tensor
    anchor: Tensor
    loss: Tensor
    gradient: Tensor
    direction: Tensor
    secants: Secants
    scale: Tensor
    trust: Tensor
    noise: Tensor
    age: Tensor


@dataclass(frozen=True)
class QuasiNewton(Algorithm):
    """L-BFGS (Liu and Nocedal, 1989) from a learned preconditioner P, with one gradient call a step:

        x ← x − stride·H·∇f(x), where H is boost·scale·P, updated by the last `memory` pairs of secants.

    A trial point that raises the loss is rejected. Where the loss proves quadratic along a step, the next one starts
    from the exact minimum on that line at no cost, so that on a quadratic this is preconditioned conjugate gradients.
    `memory` defaults to 16 pairs, or 4 above 1,024 dimensions. `edges` adds longer steps where x, a picture, jumps.

    What is learned, by the name of its site:

    damping, power, weights: P is diagonal in `basis`: exp(weights) over the damped curvature to that power.
    first: the log length of the first step. If solutions cluster, that step is the measured `jump` to their mean.
    stride, boost: the logs of those two factors.
    hidden, output, late: with `network`, a small network adds to both logs, from features that have no units. As a
        run ages, the two numbers `late` take its place.
    blend, retention: where `scale` lies between Barzilai and Borwein's two steps, and how slowly it may fall.
    quadratic: the log of the misfit below which the loss counts as quadratic along a step.
    """

    basis: Basis = field(default_factory=Diagonal)
    edges: bool = False
    memory: int | None = None
    network: bool = True

    def prior(self, problem: Problem) -> Alpha:
        require_smooth(self, problem)
        hidden = spread_out(_HIDDEN, _FEATURES) / 2
        fixed = self.basis.uncalibrated(problem) | (edges.prior() if self.edges else {})
        alpha = fixed | {
            "jump": torch.zeros(problem.dimension),
            "damping": normal("damping", -10.0, 4.0),
            "power": normal("power", 1.0, 0.15),
            "first": normal("first", 0.0, 1.0),
            "stride": normal("stride", 0.0, 0.15),
            "boost": normal("boost", 0.0, 0.5),
            **({"late": normal("late", torch.tensor([-0.15, 0.3]), 0.15)} if self.network else {}),
            "retention": normal("retention", 2.0, 1.5),
            **({"blend": normal("blend", 0.0 if self.edges else 0.3, 0.1)} if self.network else {}),
            "quadratic": normal("quadratic", -5.0, 2.0),
            "weights": normal("weights", 0.0, 1.0, problem.dimension),
        }
        if self.network:
            alpha |= {"hidden": normal("hidden", hidden, 0.1), "output": normal("output", 0.0, 0.01, 2, _HIDDEN)}
        return alpha

    def calibrate(self, problem: Problem, examples: Examples) -> Alpha:
        moves = examples.end - examples.start
        clustered = (moves - moves.mean(0)).norm() < _CLUSTERED * moves.norm()
        calibrated = self.basis.calibrate(problem, examples) | {"jump": moves.mean(0) * clustered}
        return calibrated | (edges.calibrate(problem, examples) if self.edges else {})

    def _initial_matrix(self, alpha: Alpha, problem: Problem, x: Tensor) -> Callable[[Tensor], Tensor]:
        """The product with the preconditioner at x, in the basis."""
        metric = _metric(alpha)
        if not self.edges:
            return lambda v: metric * v
        extra, unit = edges.diagonal(alpha, problem, x), alpha["curvature"].max()

        def product(v: Tensor) -> Tensor:
            move = self.basis.vector(alpha, problem, (v / unit).float())
            at_edges = self.basis.coefficients(alpha, problem, extra * move)
            return metric * v + at_edges

        return product

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> QuasiNewtonState:
        gradient, loss = self.basis.coefficients(alpha, oracle.problem, oracle.gradient(x)), oracle.loss(x)
        scale = alpha["first"].exp() * torch.where(alpha["calibrated"], 1.0, 1 / gradient.norm())
        jump = self.basis.rotated(alpha, oracle.problem, alpha["jump"] / alpha.get("scale", 1))
        direction = torch.where(alpha["jump"].any(), jump, -scale * _metric(alpha) * gradient)
        secants, one = Secants.empty(self.memory or (16 if len(x) <= LARGE_DIMENSION else 4), x), torch.ones_like(loss)
        return QuasiNewtonState(x, gradient, x, loss, gradient, direction, secants, scale, one, slack(loss), one)

    def step(self, alpha: Alpha, oracle: Oracle, state: QuasiNewtonState, eta: None) -> QuasiNewtonState:
        s, metric = state.direction, _metric(alpha)
        move = self.basis.vector(alpha, oracle.problem, s)
        point = state.anchor + move
        y = self.basis.coefficients(alpha, oracle.problem, oracle.gradient(point)) - state.gradient
        trial = Trial.of(state.gradient, s, y, oracle.loss(point) - state.loss, state.noise + slack(state.loss))
        y, slope, sy = trial.y, trial.slope, trial.sy

        misfit = (trial.change - slope - sy / 2).abs()
        quadratic = trial.finite & (misfit < alpha["quadratic"].exp() * torch.minimum(sy, -slope))
        quadratic = quadratic & (sy > -_LEAST_BEND * slope)
        accepted = quadratic | trial.descends
        length = torch.where(quadratic, -slope / sy.where(quadratic, 1.0), 1.0)
        x, better = keep_better(oracle, point, state.x, trial.finite, state.noise)
        x_gradient = torch.where(better, state.gradient + y, state.x_gradient)
        # An anchor's loss and gradient may be interpolated, and wrong. So a rejection returns to x, where they are not.
        anchor = torch.where(accepted, state.anchor + length * move, x)
        gradient = torch.where(accepted, state.gradient + length * y, x_gradient)

        initial = self._initial_matrix(alpha, oracle.problem, anchor)
        yy, ss = dot(y, initial(y)), dot(s, s / metric)
        usable = trial.finite & (sy > _LEAST_COSINE * (yy * ss).sqrt())
        usable = usable & (accepted | (trial.change < -_WILDEST_RISE * slope))
        jumped = alpha["jump"].any() & (state.age == 1) & ~quadratic  # Its secant says little about where it ends.
        usable = usable & ~jumped
        short, long = (a.where(usable, 1.0) / b.where(usable, 1.0) for a, b in ((sy, yy), (ss, sy)))
        blend = (long / short) ** alpha["blend"].detach() if self.network else 1
        scale = torch.where(usable, short * blend, state.scale)
        # A step across a kink shows a huge curvature, so the scale may only fall slowly.
        scale = torch.maximum(
            scale, alpha["retention"].detach().sigmoid() * state.scale * (state.age > _SETTLING_STEPS)
        )
        longer, shorter = torch.where(usable, 1.0, _GROWTH * state.trust), trial.shrink.where(~usable, _SHRINKAGE)
        trust = torch.where(accepted, longer, state.trust * shorter)
        trust = torch.where(jumped | (usable & (trust < _LEAST_TRUST)), 1.0, trust)

        progress = dot(gradient, metric * gradient) / dot(state.gradient, metric * state.gradient)
        ratios = torch.stack([trial.change, sy]) / -slope
        logs = torch.stack([(long / short).sqrt(), progress.sqrt(), state.trust]).log()
        flags = torch.stack([accepted.to(s.dtype), 2 / state.age, torch.ones_like(sy)])
        stride, boost = _control(alpha, torch.cat([ratios.asinh(), logs, flags]), state.age)

        secants = state.secants.pushed(s, y, usable)
        return QuasiNewtonState(
            x,
            x_gradient,
            anchor,
            torch.where(accepted, oracle.loss(point) - (1 - length) ** 2 * sy / 2, oracle.loss(x)),
            gradient,
            -trust * stride * secants.solve(gradient, lambda v: scale * boost * initial(v)),
            secants,
            scale,
            trust,
            state.noise,
            state.age + 1,
        )


def _metric(alpha: Alpha) -> Tensor:
    return alpha["weights"].exp() * preconditioner(alpha)


def _control(alpha: Alpha, features: Tensor, age: Tensor) -> Tensor:
    """Factors for the whole step and for the initial matrix.

    The network is trained on stretches of a few steps, over which short steps look best, although they stall a long
    run. So with age it gives way to the two numbers `late`, which are trained on the true stopping time alone.
    """
    constant = torch.stack([alpha["stride"], alpha["boost"]])
    if "output" not in alpha:
        return constant.exp()
    features = features.detach().nan_to_num(0, 0, 0).clamp(-_LARGEST_FEATURE, _LARGEST_FEATURE)
    old = 1 / (1 + (_HANDOVER_AGE / age) ** 2)
    output = dot(alpha["output"], dot(alpha["hidden"], features).tanh())
    return (constant + output.lerp(alpha["late"].detach(), old)).exp()
