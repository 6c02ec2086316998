"""The question whether an algorithm beats a baseline."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .. import bounds
from ..bounds.numerics import Array
from ..engine.kernel import Kernel
from ..engine.rollout import Batch
from ..interface.algorithm import Algorithm
from ..process.functionals import oracle_calls
from ..process.runs import Runs, Setting, run
from ..utils.isolation import derive
from .certificate import Claim, outwards
from .methods import Evidence
from .questions import Plan, Question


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
        ours = plan.kernel
        oracle_calls.limits(plan.setting)
        return dataclasses.replace(
            self, kernel=Kernel(ours.problem, self.baseline, device=ours.device, engine=ours.forced)
        )

    def measure(self, runs: Runs, seed: int) -> Tensor:
        assert self.kernel is not None
        theirs = run(self.kernel, Batch(runs.theta, len(runs), derive(seed, "baseline")))
        ours = torch.where(runs.failed, runs.setting.most_calls, oracle_calls(runs))
        return torch.stack([ours, oracle_calls(theirs).nan_to_num(0)])

    def answer(self, values: Array, setting: Setting, evidence: Evidence) -> Claim:
        readings = evidence.readings(values)
        ratio = max(bounds.cost_ratio(ours, theirs, setting.most_calls, evidence.delta) for ours, theirs in readings)
        bound, (ours, theirs) = math.nextafter(1 / ratio, 0), readings[0].mean(1).tolist()
        statement = (
            f"On average, {self.baseline.label()} needs at least {outwards(bound, upper=False, digits=3)} times "
            f"as many oracle calls. It counts for the calls that it made in at most {setting.t_max} steps, and a "
            f"failed run of {setting.algorithm} for {setting.most_calls}, the most that it can make."
        )
        seen, observed = theirs / ours if ours else math.inf, f"{theirs:.4g} calls against {ours:.4g}"
        details = {"baseline": self.baseline.label(), "calls": ours, "baseline_calls": theirs}
        return Claim(bound, seen, evidence.delta, "paired betting test", statement, observed, details)
