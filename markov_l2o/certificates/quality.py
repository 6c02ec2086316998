"""The question how many answers are as good as those of a thorough classical solve."""

import dataclasses
from dataclasses import dataclass, field

from torch import Tensor

from ..bounds.numerics import Floats
from ..interface.algorithm import Algorithm
from ..process.reference import RELATIVE, Reference
from ..process.runs import Runs, Setting
from ..utils.errors import whole_number
from ..utils.isolation import derive
from .certificate import Claim
from .methods import Evidence
from .questions import Question, share_claim

_TRIAL_RUNS = 16
"""Prior problems that the reference solves, to tell roughly what it will cost."""


@dataclass(frozen=True)
class Quality(Question):
    """What share of problems is solved with a loss as low as the reference's?

    The reference is the best of `starts` runs of `algorithm`, by default the usual classical one: one from the
    problem's start, and the others from random points. A loss counts as just as low if it exceeds the reference's by at
    most the share `tolerance` of it, plus 1e-8 of what the reference gained from the start. No search is sure to find
    the global minimum, so the claim is about this reference and no more.
    """

    starts: int = 12
    tolerance: float = RELATIVE
    algorithm: Algorithm | None = None
    reference: Reference | None = field(default=None, repr=False, kw_only=True)

    @property
    def name(self) -> str:
        return "quality"

    @property
    def keep(self) -> tuple[str, ...]:
        return ("theta",)

    def __post_init__(self) -> None:
        whole_number("starts", self.starts, 1)
        if not 0 <= self.tolerance < 1:
            raise ValueError(f"the tolerance of quality is a share of the loss, such as 1e-4, not {self.tolerance}")

    def seconds(self, pilot: Runs | None) -> float:
        assert self.reference is not None
        kernel = self.reference.kernel
        steps = float(kernel.problem.t_max)
        if pilot is not None:
            steps = float(self.reference.solve(pilot[:_TRIAL_RUNS].theta, 0).steps.double().mean()) / self.starts
        return self.starts * kernel.run_time.of(steps)

    def measure(self, runs: Runs, seed: int) -> Tensor:
        assert self.reference is not None
        best = self.reference.solve(runs.theta, derive(seed, "reference"))
        return (runs.failed | (runs.final_loss > best.limit(self.tolerance))).double()[None]

    def answer(self, values: Floats, setting: Setting, evidence: Evidence) -> Claim:
        assert self.algorithm is not None
        does = (
            f"get an answer as good as the reference's, which is the best of {self.starts} runs of "
            f"{self.algorithm.label()} from different starts: they are solved, and their loss is above the reference's "
            f"by at most {100 * self.tolerance:.10g}% of it plus 1e-8 of the fall from the start"
        )
        details = {"reference": self.algorithm.label(), "starts": self.starts, "tolerance": self.tolerance}
        return dataclasses.replace(share_claim(values[0], None, evidence, does), details=details)
