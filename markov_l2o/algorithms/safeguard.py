"""True convergence for any algorithm."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..interface.algorithm import Algorithm, Alpha, Wrapper, as_algorithm
from ..interface.oracle import Oracle, slack
from ..utils import trees
from .secants import dot
from .trials import ARMIJO

_RANGE = 1e12
"""The fallback's step size stays within this factor of its first, since the proof of convergence needs it bounded."""


class SafeguardState(NamedTuple):
    """`least` is the least log residual so far, and `mark` what it was at the last review of progress.

    `rate` is the fallback's next step size, which is 0 before its first step, and `first_rate` was its first.
    """

    x: Tensor
    inner: Any
    best: Tensor
    least: Tensor
    mark: Tensor
    age: Tensor
    handed_over: Tensor
    rate: Tensor
    first_rate: Tensor


@dataclass(frozen=True, eq=False)
class Safeguard(Wrapper):
    """Run `inner`, an algorithm or a solver, and hand over for good to proximal gradient, from the best point, if
    it leaves the finite numbers, is too slow, or has had `after` steps (by default `t_max`).

    It is too slow if, at the pace of its last `patience` steps, it would miss the tolerance at `t_max`. Watching costs
    no oracle calls, since the stopping rule computes all that is needed. Proximal gradient backtracks from
    Barzilai-Borwein steps, so its moves meet A_desc and A_rerr.
    For a coercive Kurdyka-Łojasiewicz loss with a Lipschitz gradient and a convex penalty, the iterates therefore
    converge to a critical point for every θ (Attouch, Bolte and Svaiter, 2013).
    """

    inner: Algorithm
    patience: int = 50
    after: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "inner", as_algorithm(self.inner))

    def label(self) -> str:
        return f"Safeguard({self.inner.label()})"

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> SafeguardState:
        observer, zero = oracle.observer(), x.new_zeros(())
        inner = trees.cast(self.inner.init(alpha, oracle, x), x.dtype)
        least, first = _log_error(observer, x), oracle.choose(_finite(observer, inner.x), inner.x, x)
        return SafeguardState(first, inner, x, least, least, zero, zero > 0, zero, zero)

    def step(self, alpha: Alpha, oracle: Oracle, state: SafeguardState, eta: Any) -> SafeguardState:
        problem, observer, trusted, age = oracle.problem, oracle.observer(), ~state.handed_over, state.age + 1
        stepped, rate, first_rate = _proximal_gradient(oracle.when(state.handed_over), state)
        proposal = trees.cast(self.inner.step(alpha, oracle.when(trusted), state.inner, eta), state.x.dtype)
        taken = trusted & _finite(observer, proposal.x)
        improved = taken & (observer.objective(proposal.x) < observer.objective(state.best))
        best = oracle.choose(trusted, oracle.choose(improved, proposal.x, state.best), stepped)

        least, review = torch.fmin(state.least, _log_error(observer, proposal.x)), age % self.patience == 0
        needed = 0.0 if problem.rule.is_never else problem.rule.log_distance(least)
        too_slow = (state.mark - least) / self.patience * (problem.t_max - age) <= needed
        return SafeguardState(
            oracle.choose(taken, proposal.x, best),
            trees.apply(lambda new, old: oracle.choose(taken, new, old), proposal, state.inner),
            best,
            least,
            torch.where(review, least, state.mark),
            age,
            ~taken | (review & too_slow) | (age >= (self.after or problem.t_max)),
            torch.where(trusted, 0.0, rate),
            first_rate,
        )


def _log_error(oracle: Oracle, x: Tensor) -> Tensor:
    return oracle.problem.rule.log_error(oracle.check(x)[0])


def _finite(oracle: Oracle, x: Tensor) -> Tensor:
    return (oracle.loss(x) + x.sum()).abs() < torch.inf


def _proximal_gradient(oracle: Oracle, state: SafeguardState) -> tuple[Tensor, Tensor, Tensor]:
    """One trial of the fallback: the new point, the next step size and the first."""
    x, gradient = state.best, oracle.gradient(state.best)
    guess = ((1 + x.norm()) / gradient.norm()).nan_to_num(1, 1, 1)
    rate, first = torch.where(state.rate > 0, state.rate, guess), torch.where(state.rate > 0, state.first_rate, guess)
    trial = oracle.prox(x - rate * gradient, rate)
    s, y, before = trial - x, oracle.gradient(trial) - gradient, oracle.objective(x)
    accepted = _finite(oracle, trial)
    accepted = accepted & (oracle.objective(trial) <= before - ARMIJO * dot(s, s) / rate + slack(before) / 2)
    secant = torch.where(dot(s, y) > 0, dot(s, y) / dot(y, y), 4 * rate).clamp(first / _RANGE, first * _RANGE)
    return oracle.choose(accepted, trial, x), torch.where(accepted, secant, rate / 4), first
