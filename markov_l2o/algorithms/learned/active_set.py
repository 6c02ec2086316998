"""The learned algorithm for quadratic programs whose matrices are the same in every instance."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.algorithm import Algorithm, Alpha, Examples
from ...interface.oracle import Oracle
from ...interface.problem import Problem
from ...utils import trees
from ...utils.precision import Promote
from ..bases import DENSE_LIMIT
from ..parameters import normal
from ..secants import dot
from . import interior_point
from .interior_point import Interior, InteriorPoint

_MOST_ROWS, _EXAMPLES, _SAME = 4 * DENSE_LIMIT, 8, 1e-9
_RANK = 1e-12
"""Directions whose singular values are below this share of the largest count as absent."""

_PATIENCE, _OVERFLOW, _MOST_FOR_INTERIOR = 3, 4, 200
"""A run hands over after so many sweeps for each row that it can hold, where a sweep with too many rows counts so
many times. Above so many unknowns, factorising would send the whole solver to torch."""

_RUNAWAY = 1e3
"""A step so many times the size of the violations shows dependent rows, and is offered as a proof of infeasibility."""


def reduction(problem: Problem, examples: Examples) -> Alpha:
    """The linear maps from the gradient, the equalities and the multipliers of the other rows to x and the dual.

    There are none unless the examples share one Hessian, which is positive definite along the equalities, and one A.
    """
    n, count = problem.dimension, min(len(examples.start), _EXAMPLES)
    with Promote(problem.dtype):
        systems = [
            Oracle(problem, trees.take(examples.theta, i)).constraints for i in range(min(len(examples.start), 64))
        ]
    matrix = systems[0].matrix.double()
    if (
        n > DENSE_LIMIT
        or len(matrix) > _MOST_ROWS
        or not all(torch.equal(s.matrix, systems[0].matrix) for s in systems)
    ):
        return {}
    # A quadratic has the same differences at any length, and long ones round less.
    start = examples.start[:count, None]
    length = 2 ** (1e3 * (1 + start.abs().max() + examples.end.abs().median())).log2().ceil()
    here, moves = examples.gradients(start), (examples.end - examples.start)[:count, None].clamp(-length, length)
    hessian = ((examples.gradients(start[:1] + length * torch.eye(n)) - here[:1])[0] / length).double()
    probes = torch.cat([moves, length * torch.randn_like(moves), torch.randn_like(moves)], 1)
    error = examples.gradients(start + probes) - here - probes @ hessian.to(probes.dtype)
    size = here.norm(dim=2) + probes.norm(dim=2) * hessian.norm()
    if not (error.norm(dim=2) <= max(_SAME, 1e2 * torch.finfo(problem.dtype).eps) * size).all():
        return {}

    is_equality = torch.stack([system.lower == system.upper for system in systems]).all(0)
    equal, other = matrix[is_equality], matrix[~is_equality]
    lengths = equal.norm(dim=1).where(equal.any(1), 1.0)
    left, values, right = torch.linalg.svd(equal / lengths[:, None])
    rank = int((values > _RANK * values[:1].sum()).sum())
    lift, free = right[:rank].T / values[:rank] @ left[:, :rank].T / lengths, right[rank:].T  # E⁺, and E's null space.
    hessian = (hessian + hessian.T) / 2
    unit = (free.T @ hessian @ free).diagonal().rsqrt().nan_to_num(0, 0, 0)
    curvatures, directions = torch.linalg.eigh((free * unit).T @ hessian @ (free * unit))
    if (curvatures <= 1e2 * _RANK).any():
        return {}
    root = free * unit @ directions * curvatures.rsqrt()
    # x and the equalities' multipliers respond to a force f on x, and to the equalities' residual.
    response = -root @ root.T
    force = torch.cat([response, -(torch.eye(n) + response @ hessian) @ lift], 1)
    shift = (lift + response @ hessian @ lift).T
    coupling = other @ root
    scale = coupling.norm(dim=1)
    scale = 1 / scale.where(scale > 1e2 * _RANK * other.norm(dim=1) * root.norm(), 1.0)
    coupling = torch.nn.functional.pad(coupling * scale[:, None], (0, 0, 0, 1))  # The last row fills empty places.
    unmet = torch.diag(1 / lengths**2) @ (torch.eye(len(equal)) - equal @ lift) if rank < len(equal) else None
    return {
        "equalities": is_equality.nonzero()[:, 0],
        "others": (~is_equality).nonzero()[:, 0],
        "row_scale": scale,
        "from_gradient": force,
        "from_equalities": torch.cat([shift, -shift @ hessian @ lift], 1),
        "from_multipliers": scale[:, None] * other @ force,
        "coupling": coupling @ coupling.T,
    } | ({} if unmet is None else {"unmet": unmet.T})


class Guarded(NamedTuple):
    """Once it has `handed_over`, `interior` goes on in place of `working`. It `has_begun` one step later."""

    x: Tensor
    dual: Tensor
    infeasibility: Tensor
    working: "Working"
    interior: Interior | tuple[()]
    strain: Tensor
    handed_over: Tensor
    has_begun: Tensor


class Working(NamedTuple):
    """`multipliers` and the distances `above` the upper and `below` the lower limits are those of the inequalities,
    scaled. `free` holds x and the equalities' multipliers when all those are 0."""

    x: Tensor
    dual: Tensor
    infeasibility: Tensor
    multipliers: Tensor
    above: Tensor
    below: Tensor
    free: Tensor
    contradiction: Tensor
    may_add: Tensor
    offset: Tensor


