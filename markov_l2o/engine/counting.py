"""The most oracle calls that a run can make, which a certificate about calls needs."""

import copy
import dataclasses
from functools import partial
from typing import Any

from torch import Tensor

from ..interface import penalties, stop
from ..interface.instances import Theta
from ..interface.oracle import Oracle
from ..interface.problem import Problem
from ..utils import trees
from ..utils.isolation import plain_torch, seeded
from ..utils.precision import CPU
from .capture import Uncapturable, capture
from .gradients import Derivatives
from .transition import Carry, Layout, Transition


def call_limit(transition: Transition, layout: Layout, captured: bool) -> int | None:
    """None if Python's control flow decides the calls, or the algorithm reaches the loss where they are not counted.

    If the algorithm can be captured, it asks about the same points at every step, whatever the numbers. Those that it
    has paid for at the start and again after every step are free, by induction.
    """
    if not captured and not _algorithm_can_be_captured(transition, layout):
        return None
    squares = transition.problem.squares
    loss = transition.problem.loss if squares is None else squares.residuals
    evaluations: list[None] = []

    def counted(x: Any, theta: Theta) -> Tensor:
        evaluations.append(None)
        return loss(x, theta)

    def paid_for(carry: Carry, oracle: Oracle) -> dict[int, int]:
        leaves = trees.leaves(carry.state)
        return {position: oracle.memo.at(leaves[position]).surely_paid for position in carry.memory}

    transition = _with(transition, loss=counted if squares is None else dataclasses.replace(squares, residuals=counted))
    assert squares is None or transition.problem.residual_count  # Finding it out is no evaluation.
    evaluations.clear()
    with plain_torch(), seeded(0), transition.context():
        carry, first = transition.begin(layout.start)
        prepaid, memos = paid_for(carry, first), [first.memo]
        while True:
            after, oracle = dataclasses.replace(transition, prepaid=prepaid).advance(layout.carry, layout.eta)
            memos.append(oracle.memo)
            still = {position: min(paid, prepaid[position]) for position, paid in paid_for(after, oracle).items()}
            if still == prepaid:
                break
            prepaid = still
    if len(evaluations) > sum(memo.evaluations for memo in memos) or any(memo.differentiated for memo in memos):
        return None
    return first.memo.most_calls + max(oracle.memo.most_calls, 1) * transition.problem.t_max


def _with(transition: Transition, **changes: Any) -> Transition:
    problem: Problem = copy.copy(transition.problem)
    vars(problem).update(changes)
    return dataclasses.replace(transition, problem=problem, derivatives=Derivatives())


def _algorithm_can_be_captured(transition: Transition, layout: Layout) -> bool:
    """Try it on a plain problem of the same kind, in case the obstacle is in the problem's own functions."""
    problem = transition.problem
    transition = _with(
        transition,
        loss=lambda x, theta: sum(part.square().sum() for part in trees.leaves(x)),
        start=problem.unflatten(layout.carry.state.x),
        penalty=problem.penalty and penalties.l1(1.0),
        rule=stop.loss_below(0.0),
        optimum=problem.optimum and 0.0,
        smoothness=problem.smoothness and 1.0,
    )
    try:
        capture(partial(layout.begin, transition, CPU), trees.leaves(layout.start))
        capture(partial(layout.step, transition, CPU), trees.leaves((layout.carry, layout.eta)))
    except Uncapturable:
        return False
    return True
