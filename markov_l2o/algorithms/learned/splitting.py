"""The learned algorithms for losses with a penalty.

A step takes one gradient, models the loss by a quadratic with learned curvature B, and works on model + penalty with a
few sweeps of Douglas-Rachford splitting, continued from the last step. The sweeps need only the proximal map and
products with (B + ρI)⁻¹. Anderson mixing extrapolates from step to step, and x moves only if the objective falls.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.algorithm import Algorithm, Alpha
from ...interface.examples import Examples
from ...interface.oracle import Oracle, slack
from ...interface.problem import Problem
from ..bases import Basis, Dense, require_dense, without_flat_directions
from ..parameters import normal
from ..secants import dot
from ..sweeps import dense_damping, douglas_rachford
from ..trials import keep_better

_RIDGE, _USUAL_WEIGHT = 0.04, 1.5
"""Where the change is the same at every step, the ridge alone sets the mixing's weight, which then speeds it up."""
_GROWING = 1.1
"""There is no mixing after a change whose square has grown by this factor, since the iteration is not yet linear."""
_MOST_LOG_BALANCE = 5
"""It limits how far ρ follows the sizes of the dual and the primal variable, either of which may start at 0."""
_RESCALING, _AFTER_OVERSHOOT, _AFTER_FAILURE = (0.05, 1e3), 2, 10.0
"""The limits of the factor on B from one step; its least after a trial that B misjudged; and that after NaN."""


class SplittingState(NamedTuple):
    """x is the best point so far. The splitting stands at `trial`, where `dual` is a subgradient of the penalty.

    All but x are in the basis's scaled coordinates.
    """

    x: Tensor
    trial: Tensor
    dual: Tensor
    last_z: Tensor
    last_change: Tensor
    model: Tensor
    noise: Tensor


def _anderson_weight(alpha: Alpha, change: Tensor, last_change: Tensor) -> Tensor:
    """The w for which (1 + w)·change − w·last_change is shortest, drawn towards `_USUAL_WEIGHT` by a learned ridge."""
    size, overlap, last = dot(change, change), dot(change, last_change), dot(last_change, last_change)
    ridge = _RIDGE * alpha["mixing"].exp() * size
    weight = (overlap - size + _USUAL_WEIGHT * ridge) / (size - 2 * overlap + last + ridge)
    return torch.where(size < _GROWING * last, weight, 0.0)


class _Splitting(Algorithm):
    """The step. Subclasses say how the curvature B is held, as the tensor `model`."""

    basis: Basis
    sweeps: int

    def prior(self, problem: Problem) -> Alpha:
        return self.basis.uncalibrated(problem) | {
            "rho": normal("rho", -0.7, 1.0),
            "balance": normal("balance", 0.35, 0.15),
            "relax": normal("relax", 2.0, 0.7),
            "mixing": normal("mixing", 0.0, 1.0),
            "rescale": normal("rescale", 0.0, 1.0),
        }

    def calibrate(self, problem: Problem, examples: Examples) -> Alpha:
        return without_flat_directions(self.basis.calibrate(problem, examples))

    @abstractmethod
    def _first_model(self, alpha: Alpha, problem: Problem, scale: Tensor) -> Tensor:
        """The curvature of α times `scale`, in the form that the other methods take."""

    @abstractmethod
    def _trace(self, alpha: Alpha, model: Tensor) -> Tensor:
        """The trace of B."""

    @abstractmethod
    def _along(self, alpha: Alpha, problem: Problem, model: Tensor, s: Tensor) -> Tensor:
        """sᵀBs."""

    @abstractmethod
    def _damping(self, alpha: Alpha, problem: Problem, model: Tensor, rho: Tensor) -> Callable[[Tensor], Tensor]:
        """The product with B·(B + ρI)⁻¹."""

    def _corrected(self, model: Tensor, s: Tensor, y: Tensor) -> Tensor:
        """The model after seeing that the step s changed the gradient by y."""
        return model

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> SplittingState:
        guess = oracle.gradient(x).norm() / (1 + x.norm())
        scale = torch.where(alpha["calibrated"] | (guess == 0), 1.0, guess)
        zero, model = torch.zeros_like(x), self._first_model(alpha, oracle.problem, scale)
        return SplittingState(x, x / alpha.get("scale", 1), zero, zero, zero, model, slack(oracle.loss(x)))

    def step(self, alpha: Alpha, oracle: Oracle, state: SplittingState, eta: None) -> SplittingState:
        problem, x, model, unit = oracle.problem, state.x, state.model, alpha.get("scale", 1)
        u, gradient = x / unit, unit * oracle.gradient(x)

        def prox(point: Tensor, step: Tensor) -> Tensor:
            """From scaled coordinates to the problem's own."""
            return oracle.prox(unit * point, unit * unit * step)

        mean = self._trace(alpha, model) / len(x)
        # The best ρ varies between instances; it follows the sizes of the dual and the primal variable.
        sizes = (state.dual.norm() / (state.trial.norm() * mean)).log().nan_to_num(0, 0, 0)
        sizes = sizes.clamp(-_MOST_LOG_BALANCE, _MOST_LOG_BALANCE)
        rho = mean * (alpha["rho"] + alpha["balance"] * sizes).exp()
        before, damp = state.trial + state.dual / rho, self._damping(alpha, problem, model, rho)
        z = douglas_rachford(
            lambda *at: prox(*at) / unit, u, gradient, before, rho, 2 * alpha["relax"].sigmoid(), damp, self.sweeps
        )

        change = z - before
        mixed = z + _anderson_weight(alpha, change, state.last_change) * (z - state.last_z)
        trial = prox(mixed, 1 / rho)

        s, y = trial / unit - u, unit * oracle.gradient(trial) - gradient
        finite = (oracle.objective(trial) + y.sum()).abs() < torch.inf
        best, better = keep_better(oracle, trial, x, finite, state.noise)
        curvature = self._along(alpha, problem, model, s)
        promised = dot(gradient, s) + curvature / 2 + oracle.penalty(trial) - oracle.penalty(x)
        overshot = ~better & (promised < -state.noise)
        ratio = (dot(s, y) / curvature).nan_to_num(1, 1, 1).clamp(*_RESCALING)
        factor = torch.where(overshot, ratio.clamp_min(_AFTER_OVERSHOOT), ratio ** alpha["rescale"].sigmoid())
        return SplittingState(
            best,
            torch.where(finite, trial / unit, u),
            torch.where(finite, rho * (mixed - trial / unit), 0.0),
            z,
            torch.where(better, change, 0.0),
            self._corrected(model * torch.where(finite, factor, _AFTER_FAILURE), s, y),
            state.noise,
        )


