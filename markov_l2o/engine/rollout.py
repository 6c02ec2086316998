"""The one rollout behind sampling, training, certifying and solving. Its shards run side by side on all cores."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..interface.algorithm import Alpha
from ..interface.instances import Theta
from ..utils import trees
from ..utils.isolation import cores, lock_is_held, plain_torch, seeded
from .as_written import require_same_start
from .draws import Draws, Noise
from .gradients import require_true
from .job import CURVE_FIELDS, Job
from .kernel import Kernel
from .native.runner import Native
from .stats import Stats, Status
from .transition import Start

_LARGEST_FREED = 31 * 2**20
"""Once glibc has freed a block this large, it stops returning each temporary's pages to the system."""


@dataclass(frozen=True, eq=False)
class Batch:
    """n problems, and what else is given for their runs, with a row for each run.

    α and η that are not given are drawn from `seeds`: one for the whole batch, or one for each run.
    """

    theta: Theta
    n: int
    seeds: int | Sequence[int] = 0
    alpha: Alpha | None = None
    noise: Noise | None = None
    start: Tensor | None = None
    horizon: int | None = None


class Outcome(NamedTuple):
    """`kept` holds what was asked for, and `error` the exception of the first run that raised one."""

    stats: Stats
    kept: dict[str, Any]
    error: str | None


def rollout(kernel: Kernel, batch: Batch, keep: Collection[str] = ()) -> Outcome:
    """Take each run of the batch from its start to its stop."""
    problem, runner, n = kernel.problem, kernel.runner, batch.n
    if isinstance(runner, Native) and not CURVE_FIELDS.keys() & set(keep):
        runner = runner.for_batch(n)
    horizon, alphas = batch.horizon or problem.t_max, {}
    noise = None
    if trees.leaves(kernel.layout.eta):
        noise = batch.noise or Draws(kernel.noise, n, batch.seeds, problem.t_max)

    def run(runs: range) -> None:
        with plain_torch():
            start = _start(kernel, batch, runs, horizon)
            if "alpha" in keep:
                alphas[runs.start] = start.alpha
            runner.run(job, runs, trees.leaves(start))

    with plain_torch():
        problem.check(batch.theta)
        torch.empty(_LARGEST_FREED, dtype=torch.uint8)
        job, size = Job.empty(kernel.layout.stats, n, horizon, keep, noise), runner.shard_size(n, cores())
        shards = [range(first, min(first + size, n)) for first in range(0, n, size)]
        # Under the lock, another thread could not draw from users' programs.
        _side_by_side(run, shards, job, min(cores(), len(shards)) if runner.threaded and not lock_is_held() else 1)
        if kernel.graphs is None:
            require_same_start(kernel.transition, kernel.layout)
        _verify_solutions(kernel, batch, job)
        kept = {"theta": batch.theta, "x": problem.unflatten(job.stats["x"])} | _curves(kernel, job)
        if alphas:
            kept["alpha"] = trees.concatenate([alphas[first] for first in sorted(alphas)])
    stats = {name: value for name, value in job.stats.items() if name not in ("x", "horizon")}
    first_error = job.errors[min(job.errors)] if job.errors else None
    return Outcome(stats, {name: kept[name] for name in kept if name in keep}, first_error)


def _verify_solutions(kernel: Kernel, batch: Batch, job: Job) -> None:
    """Where the gradient could miss part of the loss, differences must agree wherever a rule or an event uses it."""
    if kernel.transition.derivatives.needs_checking and (
        kernel.problem.rule.uses_gradient or kernel.transition.detailed
    ):
        status = job.stats["status"]
        judged = status != Status.DIVERGED.value if kernel.transition.detailed else status == Status.SOLVED.value
        with seeded(0), kernel.transition.context():
            for run in judged.nonzero()[:, 0].tolist():
                theta = kernel.layout.start.theta | trees.take(batch.theta, run)
                require_true(kernel.transition.oracle(theta), job.stats["x"][run])


def _start(kernel: Kernel, batch: Batch, runs: range, horizon: int) -> Start:
    rows, example = slice(runs.start, runs.stop), kernel.layout.start
    if not kernel.varying:
        alpha = {}
    elif batch.alpha is None:
        leaves = Draws(kernel.alpha, batch.n, batch.seeds).stretch(np.array(runs), 0)[1]
        alpha = kernel.own(trees.like(kernel.alpha.example, [leaf[:, 0] for leaf in leaves]))
    else:
        alpha = trees.take(kernel.own(batch.alpha), rows)
    x = example.x if batch.start is None else batch.start[rows]
    theta = {key: batch.theta[key][rows] if key in batch.theta else like for key, like in example.theta.items()}
    start = Start(torch.tensor(horizon), torch.tensor(batch.start is not None), x, theta, alpha)
    return trees.apply(lambda leaf, like: leaf.to("cpu", like.dtype).expand(len(runs), *like.shape), start, example)


def _side_by_side(run: Callable[[range], None], shards: Sequence[range], job: Job, threads: int) -> None:
    """Each thread takes the next shard until none is left. The caller's thread is one of them, and sees Ctrl-C."""
    waiting = iter(shards)

    def work() -> None:
        try:
            while not job.cancelled and (runs := next(waiting, None)):
                run(runs)
        except BaseException:
            job.cancelled = True
            raise

    if threads == 1:
        return work()
    with ThreadPoolExecutor(threads - 1) as pool:
        try:
            futures = [pool.submit(work) for _ in range(threads - 1)]
            work()
            for future in futures:
                future.result()
        finally:
            job.cancelled = True
    return None


def _curves(kernel: Kernel, job: Job) -> dict[str, Any]:
    """Each run holds its last value after its stop."""
    curves, steps = {}, job.stats["steps"]
    for name, source in CURVE_FIELDS.items():
        if source in job.curves:
            last, length = job.stats[source][:, None], int(steps.max()) + 1
            stopped = (torch.arange(length) >= steps[:, None]).reshape(len(steps), length, *[1] * (last.dim() - 2))
            curve = torch.where(stopped, last, job.curves[source][:length].transpose(0, 1))
            curves[name] = kernel.problem.unflatten(curve) if name == "iterates" else curve
    return curves
