"""Questions about how many steps are enough. Time-outs count as infinitely many."""

import bisect
import dataclasses
import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..bounds.numerics import Floats
from ..engine.memory import require_memory
from ..process.functionals import Functional
from ..process.runs import Runs, Setting
from .certificate import Claim, outwards, percent
from .methods import Evidence, Method
from .questions import Plan, Question, require_one_algorithm

LEVELS = (0.99999, 0.9999, 0.999, 0.995, 0.99, 0.98, 0.95, 0.9, 0.8, 0.5)
"""The shares for which a safe budget may be stated."""

_USUAL_LEVEL = 0.999
"""A budget for a higher share comes with the one for this share too, which most deadlines are set by."""


def least_problems(p: float, method: Method, delta: float) -> int:
    """The fewest problems that certify a share p, if none of their runs fails."""
    if not 0 < p < 1:
        raise ValueError(f"a quantile must lie strictly between 0 and 1, as in 0.99, not {p}")
    return bisect.bisect_left(range(2**60), True, lo=1, key=lambda n: method.floor(n, delta) <= 1 - p)


def _require_enough(question: "Quantile | ErrorQuantile", plan: Plan) -> None:
    require_one_algorithm(question.name, plan)
    if plan.n < (needed := question.least_problems(plan)):
        raise ValueError(
            f"{plan.n:,} problems are too few to certify the {100 * question.p:g}% quantile; n = {needed} would do"
        )


def _quantile(values: Floats, p: float, evidence: Evidence, parts: int = 1) -> float:
    """The least value that a share p of new runs is certified not to exceed. Nested tests spend δ once."""
    levels = np.append(np.unique(values[np.isfinite(values)]), math.inf)

    def enough(level: float) -> bool:
        return evidence.upper(values > level, None, True, parts) <= 1 - p

    return float(levels[bisect.bisect_left(levels, True, hi=len(levels) - 1, key=enough)])


def _steps(runs: Runs) -> Tensor:
    return torch.where(runs.finished, runs.stopping_time, math.inf)[None]


def _seen(values: Floats, p: float) -> float:
    return float(np.quantile(values, p, method="inverted_cdf"))


def _budget_claim(times: Floats, budgets: dict[float, float], setting: Setting, evidence: Evidence) -> Claim:
    """The claim that each share finishes within its budget. The first is the claim's `bound`."""
    (p, bound), *lower = budgets.items()
    statement = f"No budget up to {setting.t_max} steps is certified to solve {100 * p:.10g}% of problems."
    if bound < math.inf:
        more = "".join(f", and {100 * share:.10g}% within {steps:.0f}" for share, steps in lower)
        statement = f"At least {100 * p:.10g}% of problems are {setting.outcome} within {bound:.0f} steps{more}."
    seen, name = _seen(times, p), evidence.method.bound_name(None, True)
    observed = f"{percent(np.isfinite(times).mean())} were solved at all"
    if seen < math.inf:
        observed = " and ".join(f"{_seen(times, share):g}" for share in budgets) + " steps"
    return Claim(bound, seen, evidence.delta, name, statement, observed, {"p": p})


@dataclass(frozen=True)
class Quantile(Question):
    """Within how many steps does a share p of problems finish? The bound is infinite if `t_max` is not enough.

    With `of`, the question is what value of that functional a share p of runs does not exceed.
    """

    p: float
    of: Functional | None = None

    @property
    def name(self) -> str:
        return f"quantile_{self.p:g}" if self.of is None else f"{self.of.name}_quantile_{self.p:g}"

    @property
    def keep(self) -> tuple[str, ...]:
        return () if self.of is None else self.of.keep

    def least_problems(self, plan: Plan) -> int:
        return least_problems(self.p, plan.method, plan.delta)

    def settled(self, plan: Plan) -> Self:
        _require_enough(self, plan)
        return self

    def measure(self, runs: Runs, seed: int) -> Tensor:
        if self.of is None:
            return _steps(runs)
        values = self.of(runs).double()
        return torch.where(runs.failed | ~values.isfinite(), math.inf, values)[None]

    def answer(self, values: Floats, setting: Setting, evidence: Evidence) -> Claim:
        bound = _quantile(values[0], self.p, evidence)
        claim = _budget_claim(values[0], {self.p: bound}, setting, evidence)
        if self.of is None:
            return claim
        share, statement = f"{100 * self.p:.10g}% of problems", f"No limit on {self.of.name} is certified for"
        if bound < math.inf:
            statement = f"The value of {self.of.name} is at most {outwards(bound, upper=True)} for at least"
        observed = f"{claim.empirical:.4g}" if claim.empirical < math.inf else claim.observed
        details = claim.details | {"of": self.of.name}
        return dataclasses.replace(claim, statement=f"{statement} {share}.", observed=observed, details=details)


