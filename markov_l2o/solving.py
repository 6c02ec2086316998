"""Solving given instances, and telling whether they contradict the certificate."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import bounds
from .certificates.certificate import Certificate, percent
from .engine.kernel import Kernel
from .engine.rollout import Batch
from .engine.single import Single
from .engine.stats import LAST_ONLY, Status
from .interface import instances
from .interface.instances import Theta
from .interface.problem import MAX_STEPS, Problem
from .interface.shapes import AUXILIARY
from .process.runs import Runs, run
from .solution import Solution
from .utils import trees
from .utils.errors import caller_level, whole_number
from .utils.isolation import derive, plain_torch

FALSE_ALARMS = 1e-3
"""The chance that a batch from the certified distribution is reported as drifted, if the certificate holds."""

_MOST_TESTED = 20_000


class Solving:
    """What `Solver.solve` does with one kernel."""

    def __init__(self, kernel: Kernel, certificate: Certificate | None) -> None:
        self.kernel, self.problem, self.certificate = kernel, kernel.problem, certificate
        self._is_random = bool(kernel.varying or trees.leaves(kernel.layout.eta))
        self._has_single = kernel.engine == "native" and not (
            self._is_random or kernel.transition.derivatives.needs_checking
        )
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
        x, loss, steps, status, extras = result
        usual = start is None and horizon == self.problem.t_max
        caveat = None if usual else self._caveat(start, horizon, steps, status)
        return Solution(x, loss, steps, status, None, None, caveat, extras, self.problem.shapes)

    def _batch(self, theta: Any, seed: int, start: Any, horizon: int) -> Solution:
        kernel, example = self.kernel, self.problem.examples[0]
        kernel.dependencies.require_unchanged()
        needed = {key: example[key] for key in (kernel.keys_read if kernel.graphs else None) or example}
        data, axes = self.problem.conform(theta, needed)
        points, n = None, instances.count(data)
        if start is not None:
            points, start_axes = _flat_starts(self.problem, start)
            if len(points) > n or not axes:
                n, axes = len(points), start_axes
            if not {len(points), instances.count(data)} <= {1, n} or (len(points) > 1 and start_axes != axes):
                raise ValueError(f"start has {len(points):,} points, but θ has {instances.count(data):,} instances")
            data, points = trees.apply(lambda leaf: leaf.expand(n, *leaf.shape[1:]), (data, points))
        seeds = _own_seeds(data, seed) if self._is_random else 0
        runs = run(self.kernel, Batch(data, n, seeds, start=points, horizon=horizon), ["x"])
        caveat, warning = self._caveat(start, horizon, runs.steps, runs.stats["status"]), None
        if (
            axes
            and caveat is None
            and self.certificate is not None
            and (warning := _drift(self._with_data(runs), self.certificate))
        ):
            warnings.warn(warning, stacklevel=caller_level())
        extras = {name: runs.stats[name] for name in LAST_ONLY if name in runs.stats}
        if "covariance" in extras:
            extras["covariance"][~runs.solved] = torch.nan
        x = {key: part for key, part in runs.x.items() if key != AUXILIARY} if isinstance(runs.x, dict) else runs.x
        fields = (x, runs.final_loss, runs.steps, runs.stats["status"]), extras
        results, extras = trees.apply(lambda leaf: leaf.reshape((*axes, *leaf.shape[1:])), fields)
        return Solution(
            results[0], results[1], results[2], results[3], warning, runs.error, caveat, extras, self.problem.shapes
        )

    def _with_data(self, runs: Runs) -> Runs:
        """Less those that missing data ended at once, such as empty voxels, which learning leaves out too."""
        empty = runs.diverged & (runs.steps == 0)
        return (
            Runs(runs.setting, {name: runs.stats[name][~empty] for name in ("status", "steps")})
            if self.problem.missing and empty.any()
            else runs
        )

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


def _flat_starts(problem: Problem, start: Any) -> tuple[Tensor, tuple[int, ...]]:
    """A row for each given point, and the axes that counted them."""
    shapes = problem.shapes if isinstance(problem.shapes, dict) else {"start": problem.shapes}
    example = {key: torch.zeros(shape, dtype=problem.dtype) for key, shape in shapes.items()}
    if AUXILIARY in example and isinstance(start, Mapping):
        start = {AUXILIARY: example[AUXILIARY], **start}
    parts, axes = instances.conform(start if isinstance(problem.shapes, dict) else {"start": start}, example, "start")
    return torch.cat([part.reshape(len(part), -1) for part in parts.values()], 1), axes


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
    if not len(runs) or not (findings := contradiction(runs, certificate)):
        return None
    return (
        f"These {len(runs):,} problems contradict the certificate: {findings}. "
        "They have probably drifted from the certified distribution; learn again on recent ones."
    )


def _least_mean(times: NDArray[np.float64], t_max: int) -> float:
    """A lower bound on the mean. The batch may be sorted, so it is shuffled."""
    shuffled = np.random.default_rng(0).permutation(times)[:_MOST_TESTED]
    return t_max * (1 - bounds.betting(1 - shuffled / t_max, FALSE_ALARMS / 2))


def contradiction(runs: Runs, certificate: Certificate) -> str:
    """How the runs contradict the claims on the stopping time and the share solved, if they do."""
    n, t_max, findings = len(runs), runs.setting.t_max, []
    if "stopping_time" in certificate:
        times, bound = runs.stopping_time.numpy(), certificate["stopping_time"].bound
        if times.mean() > bound and _least_mean(times, t_max) > bound:
            findings.append(f"they took {times.mean():.4g} steps on average, against at most {bound:.4g}")
    if "solved" in certificate:
        solved, bound = int(runs.solved.sum()), certificate["solved"].bound
        if solved < bound * n and bounds.clopper_pearson(solved, n, FALSE_ALARMS / 2) < bound:
            findings.append(f"{solved / n:.1%} were solved, against at least {percent(bound)}")
    return " and ".join(findings)
