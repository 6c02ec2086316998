"""The learned algorithm for quadratic programs whose matrices are the same in every instance."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.algorithm import Algorithm, Alpha
from ...interface.examples import Examples
from ...interface.oracle import Oracle
from ...interface.problem import Problem
from ...utils import trees
from ..parameters import normal
from ..secants import dot
from . import interior_point
from .elimination import reduction
from .interior_point import Interior, InteriorPoint

_PATIENCE, _OVERFLOW, _MOST_FOR_INTERIOR = 3, 4, 200
"""A run hands over after so many sweeps for each row that it can hold, where a sweep with too many rows counts so
many times. Above so many unknowns, factorising would send the whole solver to torch."""

_RUNAWAY = 1e3
"""A step so many times the size of the violations shows dependent rows, and is offered as a proof of infeasibility."""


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


class ActiveSetState(NamedTuple):
    """Once it has `handed_over`, `interior` goes on in place of `working`. It `has_begun` one step later.

    `strain` counts the sweeps so far, and so tells when to hand over.
    """

    x: Tensor
    dual: Tensor
    infeasibility: Tensor
    working: Working
    interior: Interior | tuple[()]
    strain: Tensor
    handed_over: Tensor
    has_begun: Tensor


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

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> ActiveSetState:
        working, no = self._first(alpha, oracle, x), torch.tensor(False)
        interior = Interior.blank(x, len(working.dual)) if len(x) <= _MOST_FOR_INTERIOR and "coupling" in alpha else ()
        return ActiveSetState(*working[:3], working, interior, torch.tensor(0), no, no)

    def step(self, alpha: Alpha, oracle: Oracle, state: ActiveSetState, eta: None) -> ActiveSetState:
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
        return ActiveSetState(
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
