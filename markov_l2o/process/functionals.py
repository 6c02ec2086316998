"""Bounded functions of a trajectory. Each applies alike to a Pyro trace of `ml.model` and to `ml.sample`'s result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pyro.poutine import Trace
from torch import Tensor

from ..utils.errors import blaming
from ..utils.help import documented
from .runs import Runs, Setting

__all__ = ["Functional", "functional", "oracle_calls", "rate", "steps_within", "stopping_time"]


def runs_of(source: Runs | Trace) -> Runs:
    """The runs that a trace of `ml.model` holds, or the runs themselves."""
    runs = source.nodes.get("_RETURN", {}).get("value") if isinstance(source, Trace) else source
    if not isinstance(runs, Runs):
        raise ValueError(
            "expected the result of ml.sample, or a trace of ml.model or of a program that returns its result"
        )
    return runs


def for_each_run(function: Callable[[Runs], Any], dtype: torch.dtype) -> Callable[[Runs], Tensor]:
    """A function of many runs from a function of one."""

    def values(runs: Runs) -> Tensor:
        with blaming(getattr(function, "__name__", "a function of a run")):
            return torch.stack([torch.as_tensor(function(runs[i]), dtype=dtype).reshape(()) for i in range(len(runs))])

    return values


@dataclass(frozen=True)
class Functional:
    """A number for each run, where smaller is better. `keep` lists what the runs must have kept.

    `of_one` is the function of one run that it was made from, if any. `needs_descent` tells training that a run must
    lower the loss at every step to score well. With `counts_proofs`, a proof that there is no solution is no failure.
    """

    name: str
    of: Callable[[Runs], Tensor]
    limits: Callable[[Setting], tuple[float, float]]
    keep: tuple[str, ...] = ()
    of_one: Callable[[Runs], Any] | None = None
    needs_descent: bool = False
    counts_proofs: bool = False

    def __call__(self, source: Runs | Trace) -> Tensor:
        return self.of(runs_of(source))

    def scaled(self, runs: Runs) -> Tensor:
        """The values mapped onto [0, 1], with failed runs and NaN at the worst end."""
        low, high = self.limits(runs.setting)
        values = (self.of(runs).double() - low) / (high - low)
        return torch.where(
            runs.scores_worst(counts_proofs=self.counts_proofs) | ~values.isfinite(), 1.0, values.clamp(0, 1)
        )


def functional(low: float, high: float, *, keep: Sequence[str] = ()) -> Callable[[Callable[[Runs], Any]], Functional]:
    """Decorate a function of one run whose values lie in [low, high].

    The run has `steps`, `solved`, `final_loss`, `x` and `theta`, and the curves named in `keep`, cut at its stop.
    """
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"a functional needs finite limits with low < high, not {low} and {high}")

    def decorate(function: Callable[[Runs], Any]) -> Functional:
        def of(runs: Runs) -> Tensor:
            values = for_each_run(function, torch.float64)(runs)
            outside = values[~runs.failed & values.isfinite() & ((values < low) | (values > high))]
            if len(outside):
                raise ValueError(
                    f"{function.__name__} gave {outside[0]:.6g}, outside [{low}, {high}]; widen or clamp it"
                )
            return values

        made = Functional(function.__name__, of, lambda _: (low, high), ("x", "theta", *keep), function)
        return documented(made, function.__doc__)

    return decorate


stopping_time = documented(
    Functional("stopping_time", lambda runs: runs.stopping_time, lambda s: (0, s.t_max), counts_proofs=True),
    "min(τ, t_max): the steps until the stopping rule is met. A run that fails counts as `t_max`.",
)
rate = documented(
    Functional("rate", lambda runs: runs.rate, lambda _: (0, 1)),
    """The factor by which a step cuts the gap to the solution: min(1, (gap at τ / gap at 0)^(1/τ)).

    It is 1 for a failed run, and for one that took no step.
    """,
)
oracle_calls = documented(
    Functional("oracle_calls", lambda runs: runs.oracle_calls, lambda s: (0, s.most_calls), counts_proofs=True),
    "The points at which the algorithm asked for the loss or the gradient, those in `init` included.",
)


def steps_within(event: Any, penalty: float = 1.0) -> Functional:
    """min(τ, t_max) for a run in `event`, and `penalty`·t_max for any other.

    As an objective it asks for speed and for the event together. A higher penalty gives up steps for the event.
    """
    if not 1 <= penalty < math.inf:
        raise ValueError(f"the penalty must be at least 1 and finite, not {penalty}")

    def of(runs: Runs) -> Tensor:
        return torch.where(event(runs), runs.stopping_time, penalty * runs.setting.t_max)

    name = f"steps_within_{event.name}"
    return Functional(name, of, lambda setting: (0, penalty * setting.t_max), event.keep, None, event.needs_descent)
