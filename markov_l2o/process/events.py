"""Sets of trajectories, up to step S = min(τ, t_max). They combine with `&`, `|` and `~`.

Below, d_t = ‖x_{t+1} − x_t‖ and v_t is the shortest subgradient at x_t. Steps that leave x where it was are skipped.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from pyro.poutine import Trace
from torch import Tensor

from ..utils.errors import whole_number
from ..utils.help import documented
from .functionals import for_each_run, runs_of
from .runs import Runs

__all__ = ["Event", "bounded", "converged", "descent", "event", "infeasible", "relative_error", "solved", "unbounded"]

RESTS = 30
"""Steps in a row that may leave x in place. In so many, halving a step covers nine orders of magnitude."""


@dataclass(frozen=True)
class Event:
    """A set of trajectories. Called on runs or on a trace, it tells for each run whether it lies inside.

    `keep` lists what the runs must have kept. `needs_descent` tells training that only a run whose loss falls at every
    step is inside. With `counts_proofs`, a run that proved that there is no solution may be inside.
    """

    name: str
    of: Callable[[Runs], Tensor]
    keep: tuple[str, ...] = ()
    needs_descent: bool = False
    counts_proofs: bool = False

    def __call__(self, source: Runs | Trace) -> Tensor:
        return self.of(runs_of(source))

    def scaled(self, runs: Runs) -> Tensor:
        """1 for a run that failed or lies outside the event, and 0 for the others."""
        return (runs.scores_worst(counts_proofs=self.counts_proofs) | ~self.of(runs)).double()

    def __and__(self, other: "Event") -> "Event":
        return self._combined(operator.and_, "&", other)

    def __or__(self, other: "Event") -> "Event":
        return self._combined(operator.or_, "|", other)

    def __invert__(self) -> "Event":
        return Event(f"~{self.name}", lambda runs: ~self.of(runs), self.keep)

    def __bool__(self) -> bool:
        raise TypeError("combine events with &, | and ~, not with `and`, `or` and `not`")

    def _combined(self, join: Callable[[Any, Any], Any], sign: str, other: "Event") -> "Event":
        name = f"({self.name} {sign} {other.name})"
        descends = not join(not self.needs_descent, not other.needs_descent)
        proofs = self.counts_proofs or other.counts_proofs
        return Event(name, lambda runs: join(self.of(runs), other.of(runs)), self.keep + other.keep, descends, proofs)


def event(*, keep: Sequence[str] = ()) -> Callable[[Callable[[Runs], Any]], Event]:
    """Decorate a function of one run that returns True or False. The run is as for `ml.functional`."""

    def decorate(function: Callable[[Runs], Any]) -> Event:
        made = Event(function.__name__, for_each_run(function, torch.bool), ("x", "theta", *keep))
        return documented(made, function.__doc__)

    return decorate


def _condition(name: str, constant: float, holds: Callable[[dict[str, Tensor]], Tensor]) -> Event:
    if not 0 < constant < math.inf:
        raise ValueError(f"the constant of {name} must be positive and finite, not {constant}")
    return Event(f"{name}({constant:g})", lambda runs: holds(runs.stats) & ~runs.diverged)


def descent(a: float) -> Event:
    """A_desc: each move lowers the loss ℓ by at least `a` times its squared length d².

    That is ℓ_{t+1} + a·d_t² ≤ ℓ_t + s at every step, where s is 16 units of rounding in ℓ_t.
    """
    return replace(_condition("descent", a, lambda stats: stats["descent"] >= a), needs_descent=True)


def relative_error(b: float, rests: int = RESTS) -> Event:
    """A_rerr: each move is long enough for the shortest subgradient v that it leads to.

    That is ‖v_{t+1}‖ ≤ b·‖x_{t+1} − x_t‖, and x rests at most `rests` steps in a row unless v is zero.
    """
    rests = whole_number("rests", rests, 0)
    return _condition(
        "relative_error", b, lambda stats: (stats["relative_error"] <= b) & (stats["longest_rest"] <= rests)
    )


def bounded(radius: float) -> Event:
    """A_bd: the run stays within `radius` of the problem's start."""
    return _condition("bounded", radius, lambda stats: stats["radius"] <= radius)


def converged(tolerance: float) -> Event:
    """A_conv: at the run's last step, the shortest subgradient has a norm of at most `tolerance`."""
    return _condition("converged", tolerance, lambda stats: stats["stationarity"] <= tolerance)


solved = documented(Event("solved", lambda runs: runs.solved), "The run met the stopping rule within t_max steps.")
infeasible = documented(
    Event("infeasible", lambda runs: runs.infeasible, counts_proofs=True),
    "The run proved that no point meets the constraints.",
)
unbounded = documented(
    Event("unbounded", lambda runs: runs.unbounded, counts_proofs=True),
    "The run proved that the loss falls without end.",
)