@dataclass(frozen=True)
class Budget(Question):
    """Within how many steps do nearly all problems finish, for the highest share that can be certified?

    The shares that n problems could support are tried from the top. The first spends half of δ, and each further one
    half of what is left, so they hold together. `details["p"]` is the share that is reported, and
    `details["budgets"]` has one for each of `details["levels"]`.
    """

    levels: tuple[float, ...] = field(default=LEVELS, repr=False, kw_only=True)

    @property
    def name(self) -> str:
        return "budget"

    def settled(self, plan: Plan) -> Self:
        require_one_algorithm(self.name, plan)
        floor = plan.method.floor(plan.n, plan.delta / 2)
        return dataclasses.replace(self, levels=tuple(p for p in self.levels if floor <= 1 - p) or self.levels[-1:])

    def measure(self, runs: Runs, seed: int) -> Tensor:
        return _steps(runs)

    def answer(self, values: Floats, setting: Setting, evidence: Evidence) -> Claim:
        budgets = {p: _quantile(values[0], p, evidence, 2 ** (rank + 1)) for rank, p in enumerate(self.levels)}
        p = next((p for p, steps in budgets.items() if steps < math.inf), self.levels[-1])
        stated = [p, _USUAL_LEVEL] if p > _USUAL_LEVEL else [p]
        claim = _budget_claim(values[0], {share: budgets[share] for share in stated}, setting, evidence)
        details = claim.details | {"levels": list(budgets), "budgets": list(budgets.values())}
        return dataclasses.replace(claim, details=details)


@dataclass(frozen=True)
class Band(Question):
    """What share of problems is solved within t steps, for every t at once?

    `details` holds the `steps` at which the lower band rises and its `shares`. `bound` is its last value.
    """

    @property
    def name(self) -> str:
        return "band"

    def settled(self, plan: Plan) -> Self:
        require_one_algorithm(self.name, plan)
        return self

    def measure(self, runs: Runs, seed: int) -> Tensor:
        return _steps(runs)

    def answer(self, values: Floats, setting: Setting, evidence: Evidence) -> Claim:
        times, parts = values[0], min(values.shape[1], setting.t_max + 1)
        steps = np.unique(times[np.isfinite(times)]).astype(int).tolist() or [setting.t_max]
        shares = [math.nextafter(1 - evidence.upper(times > t, None, True, parts), 0) for t in steps]
        shown = sorted({min(bisect.bisect_left(shares, level), len(steps) - 1) for level in (0.5, 0.9, 1.0)})
        examples = ", ".join(f"{percent(shares[i])} within {steps[i]}" for i in shown)
        statement = (
            f"For all budgets at once, the share that is {setting.outcome} is at least that of a band, "
            f"such as {examples} steps."
        )
        solved, name = evidence.mean(np.isfinite(times)), evidence.method.bound_name(None, True)
        details = {"steps": steps, "shares": shares}
        return Claim(shares[-1], solved, evidence.delta, name, statement, f"{percent(solved)} solved", details)


@dataclass(frozen=True)
class ErrorQuantile(Question):
    """How large is the stopping rule's quantity at each step, for a share p of problems?

    `details["curve"]` holds a bound for t = 0, …, t_max, and all hold at once. A run that has stopped keeps its last
    value, and one that diverged counts as infinite throughout. `bound` is the curve's last value.
    """

    p: float

    @property
    def name(self) -> str:
        return f"error_quantile_{self.p:g}"

    @property
    def keep(self) -> tuple[str, ...]:
        return ("residual",)

    def settled(self, plan: Plan) -> Self:
        _require_enough(self, plan)
        require_memory(plan.n * plan.setting.t_max, f"{self.name} of {plan.n:,} runs", "use a smaller n or t_max")
        return self

    def least_problems(self, plan: Plan) -> int:
        return least_problems(self.p, plan.method, plan.delta / (plan.setting.t_max + 1))

    def measure(self, runs: Runs, seed: int) -> Tensor:
        curves = runs.padded(runs.setting.t_max + 1).residual.double()
        return torch.where(runs.diverged[:, None] | curves.isnan(), math.inf, curves).T

    def answer(self, values: Floats, setting: Setting, evidence: Evidence) -> Claim:
        curve: list[float] = []
        for t, row in enumerate(values):
            unchanged = t > 0 and np.array_equal(row, values[t - 1])
            curve.append(curve[-1] if unchanged else _quantile(row, self.p, evidence, len(values)))
        settled = curve.index(curve[-1])
        shown = sorted({settled // 4, settled // 2, settled})
        examples = ", ".join(f"{outwards(curve[t], upper=True, digits=2)} at step {t}" for t in shown)
        statement = (
            f"At each step, the {setting.quantity} of {100 * self.p:.10g}% of problems is at most a curve: {examples}."
        )
        seen = _seen(values[-1], self.p)
        observed = f"{seen:.2g} at the end" if seen < math.inf else f"{np.isinf(values[-1]).mean():.2%} diverged"
        name = evidence.method.bound_name(None, True)
        return Claim(curve[-1], seen, evidence.delta, name, statement, observed, {"p": self.p, "curve": curve})
