"""Solving given instances: one alone in microseconds, or a batch on all cores."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .certificates.certificate import Certificate
from .certificates.drift import drift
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
        x, stats = result
        usual = start is None and horizon == self.problem.t_max
        return Solution(x, stats, self.problem.shapes, None if usual else self._caveat(start, horizon, stats))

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
        if "covariance" in runs.stats:
            runs.stats["covariance"][~runs.solved] = torch.nan
        x = {key: part for key, part in runs.x.items() if key != AUXILIARY} if isinstance(runs.x, dict) else runs.x
        wanted = {name: runs.stats[name] for name in ("loss", "steps", "status", *LAST_ONLY) if name in runs.stats}
        x, wanted = trees.apply(lambda leaf: leaf.reshape((*axes, *leaf.shape[1:])), (x, wanted))
        stats = trees.apply(Tensor.numpy, wanted)
        caveat, warning = self._caveat(start, horizon, stats), None
        if axes and caveat is None and self.certificate is not None:
            warning = drift(self._with_data(runs), self.certificate)
        if warning:
            warnings.warn(warning, stacklevel=caller_level())
        return Solution(x, stats, self.problem.shapes, caveat, warning, runs.error)

    def _with_data(self, runs: Runs) -> Runs:
        """The runs less those that missing data ended at once, such as empty voxels, which learning leaves out too."""
        empty = runs.diverged & (runs.steps == 0)
        if not self.problem.missing or not empty.any():
            return runs
        return Runs(runs.setting, {name: runs.stats[name][~empty] for name in ("status", "steps")})

    def _caveat(self, start: Any, horizon: int, stats: Mapping[str, Any]) -> str | None:
        """A limit that changed no run leaves the runs that were certified."""
        t_max = self.problem.t_max
        if start is not None:
            return "The certificate does not cover this solve: it is about the problem's own start, not a given one."
        if horizon < t_max and np.count_nonzero(stats["status"] == Status.TIMED_OUT.value):
            return f"The certificate does not cover this solve: max_steps cut it off at {horizon} of {t_max} steps."
        if horizon > t_max and stats["steps"].max() > t_max:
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
