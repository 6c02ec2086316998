"""One instance at a time on the native engine, in memory that is set up once."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..interface.shapes import AUXILIARY
from ..utils import trees
from ..utils.isolation import plain_torch
from .job import Job
from .kernel import Kernel
from .native.runner import Native
from .stats import LAST_ONLY, Status


def _fill(target: NDArray[Any], value: Any) -> bool:
    """Copy `value` if it is plainly an array of the right shape and kind."""
    if type(value) is Tensor and value.is_cpu and value.dtype is not torch.bfloat16:
        value = value.numpy(force=value.requires_grad)
    elif isinstance(value, float | np.floating):
        value = np.asarray(value)
    elif type(value) is not np.ndarray:
        return False
    if value.shape != target.shape or not (value.dtype is target.dtype or value.dtype.kind == target.dtype.kind == "f"):
        return False
    target[...] = value
    return True


class Single:
    """For a kernel whose runs draw nothing. It serves one thread at a time."""

    @plain_torch()
    def __init__(self, kernel: Kernel) -> None:
        native, example, self._problem = kernel.runner, kernel.layout.start, kernel.problem
        assert isinstance(native, Native)
        # The real numbers lie side by side, so that one look finds any NaN among them.
        leaves, spec = trees.flatten(example)
        reals = torch.zeros(sum(leaf.numel() for leaf in leaves if leaf.is_floating_point()), dtype=self._problem.dtype)
        parts = iter(reals.split([leaf.numel() for leaf in leaves if leaf.is_floating_point()]))
        leaves = [next(parts).view(leaf.shape) if leaf.is_floating_point() else leaf.clone() for leaf in leaves]
        names = ["loss", "steps", "status", *(name for name in LAST_ONLY if name in kernel.layout.stats)]
        stats = Job.empty({name: kernel.layout.stats[name] for name in ("x", *names)}, 1, 1, (), None).stats
        self._task = native.task(range(1), [leaf[None] for leaf in leaves], stats, {})

        self._reals, self._start = reals.numpy(), trees.unflatten([leaf.numpy() for leaf in leaves], spec)
        self._theta = [(key, self._start.theta[key]) for key in kernel.keys_read or example.theta]
        self._point = trees.apply(Tensor.numpy, self._problem.unflatten(torch.from_numpy(self._start.x)))
        self._x = trees.apply(Tensor.numpy, self._problem.unflatten(stats["x"][0]))
        if isinstance(self._x, dict):
            self._x.pop(AUXILIARY, None)
        self._stats = [(name, stats[name].numpy().reshape(stats[name].shape[1:])) for name in names]
        self._status = stats["status"].numpy().data  # A memoryview gives a plain int, and does so quickest.
        self._given = self._start.horizon.item(), self._start.warm.item()
        # A failure needs its message, and an unsolved fit its blank covariance. The general path sees to both.
        usual = {status.value for status in Status} - {Status.DIVERGED.value}
        self._accepted = {Status.SOLVED.value} if "covariance" in stats else usual
        self._fixed_keys = example.theta.keys() if self._problem.prepare else None

    def solve(self, theta: dict[str, Any], start: Any, horizon: int) -> tuple[Any, dict[str, NDArray[Any]]] | None:
        """x and the other stats. None if the input is not plain or the run failed."""
        if self._fixed_keys is not None and theta.keys() != self._fixed_keys:
            return None
        for key, target in self._theta:
            if not _fill(target, theta.get(key)):
                return None
        if start is not None and not self._fill_start(start):
            return None
        if np.count_nonzero(np.isnan(self._reals)):
            self._reals[:] = 0
            return None
        if (given := (horizon, start is not None)) != self._given:
            self._start.horizon[()], self._start.warm[()] = self._given = given
        self._task.rewind()
        while self._task.advance():
            pass
        if self._status[0] not in self._accepted:
            return None
        wrap, x = torch.from_numpy, self._x
        x = {key: wrap(part.copy()) for key, part in x.items()} if type(x) is dict else wrap(x.copy())
        return x, {name: values.copy() for name, values in self._stats}

    def _fill_start(self, start: Any) -> bool:
        if type(self._point) is not dict:
            return _fill(self._point, start)
        return type(start) is dict and all(_fill(target, start.get(key)) for key, target in self._point.items())
