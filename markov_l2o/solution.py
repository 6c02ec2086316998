"""What a solver returns, and whether it contradicts the certificate."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from . import bounds, instances
from .certificates.certificate import Certificate, percent
from .errors import whole_number
from .isolation import derive
from .process.blocks import Problems, run_all
from .process.kernel import Kernel
from .process.ledger import Status
from .process.runs import Runs

FALSE_ALARMS = 1e-3
"""The chance that a batch from the certified distribution is reported as drifted, if the certificate holds."""


@dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """For one instance, or for a batch along the first axis of each field.

    `drift` is None, or says how the batch contradicts the certificate. `error` is the first exception of a run.
    """

    x: Any
    loss: Tensor
    steps: Tensor
    codes: Tensor
    drift: str | None
    error: str | None

    @property
    def status(self) -> Any:
        """One of "solved", "timed out" or "diverged"; for a batch, an array of them."""
        words = np.array([str(status) for status in Status])[self.codes.numpy()]
        return words if self.codes.dim() else str(words)

    @property
    def solved(self) -> Tensor:
        return self.codes == Status.SOLVED

    @property
    def timed_out(self) -> Tensor:
        return self.codes == Status.TIMED_OUT

    @property
    def diverged(self) -> Tensor:
        return self.codes == Status.DIVERGED

    def __repr__(self) -> str:
        if not self.codes.dim():
            summary = f"{self.status} after {int(self.steps)} steps, with loss {float(self.loss):.6g}"
        else:
            counts = ", ".join(f"{int((self.codes == status).sum()):,} {status!s}" for status in list(Status)[1:])
            summary = f"{counts}; {self.steps.double().mean():.4g} steps on average"
        return "\n".join(
            filter(None, [f"Solution: {summary}", self.drift, self.error and f"A run raised {self.error}"])
        )


def solve(kernel: Kernel, theta: Any, seed: int, certificate: Certificate | None) -> Solution:
    data, single = instances.conform(theta, kernel.problem.examples[0])
    runs = run_all(kernel, Problems.given(kernel.problem, data, derive("solve", whole_number("seed", seed, 0))), ["x"])
    warning = None if single or certificate is None else _drift(runs, certificate)
    if warning:
        warnings.warn(warning, stacklevel=3)
    runs = runs[0] if single else runs
    return Solution(runs.x, runs.final_loss, runs.steps, runs.ledger["status"], warning, runs.error)


def _drift(runs: Runs, certificate: Certificate) -> str | None:
    """Test the batch against the claims on the stopping time and the share solved."""
    n, t_max, findings = len(runs), runs.setting.t_max, []
    if "stopping_time" in certificate:
        times, bound = (
            np.random.default_rng(0).permutation(runs.stopping_time.numpy()),
            certificate["stopping_time"].bound,
        )
        if times.mean() > bound and t_max * (1 - bounds.betting(1 - times / t_max, FALSE_ALARMS / 2)) > bound:
            findings.append(f"they took {times.mean():.4g} steps on average, against at most {bound:.4g}")
    if "solved" in certificate:
        solved, bound = int(runs.solved.sum()), certificate["solved"].bound
        if solved < bound * n and bounds.clopper_pearson(solved, n, FALSE_ALARMS / 2) < bound:
            findings.append(f"{solved / n:.1%} were solved, against at least {percent(bound)}")
    if not findings:
        return None
    return (
        f"These {n:,} problems contradict the certificate: {' and '.join(findings)}. "
        "They have probably drifted from the certified distribution; learn again on recent ones."
    )
