"""Telling whether whole runs still go as they did when a solver was saved.

If the captured program is the very same, they must. Otherwise the curves of the loss and the residual are compared, on
the probe values of θ and on an endless problem, where a change at a late step shows although the probes stop before
it. A run may amplify rounding, so a curve counts only as far as a run from a slightly moved start stays with it.
"""

import contextlib
import copy
import math
from typing import Any

import torch
from torch import Tensor

from ..engine.draws import GivenNoise
from ..engine.kernel import Kernel
from ..engine.rollout import Batch, rollout
from ..interface import stop
from ..interface.instances import Theta
from ..interface.problem import Problem
from ..utils import trees

_MOST_STEPS, _MOST_NOISE = 5000, 2**12
"""Longer runs are cut. The stored noise has at most so many numbers, or one step's, and is used over and over."""

_NUDGE = 1e-6
"""It is well above rounding, even where a step works in single precision."""

_LARGEST_DROP = 1e-4
"""After the residual has fallen by this factor in one step, what is left is mostly rounding."""

_STAYS, _AGREES = 1e-3, 1e-2
"""Relative differences: up to the first, the nudged run counts as staying, and above the second a run has changed."""


def _endless(problem: Problem) -> Problem:
    """A smooth convex loss of the same shapes, whose gradient never vanishes."""

    def loss(x: Any, theta: Theta) -> Tensor:
        flat = torch.cat([part.reshape(-1) for part in trees.leaves(x)])
        return (torch.linspace(1, 2, len(flat), dtype=flat.dtype) * flat + (1 + flat.square()).sqrt() / 2).sum()

    endless = copy.copy(problem)
    vars(endless).update(loss=loss, rule=stop.never(), stop=stop.never())
    return endless


def _curves(kernel: Kernel, theta: Theta, noise: list[Tensor], nudge: float = 0.0) -> Tensor:
    """(run, step, 2): the change in the loss and the residual, with NaN after a run has stopped."""
    problem, horizon, n = kernel.problem, min(kernel.problem.t_max, _MOST_STEPS), 2
    given = GivenNoise([leaf[torch.arange(horizon) % len(leaf)].expand(n, horizon, *leaf.shape[1:]) for leaf in noise])
    start = None
    if nudge:
        with kernel.transition.context():
            start = torch.stack([problem.initial_point(trees.take(theta, i)) for i in range(n)])
        start = start + nudge * (1 + start.abs()) * torch.arange(1.0, 1 + problem.dimension).square().sin()
    stats, kept, _ = rollout(kernel, Batch(theta, n, noise=given, start=start, horizon=horizon), ["loss", "residual"])
    curves = torch.stack([kept["loss"].diff(dim=1, prepend=kept["loss"][:, :1]), kept["residual"]], -1).double()
    return torch.where((torch.arange(curves.shape[1]) <= stats["steps"][:, None])[..., None], curves, math.nan)


def _within(first: Tensor, second: Tensor, share: float) -> Tensor:
    """Entry by entry, over the length of `first`."""
    second = torch.nn.functional.pad(second, (0, 0, 0, first.shape[1] - second.shape[1]), value=math.nan)
    return (first - second).abs() <= share * first.abs()


def _kernels(kernel: Kernel, endless: bool) -> dict[str, Kernel]:
    kernels = {"probes": kernel}
    if endless:
        with contextlib.suppress(ValueError):  # An algorithm may be written for its own problem's loss alone.
            kernels["endless"] = Kernel(_endless(kernel.problem), kernel.algorithm, detailed=False)
            kernels["endless"].quiet = True
    return kernels


def record(kernel: Kernel, theta: Theta, endless: bool) -> dict[str, Any]:
    """What `differ` needs. Entries of a curve that rounding could change are NaN."""
    size = sum(leaf.numel() for leaf in trees.leaves(kernel.noise.example))
    steps = min(max(_MOST_NOISE // max(size, 1), 1), kernel.problem.t_max)
    noise, curves = [leaf.contiguous() for leaf in kernel.noise.draw_leaves(steps, 0)], {}
    for name, runner in _kernels(kernel, endless).items():
        curve = _curves(runner, theta, noise)
        nudged = _curves(runner, theta, noise, _NUDGE)
        if torch.equal(curve.nan_to_num(), nudged.nan_to_num()):  # The algorithm ignores its start.
            moved = {key: part * (1 + _NUDGE) if part.is_floating_point() else part for key, part in theta.items()}
            nudged = _curves(runner, moved, noise)
        stays = _within(curve, nudged, _STAYS)
        is_stable = stays.any(-1, keepdim=True).cumprod(1).bool() & stays & _is_resolved(curve, kernel.problem)
        curves[name] = torch.where(is_stable, curve, math.nan).float()
    return {"program": _program(kernel), "noise": noise, "curves": curves}


def _is_resolved(curve: Tensor, problem: Problem) -> Tensor:
    """Whether a value is more than rounding, which is what is left near a solution or after one huge drop."""
    sizes = curve.nan_to_num(0, 0, 0).abs()
    above_floor = sizes > torch.finfo(problem.dtype).eps ** 0.5 * sizes.amax(1, keepdim=True)
    gradual = sizes[..., 1:] >= _LARGEST_DROP * torch.cat([sizes[:, :1, 1:], sizes[:, :-1, 1:]], 1)
    return above_floor & gradual.cumprod(1).bool()


def _program(kernel: Kernel) -> list[str] | None:
    return kernel.graphs and [graph.digest() for graph in kernel.graphs]


def differ(kernel: Kernel, theta: Theta, saved: dict[str, Any]) -> bool:
    """Whether the kernel's runs are not those that `record` saw."""
    if saved["program"] is not None and saved["program"] == _program(kernel):
        return False
    kernels = _kernels(kernel, "endless" in saved["curves"])
    for name, curve in saved["curves"].items():
        if name not in kernels:
            return True
        now, tolerance = _curves(kernels[name], theta, saved["noise"]), kernels[name].problem.rule.tolerance
        agrees, steps = _within(curve.double(), now, _AGREES), min(curve.shape[1], now.shape[1])
        # A direct method may be solved at once, with a residual that is nothing but rounding.
        agrees[:, :steps, 1] |= torch.maximum(curve[:, :steps, 1], now[:, :steps, 1]) < tolerance
        if (curve.isfinite() & ~agrees).any():
            return True
    return False
