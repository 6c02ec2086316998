"""Questions about means and shares, which a certificate answers with one claim each."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

from ..bounds.numerics import Floats
from ..engine.kernel import Kernel
from ..process import events, functionals
from ..process.events import Event
from ..process.functionals import Functional
from ..process.runs import Runs, Setting
from .certificate import Claim, outwards, percent
from .methods import Evidence, Method
from .theorems import Theorem

_IN_PYTHON = 2e-4
"""Seconds for a user's function of one run."""


class Plan(NamedTuple):
    """What is known before the certification problems are seen. `pilot` holds runs on other problems, if any."""

    kernel: Kernel
    method: Method
    n: int
    delta: float
    pilot: Runs | None

    @property
    def setting(self) -> Setting:
        return Setting.of(self.kernel)


def require_one_algorithm(name: str, plan: Plan) -> None:
    """Raise if the certificate is to be about a posterior's average, for which this claim has no bound."""
    if plan.method.averages:
        raise ValueError(f"{name} cannot be certified for a posterior here; use ml.certify(problem, solver.posterior)")


class Question(ABC):
    """Something to certify.

    It is `settled` before the problems are seen, then `measure`s their runs and gives an `answer`.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """The claim's name in the certificate."""

    @property
    def keep(self) -> tuple[str, ...]:
        """What the runs must keep for `measure`."""
        return ()

    @property
    def wants_pilot(self) -> bool:
        """Whether runs on other problems would help to settle this question for a fixed algorithm."""
        return False

    def least_problems(self, plan: Plan) -> int:
        """The fewest problems that can answer it."""
        return 1

    def seconds(self, pilot: Runs | None) -> float:
        """A model of what `measure` takes for one run."""
        return _IN_PYTHON if self.keep else 0.0

    def settled(self, plan: Plan) -> Self:
        """This question with every constant settled. It raises at once if it cannot be answered."""
        return self

    @abstractmethod
    def measure(self, runs: Runs, seed: int) -> Tensor:
        """The numbers that the answer needs, with a column for each run."""

    @abstractmethod
    def answer(self, values: Floats, setting: Setting, evidence: Evidence) -> Claim:
        """The claim, from what `measure` gave for all the certification problems."""


class Average(Question):
    """A question whose first row of values, in [0, 1], has its mean bounded. It can be SVI's objective."""

    theorem: Theorem | None

    counts_seconds: ClassVar[bool] = False
    """Whether, as an objective, it weighs each algorithm's steps by the seconds that they take."""

    @property
    def is_time(self) -> bool:
        """Whether the values are the stopping time."""
        return False

    @property
    def needs_details(self) -> bool:
        """Whether runs must count their calls and follow the events."""
        return not self.is_time

    @property
    def needs_descent(self) -> bool:
        """Whether a run must lower the loss at every step to score well."""
        return False

    @property
    def of_one(self) -> Callable[[Runs], Any] | None:
        """The user's function of one run, if that is what it averages."""
        return None

    @property
    def wants_pilot(self) -> bool:
        return self.theorem is not None

    def span(self, setting: Setting) -> float:
        """The length of the range that the values were scaled from."""
        return 1.0

    def in_units(self, value: float, setting: Setting) -> float:
        """What a mean of the values stands for. For an event, it is the share of runs inside."""
        return 1 - value

    def settled(self, plan: Plan) -> Self:
        theorem = self.theorem or plan.method.default_theorem
        span = self.span(plan.setting)
        if theorem is None:
            return self
        pilot = None if plan.pilot is None else self.measure(plan.pilot, 0)[0].numpy()
        theorem = theorem.settled(pilot, plan.n, plan.delta, span)
        return dataclasses.replace(self, theorem=theorem)  # type: ignore[type-var]


_MEANS = {
    "stopping_time": "A problem takes at most {bound} steps on average. This is the mean of min(τ, {s.t_max}): a run "
    "that is not {s.outcome} counts as {s.t_max} steps, and single problems can take longer than the average.",
    "rate": "On average over problems, each step multiplies the {s.gap} by at most {bound}. A failed run counts as 1.",
    "oracle_calls": "A problem takes at most {bound} oracle calls on average, counting at most {high:g} for one "
    "run, and that many for a failed run.",
}


@dataclass(frozen=True)
class Mean(Average):
    """How large can the mean of a functional be? `theorem` replaces the method's own bound."""

    functional: Functional
    theorem: Theorem | None = None

    @property
    def name(self) -> str:
        return self.functional.name

    @property
    def keep(self) -> tuple[str, ...]:
        return self.functional.keep

    @property
    def is_time(self) -> bool:
        return self.name == functionals.stopping_time.name and self.of_one is None

    @property
    def needs_descent(self) -> bool:
        return self.functional.needs_descent

    @property
    def of_one(self) -> Callable[[Runs], Any] | None:
        return self.functional.of_one

    def span(self, setting: Setting) -> float:
        low, high = self.functional.limits(setting)
        return high - low

    def in_units(self, value: float, setting: Setting) -> float:
        return self.functional.limits(setting)[0] + self.span(setting) * value

    def measure(self, runs: Runs, seed: int) -> Tensor:
        return self.functional.scaled(runs)[None]

    def answer(self, values: Floats, setting: Setting, evidence: Evidence) -> Claim:
        low, high = self.functional.limits(setting)
        upper = self.in_units(evidence.upper(values[0], self.theorem, False), setting)
        bound = min(math.nextafter(upper, math.inf), float(high))
        mean = self.in_units(evidence.mean(values[0]), setting)
        general = (
            "The mean of {name} is at most {bound}, counting at most {high:g} for one run, and that for a failed run."
        )
        wording = general if self.keep else _MEANS.get(self.name, general)
        statement = wording.format(name=self.name, bound=outwards(bound, upper=True), high=high, s=setting)
        name = evidence.method.bound_name(self.theorem, False)
        return Claim(bound, mean, evidence.delta, name, statement, f"{mean:.4g}", {"range": [low, high]})


class Seconds(Mean):
    """The mean stopping time, where algorithms compete on the seconds that their steps take."""

    counts_seconds = True


@dataclass(frozen=True)
class Share(Average):
    """What share of runs lies in an event? Failed runs count as outside it."""

    event: Event
    theorem: Theorem | None = None

    @property
    def name(self) -> str:
        return self.event.name

    @property
    def keep(self) -> tuple[str, ...]:
        return self.event.keep

    @property
    def needs_descent(self) -> bool:
        return self.event.needs_descent

    def measure(self, runs: Runs, seed: int) -> Tensor:
        return self.event.scaled(runs)[None]

    def answer(self, values: Floats, setting: Setting, evidence: Evidence) -> Claim:
        words = {
            events.solved: "are solved",
            events.infeasible: "are proved infeasible",
            events.unbounded: "are proved unbounded",
        }
        does = (
            f"{words[self.event]} within {setting.t_max} steps" if self.event in words else f"give a run in {self.name}"
        )
        return share_claim(values[0], self.theorem, evidence, does)


def share_claim(outside: Floats, theorem: Theorem | None, evidence: Evidence, does: str) -> Claim:
    """The claim that a share of problems `does` something, from a 1 for each run that does not."""
    bound = max(math.nextafter(1 - evidence.upper(outside, theorem, True), 0), 0.0)
    share, name = 1 - evidence.mean(outside), evidence.method.bound_name(theorem, True)
    return Claim(bound, share, evidence.delta, name, f"At least {percent(bound)} of problems {does}.", percent(share))
