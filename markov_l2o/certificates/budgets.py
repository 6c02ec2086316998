"""Questions about how many steps are enough. Time-outs count as infinitely many."""

import bisect
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..bounds.numerics import Array
from ..engine.memory import require_memory
from ..process.runs import Runs, Setting
from .certificate import Claim, outwards, percent
from .methods import Evidence
from .questions import Plan, Question


def _require_one_algorithm(name: str, plan: Plan) -> None:
    if plan.method.averages:
        raise ValueError(f"{name} cannot be certified for a posterior here; use ml.certify(problem, solver.posterior)")


def _require_enough(name: str, p: float, plan: Plan, parts: int = 1) -> None:
    _require_one_algorithm(name, plan)
    if not 0 < p < 1:
        raise ValueError(f"a quantile must lie strictly between 0 and 1, as in 0.99, not {p}")

    def suffices(n: int) -> bool:
        return plan.method.floor(n, plan.delta / parts) <= 1 - p

    if not suffices(plan.n):
        needed = bisect.bisect_left(range(2**60), True, lo=plan.n, key=suffices)
        raise ValueError(f"{plan.n:,} problems are too few to certify the {100 * p:g}% quantile; n = {needed} would do")


def _quantile(values: Array, p: float, evidence: Evidence, parts: int = 1) -> float:
    """The least value that a share p of new runs is certified not to exceed. Nested tests spend δ once."""
    levels = np.append(np.unique(values[np.isfinite(values)]), math.inf)

    def enough(level: float) -> bool:
        return evidence.upper(values > level, None, True, parts) <= 1 - p

    return float(levels[bisect.bisect_left(levels, True, hi=len(levels) - 1, key=enough)])


def _steps(runs: Runs) -> Tensor:
    return torch.where(runs.solved, runs.stopping_time, math.inf)[None]


@dataclass(frozen=True)
class Quantile(Question):
    """Within how many steps does a share p of problems finish? The bound is infinite if `t_max` is not enough."""

    p: float

    @property
    def name(self) -> str:
        return f"quantile_{self.p:g}"

    def fixed(self, plan: Plan) -> Self:
        _require_enough(self.name, self.p, plan)
        return self

    def measure(self, runs: Runs, seed: int) -> Tensor:
        return _steps(runs)

    def answer(self, values: Array, setting: Setting, evidence: Evidence) -> Claim:
        bound, seen = (
            _quantile(values[0], self.p, evidence),
            float(np.quantile(values[0], self.p, method="inverted_cdf")),
        )
        statement = f"At least {100 * self.p:.10g}% of problems are solved within {bound:.0f} steps."
        if bound == math.inf:
            statement = f"No budget up to {setting.t_max} steps is certified to solve {100 * self.p:.10g}% of problems."
        return Claim(
            bound, seen, evidence.delta, evidence.method.bound_name(None, True), statement, f"{seen:g}", {"p": self.p}
        )


@dataclass(frozen=True)
class Band(Question):
    """What share of problems is solved within t steps, for every t at once?

    `details` holds the `steps` at which the lower band rises and its `shares`. `bound` is its last value.
    """

    @property
    def name(self) -> str:
        return "band"

    def fixed(self, plan: Plan) -> Self:
        _require_one_algorithm(self.name, plan)
        return self

    def measure(self, runs: Runs, seed: int) -> Tensor:
        return _steps(runs)

    def answer(self, values: Array, setting: Setting, evidence: Evidence) -> Claim:
        times, parts = values[0], min(values.shape[1], setting.t_max + 1)
        steps = np.unique(times[np.isfinite(times)]).astype(int).tolist() or [setting.t_max]
        shares = [math.nextafter(1 - evidence.upper(times > t, None, True, parts), 0) for t in steps]
        shown = sorted({min(bisect.bisect_left(shares, level), len(steps) - 1) for level in (0.5, 0.9, 1.0)})
        examples = ", ".join(f"{percent(shares[i])} within {steps[i]}" for i in shown)
        statement = f"For all budgets at once, the share solved is at least that of a band, such as {examples} steps."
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

    def fixed(self, plan: Plan) -> Self:
        steps = plan.setting.t_max + 1
        _require_enough(self.name, self.p, plan, steps)
        require_memory(plan.n * steps, f"{self.name} of {plan.n:,} runs", "use a smaller n or t_max")
        return self

    def measure(self, runs: Runs, seed: int) -> Tensor:
        curves = runs.padded(runs.setting.t_max + 1).residual.double()
        return torch.where(runs.diverged[:, None] | curves.isnan(), math.inf, curves).T

    def answer(self, values: Array, setting: Setting, evidence: Evidence) -> Claim:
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
        seen = float(np.quantile(values[-1], self.p, method="inverted_cdf"))
        name = evidence.method.bound_name(None, True)
        return Claim(
            curve[-1], seen, evidence.delta, name, statement, f"{seen:.2g} at the end", {"p": self.p, "curve": curve}
        )
