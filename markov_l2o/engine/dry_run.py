"""A few steps on one instance, which catch mistakes before any long work and tell what a run must carry."""

import copy
import dataclasses
import math
from functools import partial
from typing import Any

import torch

from .. import penalties, stop, trees
from ..algorithm import Alpha
from ..errors import MistakeError, blaming
from ..instances import Theta
from ..isolation import global_generators, plain_torch, seeded
from ..oracle import Oracle
from ..precision import CPU
from ..problem import Problem
from ..reach import Reach, changed_by
from .capture import Uncapturable, capture
from .law import draws_from
from .transition import Carry, Layout, Start, Transition


def dry_run(transition: Transition, alpha: Alpha, eta: Any) -> tuple[Transition, Layout]:
    """Raise only if every example fails: a single bad instance is a failed run, not a mistake."""
    problem, errors = transition.problem, []
    for theta in problem.examples:
        for promoted in (False, True):
            attempt = dataclasses.replace(transition, promoted=promoted)
            try:
                with plain_torch(), seeded(0), attempt.context():
                    _check_loss(problem, theta)
                    with blaming(transition.algorithm.label()):
                        start = Start.cold(problem, problem.t_max, theta, alpha)
                        return _try_steps(attempt, *trees.apply(torch.clone, (start, eta)))
            except MistakeError as error:
                errors.append(error)
    raise errors[1]


def _check_loss(problem: Problem, theta: Theta) -> None:
    rows, given = problem.rows, trees.apply(torch.clone, theta)
    for key in rows.keys if rows else ():
        if rows and (key not in theta or theta[key].shape[:1] != (rows.count,)):
            raise MistakeError(f"rows declares that θ[{key!r}] has {rows.count} rows, but it has not")
    with blaming("start"):
        x = problem.initial_point(given).clone()
    with blaming(f"the loss, at θ of shapes { ({key: tuple(value.shape) for key, value in theta.items()}) },"):
        value = problem.value(x, given)
    if not trees.same((x, given), (problem.initial_point(theta), theta)):
        raise MistakeError("the loss changes x or θ in place, or the start is random; draw a random start in theta")
    if not math.isfinite(value):
        raise MistakeError(f"the loss is {float(value)} at the start; choose a start at which it is finite")
    if not all(problem.value(x, given) == value for _ in range(4)):
        raise MistakeError("the loss is random; draw its randomness in theta, and put modules in eval() mode")
    oracle = Oracle(problem, given)
    with blaming(f"the penalty or the stopping rule, at θ with the keys {list(theta)},"):
        oracle.prox(x, 1.0), oracle.objective(x), problem.rule.check(oracle, x)
    if problem.differentiable:
        _check_gradient(oracle, x)


def _check_gradient(oracle: Oracle, start: torch.Tensor) -> None:
    """Part of a loss may be hidden from autograd, and a gradient test would then pass at points that solve nothing."""
    for spread in (1e-1, 1e-3, 1e-6):
        x = start + spread * (1 + start.abs()) * torch.randn_like(start)
        direction = torch.randn_like(x) * (1 + x.abs())
        try:
            slope = float(oracle.gradient(x) @ direction)
            for h in (spread * 10.0**-k for k in range(1, 7)):
                difference = float(oracle.loss(x + h * direction) - oracle.loss(x - h * direction))
                noise = 100 * torch.finfo(x.dtype).eps * abs(float(oracle.loss(x)))
                if not abs(difference - 2 * h * slope) > 0.02 * abs(difference) + noise:
                    return
                if abs(difference) < 1e3 * noise:
                    break
        except Exception:  # The loss need not be defined away from the start.
            return
    raise MistakeError(
        "autograd's gradient disagrees with the loss's differences; "
        "look for .item(), .detach(), torch.tensor([...]) or NumPy applied to x"
    )


