"""The question whether an algorithm beats a baseline."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .. import bounds
from ..algorithm import Algorithm
from ..bounds.numerics import Array
from ..isolation import derive
from ..process.functionals import oracle_calls
from ..process.kernel import Kernel
from ..process.rollout import rollout
from ..process.runs import Runs, Setting
from .certificate import Claim, outwards
from .questions import Plan, Question
from .routes import Evidence


@dataclass(frozen=True)
class SpeedUp(Question):
    """How many times more oracle calls does `baseline` need on the same problems? For fresh problems only."""

    baseline: Algorithm
    kernel: Kernel | None = None

    @property
    def name(self) -> str:
        return "speed_up"

    @property
    def keep(self) -> tuple[str, ...]:
        return ("theta",)

    def fixed(self, plan: Plan) -> Self:
        return dataclasses.replace(self, kernel=Kernel(plan.kernel.problem, self.baseline, device=plan.kernel.device))

    def measure(self, runs: Runs, seed: int) -> Tensor:
        assert self.kernel is not None
        theirs = rollout(self.kernel, runs.theta, len(runs), derive(seed, "baseline"))
        return torch.stack([oracle_calls.scaled(part) * part.setting.call_limit for part in (runs, theirs)])

    def answer(self, values: Array, setting: Setting, evidence: Evidence) -> Claim:
        readings = evidence.readings(values)
        ratio = max(bounds.cost_ratio(ours, theirs, setting.call_limit, evidence.delta) for ours, theirs in readings)
        bound, (ours, theirs) = math.nextafter(1 / ratio, 0), readings[0].mean(1).tolist()
        statement = (
            f"On average, {self.baseline.label()} needs at least {outwards(bound, upper=False, digits=3)} times "
            f"as many oracle calls. A run of either counts for at most the calls of {setting.t_max} steps, "
            "as a failed one does."
        )
        seen, observed = theirs / ours if ours else math.inf, f"{theirs:.4g} calls against {ours:.4g}"
        details = {"baseline": self.baseline.label(), "calls": ours, "baseline_calls": theirs}
        return Claim(bound, seen, evidence.delta, "paired betting test", statement, observed, details)
