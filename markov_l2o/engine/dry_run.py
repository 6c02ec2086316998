"""A few steps on one instance, which catch mistakes before any long work and tell what a run must carry."""

import dataclasses
import math
from typing import Any

import torch

from ..interface.algorithm import Alpha
from ..interface.instances import Theta
from ..interface.oracle import Oracle
from ..interface.problem import Problem
from ..utils import trees
from ..utils.errors import MistakeError, blaming
from ..utils.isolation import plain_torch, seeded
from ..utils.reach import changed_by
from .gradients import Derivatives, examine
from .randomness import draws_from, uses_entropy
from .transition import Layout, Start, Transition


def dry_run(transition: Transition, alpha: Alpha, eta: Any) -> tuple[Transition, Layout]:
    """Raise only if every example fails: a single bad instance is a failed run, not a mistake."""
    problem, errors = transition.problem, []
    for theta in problem.examples:
        for promoted in (False, True):
            attempt = dataclasses.replace(transition, promoted=promoted)
            try:
                with plain_torch(), seeded(0), attempt.context():
                    attempt = dataclasses.replace(attempt, derivatives=_check_loss(problem, theta))
                    with blaming(transition.algorithm.label()):
                        start = Start.cold(problem, problem.t_max, theta, alpha)
                        return _try_steps(attempt, *trees.apply(torch.clone, (start, eta)))
            except MistakeError as error:
                errors.append(error)
    raise errors[1]


def _check_loss(problem: Problem, theta: Theta) -> Derivatives:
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
    derivatives = examine(problem, given, x) if problem.differentiable else Derivatives()
    oracle = Oracle(problem, given, linearised=derivatives.linearised)
    with blaming(f"the penalty or the stopping rule, at θ with the keys {list(theta)},"):
        oracle.prox(x, 1.0), oracle.objective(x), problem.rule.check(oracle, x)
    return derivatives


def _try_steps(transition: Transition, start: Start, eta: Any) -> tuple[Transition, Layout]:
    algorithm, answers = transition.algorithm, []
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
    reach = transition.reach()
    with seeded(0, reach.generators.values()):
        is_random = draws_from(reach.all_generators, one_step) or (reach.opaque and uses_entropy(one_step))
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