def _try_steps(transition: Transition, start: Start, eta: Any) -> tuple[Transition, Layout]:
    problem, algorithm, answers = transition.problem, transition.algorithm, []
    untouched = trees.apply(torch.clone, (start, eta, transition.shared))
    transition = dataclasses.replace(transition, remembered=_worth_remembering(transition, start, eta))

    def one_step() -> None:
        carry = trees.apply(torch.clone, transition.begin(start)[0])
        before = trees.apply(torch.clone, carry)
        answers.append(transition.advance(carry, eta)[0])
        if not trees.same((carry, start, eta, transition.shared), (before, *untouched)):
            raise MistakeError("step changes a tensor in place; write `x = x - ...`, not `x -= ...`")

    if changed := changed_by(one_step, algorithm.init, algorithm.step, ignoring=(Problem,)):
        raise MistakeError(f"init or step changes `{changed[0]}`, which all runs share; keep it in the state")
    own = Reach(algorithm.init, algorithm.step, *problem.functions, ignoring=(Problem,)).generators.values()
    with seeded(0, own):
        is_random = draws_from([*global_generators(), *own], one_step)
    if is_random or not trees.same(answers[0], answers[1]):
        raise MistakeError(
            "the loss, init or step is random, or gave two answers for one input; "
            "draw randomness in theta or in noise, and keep all else in the state"
        )
    return transition, Layout(start, trees.apply(torch.clone, transition.begin(start)[0]), eta)


def _worth_remembering(transition: Transition, start: Start, eta: Any) -> dict[int, list[str]]:
    """The points of the state that a step asks about, and x, with what is needed there."""
    carry, first = transition.begin(start)
    known_at_start = set(first.memo.at(carry.state.x).known)
    carry = trees.apply(torch.clone, carry)
    oracle = dataclasses.replace(transition, detailed=True).advance(carry, eta)[1]
    remembered = {}
    for position, leaf in enumerate(trees.leaves(carry.state)):
        point = oracle.memo.at(leaf)
        names = (set(point.known) if point.asked else set()) | (known_at_start if leaf is carry.state.x else set())
        if names:
            remembered[position] = sorted(names)
    return remembered


def call_limit(transition: Transition, layout: Layout, captured: bool) -> int | None:
    """The most oracle calls that a run can make.

    If the algorithm can be captured, it asks about the same points at every step, whatever the numbers. Those that it
    has paid for at the start and again after every step are free, by induction. Otherwise there is no limit.
    """
    if not captured and not _algorithm_can_be_captured(transition, layout):
        return None

    def paid_for(carry: Carry, oracle: Oracle) -> frozenset[int]:
        leaves = trees.leaves(carry.state)
        return frozenset(position for position in carry.memory if oracle.memo.at(leaves[position]).surely_paid)

    with plain_torch(), seeded(0), transition.context():
        carry, first = transition.begin(layout.start)
        prepaid = paid_for(carry, first)
        while True:
            after, oracle = dataclasses.replace(transition, prepaid=prepaid).advance(layout.carry, layout.eta)
            if prepaid <= (still := paid_for(after, oracle)):
                return first.memo.most_calls + max(oracle.memo.most_calls, 1) * transition.problem.t_max
            prepaid &= still


def _algorithm_can_be_captured(transition: Transition, layout: Layout) -> bool:
    """Try it on a plain problem of the same kind, in case the obstacle is in the problem's own functions."""
    problem, plain = transition.problem, copy.copy(transition.problem)
    start = problem.initial_point(layout.start.theta)
    vars(plain).update(
        loss=lambda x, theta: sum(part.square().sum() for part in trees.leaves(x)),
        start=problem.unflatten(start),
        penalty=problem.penalty and penalties.l1(1.0),
        rule=stop.loss_below(0.0),
        optimum=problem.optimum and 0.0,
        smoothness=problem.smoothness and 1.0,
    )
    transition = dataclasses.replace(transition, problem=plain)
    try:
        capture(partial(layout.begin, transition, CPU), trees.leaves(layout.start))
        capture(partial(layout.step, transition, CPU), trees.leaves((layout.carry, layout.eta)))
    except Uncapturable:
        return False
    return True
