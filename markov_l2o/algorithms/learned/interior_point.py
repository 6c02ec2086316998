"""The learned algorithm for any smooth loss under linear constraints."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.algorithm import Algorithm, Alpha
from ...interface.oracle import Oracle, slack
from ...interface.problem import Problem
from ..bases import require_dense
from ..classical.admm import loss_scale, row_weights
from ..parameters import normal
from ..secants import dot

_PRIMAL_RIDGE, _DUAL_RIDGE, _ROUNDING = 1e-9, 1e-8, 1e3
"""Proximal terms keep the system definite, whatever is singular or redundant, and do not move the solution. The
diagonal also grows by so many units of its own rounding."""

_MOST_EXCESS = 0.9
"""A step is taken if the loss exceeds its linear model by at most this share of the curvature term. For a quadratic
loss it never exceeds a half."""

_TRUST_FACTOR, _RIDGE_GROWTH, _RIDGE_DECAY = 4, 100, 3
"""After a rejected step, `trust` falls by the first factor, and otherwise it grows by it. The ridge grows where the
factorisation fails, and otherwise decays."""
SITES = {"slack": (0.0, 1.0), "price": (0.0, 1.5), "power": (1.0, 0.3), "closeness": (5.0, 1.5)}
"""The mean and the deviation of each parameter under the prior."""


class Interior(NamedTuple):
    """`slacks` and `multipliers` have a row for the upper limits and one for the lower.

    `equalities` are the multipliers of those rows whose two limits are equal.
    `trust` is the longest share of a Newton step that may be tried, and `ridge` the weight of the proximal term.
    """

    x: Tensor
    dual: Tensor
    infeasibility: Tensor
    ray: Tensor
    slacks: Tensor
    multipliers: Tensor
    equalities: Tensor
    scale: Tensor
    trust: Tensor
    ridge: Tensor

    @classmethod
    def blank(cls, x: Tensor, rows: int) -> "Interior":
        """Zeros of the right shapes."""
        n = len(x)
        return cls(*(x.new_zeros(shape) for shape in (n, rows, rows, n, (2, rows), (2, rows), rows, (), (), ())))


class _Sides(NamedTuple):
    """Rows of unit length: the room to each limit, which limits are inequalities, and which rows are equalities."""

    unit: Tensor
    matrix: Tensor
    room: Tensor
    is_open: Tensor
    is_equality: Tensor

    @classmethod
    def at(cls, oracle: Oracle, x: Tensor) -> "_Sides":
        matrix, lower, upper = oracle.constraints
        unit, values = row_weights(matrix).sqrt(), matrix @ x
        room = unit * torch.stack([upper - values, values - lower])
        is_open = (torch.stack([upper, lower]).abs() < torch.inf) & (lower != upper)
        return cls(unit, unit[:, None] * matrix, room.nan_to_num(0, 0, 0), is_open, lower == upper)


def _longest(values: Tensor, changes: Tensor) -> Tensor:
    """The longest step at which no value is negative."""
    return torch.where(changes < 0, -values / changes, torch.inf).min()


@dataclass(frozen=True)
class InteriorPoint(Algorithm):
    """Mehrotra's predictor-corrector method, with proximal terms as in Pougkakiotis and Gondzio (arXiv 1904.10369).

    A step takes the Hessian H, factorises H + σI + Aᵀ·W·A, where W holds each limit's multiplier over its slack, and
    solves twice. It is shortened if the loss rises much faster than its quadratic model. The first slacks and
    multipliers (the sites `slack` and `price`), the `power` in the centring rule, and the `closeness` of a step to the
    limits are learned.
    """

    def prior(self, problem: Problem) -> Alpha:
        require_dense(problem)
        return {name: normal(name, *moments) for name, moments in SITES.items()}

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Interior:
        sides, gradient = _Sides.at(oracle, x), oracle.gradient(x)
        scale = loss_scale(oracle.hessian(x), gradient, x)
        size = alpha["slack"].exp() * ((-sides.room).max().clamp_min(0) + gradient.abs().max() / scale / 4 + 0.1)
        slacks = torch.where(sides.is_open, sides.room.clamp_min(size), 1.0)
        multipliers = sides.is_open * alpha["price"].exp() * scale * size**2 / slacks
        none = torch.zeros_like(sides.unit)
        dual, one = sides.unit * (multipliers[0] - multipliers[1]), torch.ones_like(scale)
        return Interior(x, dual, none, torch.zeros_like(x), slacks, multipliers, none, scale, one, _PRIMAL_RIDGE * one)

    def step(self, alpha: Alpha, oracle: Oracle, state: Interior, eta: None) -> Interior:
        x, slacks, multipliers, eps = state.x, state.slacks, state.multipliers, torch.finfo(state.x.dtype).eps
        sides, gradient, softness = _Sides.at(oracle, x), oracle.gradient(x), max(_DUAL_RIDGE, eps**0.6) / state.scale
        matrix, signs = sides.matrix, torch.tensor([[-1.0], [1.0]], dtype=x.dtype)
        inverse_slacks, stiffness = sides.is_open / (slacks + softness * multipliers), sides.is_equality / softness
        system = oracle.hessian(x) + (matrix.T * ((multipliers * inverse_slacks).sum(0) + stiffness)) @ matrix
        system = system + (state.ridge * state.scale + _ROUNDING * eps * system.diagonal().abs()).diag_embed()
        factor, failed = torch.linalg.cholesky_ex(system, upper=True)

        def newton(products: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            """The changes of x, the slacks and all multipliers that aim at slack·multiplier = `products`."""
            rise, pull = (products - multipliers * sides.room) * inverse_slacks, stiffness * sides.room[1]
            force = gradient + (state.equalities + pull - (signs * (multipliers + rise)).sum(0)) @ matrix
            move = -torch.cholesky_solve(force[:, None], factor, upper=True)[:, 0]
            along = matrix @ move
            rise = rise - multipliers * inverse_slacks * signs * along
            widening = sides.is_open * (sides.room + signs * along - slacks + softness * rise)
            return move, widening, rise, pull + stiffness * along

        _, widening, rise, _ = newton(torch.zeros_like(slacks))
        reach = torch.minimum(_longest(slacks, widening), _longest(multipliers, rise)).clamp_max(1)
        gap, count = (slacks * multipliers).sum(), sides.is_open.sum().clamp_min(1)
        share = (((slacks + reach * widening) * (multipliers + reach * rise)).sum() / gap).nan_to_num(0).clamp(0, 1)
        move, widening, rise, pull = newton(share ** alpha["power"].exp() * gap / count - reach * widening * rise)
        reach = alpha["closeness"].sigmoid() * torch.minimum(_longest(slacks, widening), _longest(multipliers, rise))
        length = torch.minimum(reach, state.trust)

        trial = x + length * move
        excess = oracle.loss(trial) - oracle.loss(x) - length * dot(gradient, move)
        allowed = _MOST_EXCESS * length * dot(move, move @ system) + slack(oracle.loss(x)) + slack(oracle.loss(trial))
        accepted = (failed == 0) & (excess <= allowed) & (oracle.gradient(trial).sum().abs() < torch.inf)
        before, changes = (slacks, multipliers, state.equalities), (widening, rise, pull)
        slacks, multipliers, equalities = (
            torch.where(accepted, old + length * change, old) for old, change in zip(before, changes, strict=True)
        )
        trust = torch.where(accepted, (_TRUST_FACTOR * state.trust).clamp_max(1), length / _TRUST_FACTOR)
        return Interior(
            oracle.choose(accepted, trial, x),
            sides.unit * (multipliers[0] - multipliers[1] + equalities),
            (sides.unit * (rise[0] - rise[1] + pull)).nan_to_num(0, 0, 0),
            move.nan_to_num(0, 0, 0),
            slacks,
            multipliers,
            equalities,
            state.scale,
            torch.where(failed != 0, state.trust, trust),
            torch.where(
                failed != 0, _RIDGE_GROWTH * state.ridge, (state.ridge / _RIDGE_DECAY).clamp_min(_PRIMAL_RIDGE)
            ),
        )
