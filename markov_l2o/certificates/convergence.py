"""The question how many runs meet the conditions for convergence and end near a critical point."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..bounds.numerics import Floats
from ..process import events
from ..process.events import Event
from ..process.runs import Runs, Setting
from .certificate import Claim, outwards
from .methods import Evidence
from .questions import Average, Plan, share_claim
from .theorems import Theorem

_MARGIN, _RADIUS_MARGIN = 100, 10
"""Factors on the worst a, b and radius of the pilot's runs, so that a new run seldom fails by chance."""
_UNSEEN = 1e8
"""The b, radius and 1/a that are taken without a pilot."""
_SMALL_GRADIENT = 1e-3
"""Where the stopping rule says nothing of the gradient, it must end below this, and below this share of its start."""


@dataclass(frozen=True)
class ConvergenceConditions(Average):
    """What share of runs lies in A_desc ∩ A_rerr ∩ A_bd ∩ A_conv, up to their last step?

    a, b and `radius` that are left out are set, with a wide margin, from runs on other problems. If there are none,
    they are 1e-8, 1e8 and 1e8. With such margins the first three events imply little, and it is A_conv that tells: the
    last gradient is at most `tolerance`. That is the stopping rule's own by default, and never depends on how well
    the algorithm does. `rests` limits the steps in a row that leave x in place.
    """

    a: float | None = None
    b: float | None = None
    radius: float | None = None
    theorem: Theorem | None = None
    tolerance: float | None = None
    rests: int = events.RESTS

    @property
    def name(self) -> str:
        return "convergence_conditions"

    @property
    def needs_descent(self) -> bool:
        return True

    @property
    def wants_pilot(self) -> bool:
        return None in (self.a, self.b, self.radius, self.tolerance) or super().wants_pilot

    def settled(self, plan: Plan) -> Self:
        def seen(field: str, failed_too: bool = False) -> Tensor:
            if plan.pilot is None:
                return torch.zeros(0)
            values = plan.pilot.stats[field].double()
            return values[(values > 0) & values.isfinite() & (failed_too | ~plan.pilot.failed)]

        def constant(given: float | None, field: str, margin: float, default: float) -> float:
            if given is not None or not len(values := margin * seen(field)):
                return default if given is None else given
            return float(outwards(float(values.max() if margin > 1 else values.min()), upper=margin > 1, digits=1))

        if (tolerance := self.tolerance) is None and (tolerance := plan.kernel.problem.rule.stationarity) is None:
            first = seen("first_stationarity", failed_too=True)
            size = min(float(first.quantile(0.9)), 1) if len(first) else 1
            tolerance = float(outwards(_SMALL_GRADIENT * size, upper=True, digits=1))
        settled = dataclasses.replace(
            self,
            a=constant(self.a, "descent", 1 / _MARGIN, 1 / _UNSEEN),
            b=constant(self.b, "relative_error", _MARGIN, _UNSEEN),
            radius=constant(self.radius, "radius", _RADIUS_MARGIN, _UNSEEN),
            tolerance=tolerance,
        )
        settled._events()  # It refuses a constant that is out of range.
        return Average.settled(settled, plan)

    def _events(self) -> dict[str, Event]:
        assert self.a is not None and self.b is not None and self.radius is not None and self.tolerance is not None
        return {
            "descent": events.descent(self.a),
            "relative_error": events.relative_error(self.b, self.rests),
            "bounded": events.bounded(self.radius),
            "converged": events.converged(self.tolerance),
        }

    def measure(self, runs: Runs, seed: int) -> Tensor:
        outside = torch.stack([*(~event(runs) for event in self._events().values()), runs.failed])
        return torch.cat([outside.any(0, keepdim=True), outside]).double()

    def answer(self, values: Floats, setting: Setting, evidence: Evidence) -> Claim:
        assert self.tolerance is not None
        does = (
            f"give a run that ends with a gradient of at most {outwards(self.tolerance, upper=True, digits=3)}, and in "
            f"which, up to step S = min(τ, {setting.t_max}), each move lowers the loss enough (a = {self.a:g}), is "
            f"long enough for its gradient (b = {self.b:g}) and stays within {self.radius:g} of the start, with at "
            f"most {self.rests} steps in a row that do not move. This says nothing of later steps, nor that a "
            "minimiser exists or is near"
        )
        claim = share_claim(values[0], self.theorem, evidence, does)
        failures = dict(zip([*self._events(), "finishing"], map(evidence.mean, values[1:]), strict=True))
        causes = "".join(f"; {100 * share:.3g}% fail {name}" for name, share in failures.items() if share)
        details = {name: getattr(self, name) for name in ("a", "b", "radius", "tolerance", "rests")}
        return dataclasses.replace(claim, observed=claim.observed + causes, details=details | {"failures": failures})