@dataclass(frozen=True)
class ProximalSplitting(_Splitting):
    """x ← about argmin_u ∇f(x)ᵀ(u − x) + ½(u − x)ᵀB(u − x) + h(u), for a loss f with a penalty h.

    B is the class's mean curvature, diagonal in `basis`, times a scale that each run adapts. The minimum is sought by
    so many `sweeps` of Douglas-Rachford splitting (Lions and Mercier, 1979), which go on from the last step's. Anderson
    mixing extrapolates, and x moves only if the objective falls. Learned are the splitting's ρ (`rho`, and `balance`
    for how it follows the size of the dual), its `relax`ation, the ridge of the `mixing`, and how quickly B `rescale`s.
    """

    basis: Basis = field(default_factory=Dense)
    sweeps: int = 12

    def _first_model(self, alpha: Alpha, problem: Problem, scale: Tensor) -> Tensor:
        return scale

    def _trace(self, alpha: Alpha, model: Tensor) -> Tensor:
        return model * alpha["curvature"].sum()

    def _along(self, alpha: Alpha, problem: Problem, model: Tensor, s: Tensor) -> Tensor:
        return model * dot(alpha["curvature"], self.basis.rotated(alpha, problem, s).square())

    def _damping(self, alpha: Alpha, problem: Problem, model: Tensor, rho: Tensor) -> Callable[[Tensor], Tensor]:
        # The argument vanishes at the solution, so single precision costs no accuracy there and is far faster.
        factors = (alpha["curvature"] / (alpha["curvature"] + rho / model)).float()
        single: Alpha = {key: alpha[key].float() for key in self.basis.tensors}

        def damp(v: Tensor) -> Tensor:
            coefficients = self.basis.rotated(single, problem, v.float())
            return self.basis.unrotated(single, problem, factors * coefficients).to(v.dtype)

        return damp


@dataclass(frozen=True)
class ProximalNewton(_Splitting):
    """`ProximalSplitting`, where each run refines its own dense B: B ← B + yyᵀ/sᵀy − BssᵀB/sᵀBs.

    s is the last move, and y the change of the gradient. It takes the fewest steps, but each costs a d × d inverse.
    The same parameters are learned. Reference: Lee, Sun and Saunders, arXiv 1206.1623.
    """

    basis: Basis = field(default_factory=Dense)
    sweeps: int = 32

    def prior(self, problem: Problem) -> Alpha:
        require_dense(problem)
        return super().prior(problem)

    def _first_model(self, alpha: Alpha, problem: Problem, scale: Tensor) -> Tensor:
        directions = self.basis.rotated(alpha, problem, torch.eye(problem.dimension, dtype=scale.dtype))
        return scale * self.basis.unrotated(alpha, problem, alpha["curvature"] * directions)

    def _trace(self, alpha: Alpha, model: Tensor) -> Tensor:
        return model.diagonal().sum()

    def _along(self, alpha: Alpha, problem: Problem, model: Tensor, s: Tensor) -> Tensor:
        return dot(s, s @ model)

    def _damping(self, alpha: Alpha, problem: Problem, model: Tensor, rho: Tensor) -> Callable[[Tensor], Tensor]:
        matrix = dense_damping(model, rho)
        return lambda v: v @ matrix

    def _corrected(self, model: Tensor, s: Tensor, y: Tensor) -> Tensor:
        expected = s @ model
        curvature, sy = dot(s, expected), dot(s, y)
        usable = (sy > 1e-6 * s.norm() * y.norm()) & (curvature > 1e-6 * s.norm() * expected.norm())
        pair = torch.where(usable, torch.stack([y * sy.rsqrt(), expected * curvature.rsqrt()]), 0.0)
        return model + pair.T @ torch.stack([pair[0], -pair[1]])
