"""What a solver returns, and whether it contradicts the certificate."""

import hashlib
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import bounds
from .certificates.certificate import Certificate, percent
from .engine.kernel import Kernel
from .engine.rollout import Batch
from .engine.single import Single
from .engine.stats import Status
from .interface import instances
from .interface.instances import Theta
from .interface.problem import MAX_STEPS, Problem
from .process.runs import Runs, run
from .utils import trees
from .utils.errors import caller_level, whole_number
from .utils.isolation import derive, plain_torch

FALSE_ALARMS = 1e-3
"""The chance that a batch from the certified distribution is reported as drifted, if the certificate holds."""


@dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """For one instance, or for a batch along the first axis of each field.

    `drift` is None, or says how the batch contradicts the certificate. `error` is the first exception of a run.
    `caveat` is None, or says how `start` or `max_steps` put this solve outside the certificate.
    """

    x: Any
    loss: Tensor
    steps: Tensor
    codes: Tensor
    drift: str | None
    error: str | None
    caveat: str | None

    @property
    def certified(self) -> bool:
        """Whether these are the runs that the certificate is about."""
        return self.caveat is None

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
            filter(None, [f"Solution: {summary}", self.caveat, self.drift, self.error and f"A run raised {self.error}"])
        )


class Solving:
    """What `Solver.solve` does with one kernel."""

    def __init__(self, kernel: Kernel, certificate: Certificate | None) -> None:
        self.kernel, self.problem, self.certificate = kernel, kernel.problem, certificate
        self._is_random = bool(kernel.varying or trees.leaves(kernel.layout.eta))
        self._has_single = kernel.engine == "native" and not (self._is_random or kernel.transition.trust.doubtful)
        self._idle: list[Single] = []

    def __call__(self, theta: Any, seed: int = 0, start: Any = None, max_steps: int | None = None) -> Solution:
        horizon = self.problem.t_max if max_steps is None else whole_number("max_steps", max_steps, 1, MAX_STEPS)
        seed = seed if type(seed) is int and seed >= 0 else whole_number("seed", seed, 0)
        if self._has_single and type(theta) is dict and (solution := self._one(theta, start, horizon)) is not None:
            return solution
        with plain_torch():
            return self._batch(theta, seed, start, horizon)

    def _one(self, theta: dict[str, Any], start: Any, horizon: int) -> Solution | None:
        """One instance, given as plain arrays, in microseconds. Whatever is unusual is left to `_batch`."""
        try:
            single = self._idle.pop()
        except IndexError:  # Each thread needs memory of its own.
            single = Single(self.kernel)
        result = single.solve(theta, start, horizon)
        self._idle.append(single)
        if result is None:
            return None
        x, loss, steps, status = result
        usual = start is None and horizon == self.problem.t_max
        return Solution(
            x, loss, steps, status, None, None, None if usual else self._caveat(start, horizon, steps, status)
        )

    def _batch(self, theta: Any, seed: int, start: Any, horizon: int) -> Solution:
        kernel, example = self.kernel, self.problem.examples[0]
        kernel.reliance.require_unchanged()
        needed = {key: example[key] for key in (kernel.keys_read if kernel.graphs else None) or example}
        data, single = instances.conform(theta, needed, labels=self.problem.labels)
        points, n = None, instances.count(data)
        if start is not None:
            points, one_start = _flat_starts(self.problem, start)
            n, single = max(n, len(points)), single and one_start
            if not {len(points), instances.count(data)} <= {1, n}:
                raise ValueError(f"start has {len(points):,} points, but θ has {instances.count(data):,} instances")
            data, points = trees.apply(lambda leaf: leaf.expand(n, *leaf.shape[1:]), (data, points))
        seeds = _own_seeds(data, seed) if self._is_random else 0
        runs = run(self.kernel, Batch(data, n, seeds, start=points, horizon=horizon), ["x"])
        caveat, warning = self._caveat(start, horizon, runs.steps, runs.stats["status"]), None
        if (
            not single
            and caveat is None
            and self.certificate is not None
            and (warning := _drift(runs, self.certificate))
        ):
            warnings.warn(warning, stacklevel=caller_level())
        runs = runs[0] if single else runs
        return Solution(runs.x, runs.final_loss, runs.steps, runs.stats["status"], warning, runs.error, caveat)

    def _caveat(self, start: Any, horizon: int, steps: Tensor, status: Tensor) -> str | None:
        """A limit that changed no run leaves the runs that were certified."""
        t_max = self.problem.t_max
        if start is not None:
            return "The certificate does not cover this solve: it is about the problem's own start, not a given one."
        if horizon < t_max and Status.TIMED_OUT.value in status.numpy():
            return f"The certificate does not cover this solve: max_steps cut it off at {horizon} of {t_max} steps."
        if horizon > t_max and steps.numpy().max() > t_max:
            return f"The certificate does not cover this solve: max_steps let it go beyond {t_max} steps."
        return None


def _flat_starts(problem: Problem, start: Any) -> tuple[Tensor, bool]:
    """A row for each given point, and whether there was just the one."""
    shapes = problem.shapes if isinstance(problem.shapes, dict) else {"start": problem.shapes}
    example = {key: torch.empty(shape, dtype=problem.dtype) for key, shape in shapes.items()}
    parts, single = instances.conform(start if isinstance(problem.shapes, dict) else {"start": start}, example, "start")
    return torch.cat([part.reshape(len(part), -1) for part in parts.values()], 1), single


def _own_seeds(data: Theta, seed: int) -> list[int]:
    """A seed for each instance, from its numbers. So it meets the same noise alone and in any batch, and others do not.

    Copies of an instance in one batch are told apart by counting them.
    """
    rows = torch.cat([data[key].reshape(len(data[key]), -1).double() for key in sorted(data)], 1).numpy()
    copies: Counter[bytes] = Counter()
    seeds = []
    for row in rows:
        copies[digest := hashlib.blake2b(row, digest_size=16).digest()] += 1
        seeds.append(derive("solve", seed, digest, copies[digest]))
    return seeds


def _drift(runs: Runs, certificate: Certificate) -> str | None:
    if not (findings := contradiction(runs, certificate)):
        return None
    return (
        f"These {len(runs):,} problems contradict the certificate: {findings}. "
        "They have probably drifted from the certified distribution; learn again on recent ones."
    )


def contradiction(runs: Runs, certificate: Certificate) -> str:
    """How the runs contradict the claims on the stopping time and the share solved, if they do."""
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
    return " and ".join(findings)