def _padded(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values, (0, 1))


def _in_order(alpha: Alpha, equalities: Tensor, others: Tensor) -> Tensor:
    return torch.cat([equalities, others])[torch.cat([alpha["equalities"], alpha["others"]]).argsort()]


@dataclass(frozen=True)
class ActiveSet(Algorithm):
    """Newton steps on the dual of a quadratic program, in at most `size` rows at a time.

    Calibration eliminates x and the equalities once for the whole class. It remains to maximise a concave quadratic
    with the matrix M = A·H⁻¹·Aᵀ in the multipliers y of the inequalities, each of a fixed sign. A sweep takes the rows
    with y ≠ 0, and those whose violation is at least a learned share of the worst. It solves (M + εI)·s = violation on
    them, for a learned ε. It then either sets to zero the multipliers that would change sign, or goes only as far as
    the first does, whichever raises the dual more. If there are more rows than `size`, they take turns. A step
    is so many `sweeps`, after which x is worked out and checked. A run that takes very long, as one far outside the
    class may, hands over to `InteriorPoint`, for up to 200 unknowns.

    It has no use for a warm start. See Hintermüller, Ito and Kunisch, SIAM Journal on Optimization 13 (2002).
    """

    size: int = 24
    sweeps: int = 2

    def prior(self, problem: Problem) -> Alpha:
        return {"share": normal("share", -1.0, 1.5), "ridge": normal("ridge", -20.0, 2.0)}

    def calibrate(self, problem: Problem, examples: Examples) -> Alpha:
        if not (maps := reduction(problem, examples)):
            raise ValueError(
                "ActiveSet needs a quadratic loss with a unique minimum along the equalities, and the same Hessian and "
                "A in every instance; use InteriorPoint, or let ml.learn choose"
            )
        return maps

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Guarded:
        working, no = self._first(alpha, oracle, x), torch.tensor(False)
        interior = Interior.blank(x, len(working.dual)) if len(x) <= _MOST_FOR_INTERIOR and "coupling" in alpha else ()
        return Guarded(*working[:3], working, interior, torch.tensor(0), no, no)

    def step(self, alpha: Alpha, oracle: Oracle, state: Guarded, eta: None) -> Guarded:
        working, handed_over = self._sweeps(alpha, state.working), state.handed_over
        if not state.interior:
            return state._replace(x=working.x, dual=working.dual, infeasibility=working.infeasibility, working=working)
        method, asked = InteriorPoint(), oracle.when(handed_over)
        settings = {name: torch.tensor(centre) for name, (centre, _) in interior_point.SITES.items()}
        first = method.init(settings, asked, state.x)
        interior = method.step(settings, asked, trees.choose(state.has_begun, state.interior, first), None)
        x, dual, proof = trees.choose(handed_over, interior[:3], working[:3])
        strain = state.strain + self.sweeps * torch.where(working.offset > 0, _OVERFLOW, 1)
        gives_up = handed_over | (strain > _PATIENCE * (self.size + 8))
        return Guarded(
            x, dual, proof, working, trees.choose(handed_over, interior, state.interior), strain, gives_up, handed_over
        )

    def _first(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Working:
        matrix, lower, upper = oracle.constraints
        if "coupling" not in alpha:  # Before calibration it can only stand still.
            none, rows = x.new_zeros(0), torch.zeros_like(lower)
            return Working(x, rows, rows, none, none, none, none, none, torch.tensor(True), torch.tensor(0))
        equalities, others, scale, start = alpha["equalities"], alpha["others"], alpha["row_scale"], oracle.start
        missing = lower[equalities] - matrix[equalities] @ start
        free = oracle.gradient(start) @ alpha["from_gradient"] + missing @ alpha["from_equalities"]
        free = free + torch.cat([start, torch.zeros_like(missing)])
        values, zero = matrix[others] @ free[: len(x)], torch.zeros_like(scale)
        unmet = -missing @ alpha["unmet"] if "unmet" in alpha else torch.zeros_like(missing)
        proof = _in_order(alpha, unmet, zero)
        above, below = scale * (values - upper[others]), scale * (lower[others] - values)
        dual = _in_order(alpha, free[len(x) :], zero)
        return Working(
            free[: len(x)], dual, proof, zero, above, below, free, proof, torch.tensor(True), torch.tensor(0)
        )

    def _sweeps(self, alpha: Alpha, state: Working) -> Working:
        if "coupling" not in alpha:
            return state._replace(x=state.x + 0 * (alpha["share"] + alpha["ridge"]))
        if not len(state.multipliers):
            return state
        n, runaway = len(state.x), torch.zeros_like(state.multipliers)
        for _ in range(self.sweeps):
            before, (state, runs_away) = state.multipliers, self._sweep(alpha, state)
            runaway = torch.where(runs_away, state.multipliers - before, runaway)
        reached, scale = state.free + state.multipliers @ alpha["from_multipliers"], alpha["row_scale"]
        proof = _in_order(alpha, runaway @ alpha["from_multipliers"][:, n:], scale * runaway)
        dual = _in_order(alpha, reached[n:], scale * state.multipliers)
        return state._replace(x=reached[:n], dual=dual, infeasibility=proof + state.contradiction)

    def _sweep(self, alpha: Alpha, state: Working) -> tuple[Working, Tensor]:
        """One Newton step in the multipliers, and whether it was a runaway."""
        y, m = state.multipliers, len(state.multipliers)
        violation = torch.where(y == 0, torch.maximum(state.above, state.below), 0.0)
        joins = (violation > alpha["share"].sigmoid() * violation.max()) & state.may_add
        rows, overflows = self._places((y != 0) | joins, state.offset)
        is_upper = (y > 0) | ((y == 0) & (state.above > state.below))
        slope = _padded(torch.where(is_upper, state.above, -state.below))[rows]
        sign, now = _padded(torch.where(is_upper, 1.0, -1.0))[rows].to(y.dtype), _padded(y)[rows]
        block = alpha["coupling"][rows[:, None], rows]

        ridge = alpha["ridge"].exp().clamp_min(50 * torch.finfo(y.dtype).eps)
        factor = torch.linalg.cholesky_ex(block + ridge * torch.eye(len(rows), dtype=y.dtype), upper=True).L
        newton = torch.cholesky_solve(slope[:, None], factor, upper=True)[:, 0]
        crosses = (now + newton) * sign < 0
        clipped, direction = torch.where(crosses, -now, newton), torch.where(crosses & (now == 0), 0.0, newton)
        room = torch.where(crosses & (now != 0), -now / newton, torch.inf)
        rise, bend = dot(slope, direction), dot(direction, direction @ block) + ridge * dot(direction, direction)
        length = torch.minimum((rise / bend).nan_to_num(0, 0, 0), room.min())
        takes_all = dot(clipped, slope - clipped @ block / 2) >= length * (rise - length * bend / 2)
        move = torch.where(takes_all, clipped, torch.where(room <= length, -now, length * direction))

        change = y.new_zeros(m + 1).index_put((rows,), move)
        pull, y = (change @ alpha["coupling"])[:m], y + change[:m]
        following = state._replace(
            multipliers=y,
            above=state.above - pull,
            below=state.below + pull,
            may_add=takes_all | ~crosses.any(),
            offset=torch.where(overflows, state.offset + len(rows) // 2 + 1, 0),
        )
        return following, move.abs().max() > _RUNAWAY * slope.abs().max()

    def _places(self, chosen: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """The numbers of the chosen rows, filled up with that of the extra row, and whether some had to be left out."""
        size, ranks = min(self.size, len(chosen)), chosen.long().cumsum(0)
        count = ranks[-1]
        first = (offset % count.clamp_min(1)) * (count > size)
        places = torch.where(ranks > first, ranks - 1 - first, ranks - 1 - first + count)
        places = torch.where(chosen & (places < size), places, size)
        rows = torch.full((size + 1,), len(chosen)).index_put((places,), torch.arange(len(chosen)))
        return rows[:size], count > size
