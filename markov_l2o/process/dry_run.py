"""A few steps on one instance, which catch mistakes before any long work and tell how to batch the rest."""

import dataclasses
import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from .. import trees
from ..algorithm import Alpha
from ..errors import MistakeError, blaming
from ..instances import Theta
from ..isolation import seeded
from ..oracle import Oracle
from ..precision import Promote
from ..problem import Problem
from .transition import Carry, Transition


class Findings(NamedTuple):
    """`promoted`: users' code needs its tensors cast. `call_limit`: the oracle calls of a run of `t_max` steps."""

    transition: Transition
    carry: Carry
    promoted: bool
    call_limit: int


def dry_run(transition: Transition, alpha: Alpha, eta: Any) -> Findings:
    """Raise only if every example fails: a single bad instance is a failed run, not a mistake."""
    problem, errors = transition.problem, []
    for theta in problem.examples:
        for promoted in (False, True):
            context: AbstractContextManager[Any] = Promote(problem.dtype) if promoted else nullcontext()
            try:
                with seeded(0), torch.no_grad(), context:
                    _check_loss(problem, theta)
                    with blaming(transition.algorithm.label()):
                        theta, alpha, eta = trees.apply(torch.clone, (theta, alpha, eta))
                        return _try_steps(transition, theta, alpha, eta, promoted)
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
    oracle = Oracle(problem, given, vectorised=False)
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


def _try_steps(transition: Transition, theta: Theta, alpha: Alpha, eta: Any, promoted: bool) -> Findings:
    horizon = torch.tensor(transition.problem.t_max)
    transition = dataclasses.replace(transition, remembered=_worth_remembering(transition, theta, alpha, eta))
    counting = dataclasses.replace(transition, detailed=True)
    carry, oracle = counting.begin(horizon, theta, alpha)
    first_calls, step_calls = float(oracle.memo.calls), 1.0
    pure = trees.same(carry, counting.begin(horizon, theta, alpha)[0])
    for _ in range(3):
        inputs = (carry, eta, transition.shared)
        before = trees.apply(torch.clone, inputs)
        after, oracle = counting.advance(carry, eta)
        if not trees.same(before, inputs):
            raise MistakeError("step changes a tensor in place; write `x = x - ...`, not `x -= ...`")
        pure = pure and trees.same(after, counting.advance(carry, eta)[0])
        carry, step_calls = after, max(step_calls, float(oracle.memo.calls))
    if not pure:
        raise MistakeError(
            "init or step gave two answers for one input; draw randomness in noise, keep all in the state"
        )
    call_limit = math.ceil(first_calls + step_calls * transition.problem.t_max)
    return Findings(transition, transition.begin(horizon, theta, alpha)[0], promoted, call_limit)


def _worth_remembering(transition: Transition, theta: Theta, alpha: Alpha, eta: Any) -> dict[int, list[str]]:
    """The points of the state that a step asks about, and x, with what is needed there."""
    carry, first = transition.begin(torch.tensor(1), theta, alpha)
    carry = carry._replace(state=trees.apply(torch.clone, carry.state))
    oracle = dataclasses.replace(transition, detailed=True).advance(carry, eta)[1]
    remembered = {}
    for position, leaf in enumerate(trees.leaves(carry.state)):
        point = oracle.memo.at(leaf)
        names = set(point.known) if point.asked else set()
        if leaf is carry.state.x:
            names |= set(first.memo.at(carry.ledger["x"]).known)
        if names:
            remembered[position] = sorted(names)
    return remembered
