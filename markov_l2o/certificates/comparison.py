"""The question whether an algorithm beats a baseline."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .. import bounds
from ..bounds.numerics import Floats
from ..engine.kernel import Kernel
from ..engine.rollout import Batch
from ..process.functionals import oracle_calls
from ..process.runs import Runs, Setting, run
from ..utils.isolation import derive
from .certificate import Claim, outwards
from .methods import Evidence
from .questions import Plan, Question, require_one_algorithm

_TRIAL_RUNS = 8
"""Runs of the baseline on prior problems, which tell roughly what it will cost."""


@dataclass(frozen=True)
class SpeedUp(Question):
    """How many times more oracle calls does `baseline` need on the same problems?"""

    baseline: Kernel

    @property
    def name(self) -> str:
        return "speed_up"

    @property
    def keep(self) -> tuple[str, ...]:
        return ("theta",)

    def settled(self, plan: Plan) -> Self:
        require_one_algorithm(self.name, plan)
        oracle_calls.limits(plan.setting)
        return self

    def seconds(self, pilot: Runs | None) -> float:
        if pilot is None:
            return self.baseline.run_time.of(self.baseline.problem.t_max)
        return self.baseline.run_time.of(float(self._baseline_runs(pilot[:_TRIAL_RUNS], 0).steps.double().mean()))

    def _baseline_runs(self, runs: Runs, seed: int) -> Runs:
        return run(self.baseline, Batch(runs.theta, len(runs), derive(seed, "baseline")))

    def measure(self, runs: Runs, seed: int) -> Tensor:
        theirs = self._baseline_runs(runs, seed)
        ours = torch.where(runs.scores_worst(), runs.setting.most_calls, oracle_calls(runs))
        return torch.stack([ours, oracle_calls(theirs).nan_to_num(0)])

    def answer(self, values: Floats, setting: Setting, evidence: Evidence) -> Claim:
        readings, label = evidence.readings(values), self.baseline.algorithm.label()
        terms = setting.most_calls, evidence.delta, evidence.method.complexity
        ratio = max(bounds.cost_ratio(ours, theirs, *terms) for ours, theirs in readings)
        bound, (ours, theirs) = math.nextafter(1 / ratio, 0), readings[0].mean(1).tolist()
        statement = (
            f"On average, {label} needs at least {outwards(bound, upper=False, digits=3)} times "
            f"as many oracle calls. It counts for the calls that it made in at most {setting.t_max} steps, and a "
            f"failed run of {setting.algorithm} for {setting.most_calls}, the most that it can make."
        )
        seen, observed = theirs / ours if ours else math.inf, f"{theirs:.4g} calls against {ours:.4g}"
        details = {"baseline": label, "calls": ours, "baseline_calls": theirs}
        return Claim(bound, seen, evidence.delta, "paired betting test", statement, observed, details)
