"""Finding a tolerance that runs will not reach, before hours are spent on a step limit in the millions."""

import math
import time

import torch

from ..utils import trees
from ..utils.isolation import cores
from .kernel import Kernel
from .rollout import Batch, rollout
from .stats import Status

_LONG = 50_000
"""Below this step limit, the runs themselves show soon enough that they time out."""

_TRIAL_SECONDS, _PATIENCE_SECONDS = 4.0, 40.0
"""The most that one trial takes, and the time above which a hopeless job is refused and not just run."""
_FIRST_HORIZON, _GROWTH = 64, 3
"""The steps of the first trial, and the factor by which each further one is longer."""


def require_reachable(kernel: Kernel, n: int) -> None:
    """Raise if n runs would take long, and no example is solved or on course to be within `t_max` steps.

    A clock limits the trial, but it decides only whether the job starts, and never a result.
    """
    problem, rule, count = kernel.problem, kernel.problem.rule, len(kernel.problem.examples)
    if problem.t_max < _LONG or rule.is_never:
        return
    theta, horizon, errors = trees.stack(problem.examples), _FIRST_HORIZON, []
    assert kernel.runner  # The build must not count as time spent on steps.
    while True:
        began = time.monotonic()
        stats = rollout(kernel, Batch(theta, count, horizon=horizon)).stats
        seconds, going = time.monotonic() - began, stats["status"] == Status.TIMED_OUT.value
        errors.append(rule.log_error(stats["residual"].double()))
        if (stats["status"] == Status.SOLVED.value).any() or not going.any():
            return
        if len(errors) > 2 and (horizon == problem.t_max or seconds * _GROWTH > _TRIAL_SECONDS):
            break
        horizon = min(horizon * _GROWTH, problem.t_max)
    # Each stretch is three times as long as the last. It gains three times as much if convergence is linear, as much
    # if it follows a power of t, and less on the way to a plateau. At the limit of rounding, gains only jitter.
    earlier, later = errors[-3] - errors[-2], errors[-2] - errors[-1]
    growth, stretches = (later / earlier).clamp(0, _GROWTH), math.ceil(math.log(problem.t_max / horizon, _GROWTH))
    to_come = sum(later * growth**stretch for stretch in range(1, stretches + 1))
    on_course = going & (later > 0) & (to_come >= rule.log_distance(errors[-1]))
    expected = seconds * problem.t_max / horizon * n / count * min(count, cores()) / cores()
    if expected > _PATIENCE_SECONDS and 2 * on_course.sum() <= going.sum():
        least = float(torch.where(going, stats["residual"], torch.inf).min())
        raise ValueError(
            f"no run met the stopping rule ({rule}) within {horizon:,} steps, or is on course to: the least "
            f"{rule.quantity} was {least:.3g}. Taking {n:,} runs to t_max = {problem.t_max:,} would need about "
            f"{expected / 60:,.0f} minutes. Loosen the tolerance, lower t_max or try another algorithm."
        )
