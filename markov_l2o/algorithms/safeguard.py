"""True convergence for any algorithm."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import trees
from ..algorithm import Algorithm, Alpha, Wrapper, as_algorithm
from ..oracle import Oracle, slack
from .secants import dot

_RANGE = 1e12


class Progress(NamedTuple):
    """The loss at the start; the loss and the residual at the last sign of progress; and the steps since."""

    first_loss: Tensor
    loss: Tensor
    residual: Tensor
    idle: Tensor


class State(NamedTuple):
    """`rate` is the fallback's next step size, which is 0 before its first step, and `first_rate` was its first."""

    x: Tensor
    inner: Any
    best: Tensor
    progress: Progress
    age: Tensor
    handed_over: Tensor
    rate: Tensor
    first_rate: Tensor


@dataclass(frozen=True, eq=False)
class Safeguard(Wrapper):
    """Run `inner`, an algorithm or a solver, and hand over for good to proximal gradient, from the best point, if
    it leaves the finite numbers, makes no progress for `patience` steps, or has had `after` steps (default `t_max`).

    Progress is a fall of a tenth in the residual, or of a thousandth of the loss's whole decrease. The stopping rule
    computes both anyway. Proximal gradient backtracks from Barzilai-Borwein steps, so its moves meet A_desc and A_rerr.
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

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> State:
        observer, zero = oracle.observer(), x.new_zeros(())
        inner = trees.cast(self.inner.init(alpha, oracle, x), x.dtype)
        progress = Progress(observer.loss(x), observer.objective(x), oracle.problem.rule.residual(observer, x), zero)
        return State(
            oracle.choose(_finite(observer, inner.x), inner.x, x), inner, x, progress, zero, zero > 0, zero, zero
        )

    def step(self, alpha: Alpha, oracle: Oracle, state: State, eta: Any) -> State:
        observer, trusted = oracle.observer(), ~state.handed_over
        stepped, rate, first_rate = _proximal_gradient(oracle.when(state.handed_over), state)
        proposal = trees.cast(self.inner.step(alpha, oracle.when(trusted), state.inner, eta), state.x.dtype)
        loss, residual = observer.objective(proposal.x), oracle.problem.rule.residual(observer, proposal.x)
        taken = trusted & _finite(observer, proposal.x)
        improved = taken & (loss < observer.objective(state.best))
        best = oracle.choose(trusted, oracle.choose(improved, proposal.x, state.best), stepped)

        last = state.progress
        moved_on = (residual < 0.9 * last.residual) | (last.loss - loss > 1e-3 * (last.first_loss - loss).abs())
        marked = Progress(last.first_loss, loss.minimum(last.loss), residual.minimum(last.residual), 0 * last.idle)
        progress = trees.choose(moved_on, marked, last._replace(idle=last.idle + 1))
        expired = (progress.idle >= self.patience) | (state.age + 1 >= (self.after or oracle.problem.t_max))
        return State(
            oracle.choose(taken, proposal.x, best),
            trees.apply(lambda new, old: oracle.choose(taken, new, old), proposal, state.inner),
            best,
            progress,
            state.age + 1,
            ~taken | expired,
            torch.where(trusted, 0.0, rate),
            first_rate,
        )


def _finite(oracle: Oracle, x: Tensor) -> Tensor:
    return (oracle.loss(x) + x.sum()).abs() < torch.inf


def _proximal_gradient(oracle: Oracle, state: State) -> tuple[Tensor, Tensor, Tensor]:
    x, gradient = state.best, oracle.gradient(state.best)
    guess = ((1 + x.norm()) / gradient.norm()).nan_to_num(1, 1, 1)
    rate, first = torch.where(state.rate > 0, state.rate, guess), torch.where(state.rate > 0, state.first_rate, guess)
    trial = oracle.prox(x - rate * gradient, rate)
    s, y, before = trial - x, oracle.gradient(trial) - gradient, oracle.objective(x)
    accepted = _finite(oracle, trial) & (
        oracle.objective(trial) <= before - 1e-4 * dot(s, s) / rate + slack(before) / 2
    )
    secant = torch.where(dot(s, y) > 0, dot(s, y) / dot(y, y), 4 * rate).clamp(first / _RANGE, first * _RANGE)
    return oracle.choose(accepted, trial, x), torch.where(accepted, secant, rate / 4), first
