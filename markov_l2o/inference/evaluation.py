"""Running many values of α on shared problems, and scoring the runs."""

from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..certificates.questions import Average
from ..engine.kernel import Kernel
from ..engine.rollout import Batch
from ..engine.run_time import RunTime
from ..interface.instances import Theta
from ..interface.stop import Rule
from ..process.blocks import Block, Problems, map_blocks
from ..process.runs import Runs, run
from ..utils import trees
from .answers import Answers
from .checkpoint import Tensors
from .distributions import Discrete, Drawn
from .parameter_space import ParameterSpace
from .training import Training

_TIE_BREAK = 0.02
"""The weight of the stopping time beside another objective. It orders runs that the objective cannot tell apart."""

_SECONDS_PER_CALL = 0.006
"""Python's own work in one evaluation and the step of SVI around it."""


def smooth_steps(rule: Rule, horizon: int, runs: Runs) -> Tensor:
    """The stopping time, made continuous and continued past the horizon, so that it is nowhere flat.

    A solved run is credited with the part of its last step that it did not need. A time-out gets one to three
    horizons, by how far its residual still has to fall. A divergence gets four to five, by how long it lasted.
    """
    first, last = (rule.log_error(runs.stats[name].double()) for name in ("first_residual", "residual"))
    left = rule.log_distance(last) if rule.tolerance > -torch.inf else rule.log_distance(first) - (first - last)
    spare = (-left * runs.steps / (first - last)).nan_to_num(0, 0, 0).clamp(0, 1)
    left = (left / rule.log_distance(first)).nan_to_num(9, 9, 0).clamp_min(0)
    late = torch.where(runs.diverged, 5 - runs.steps / horizon, torch.where(left < 1, 1 + 2 * left, 4 - 1 / left))
    return torch.where(runs.finished, runs.steps - runs.solved * spare / 2, horizon * late)


class Scores(NamedTuple):
    """For each run: the objective's `values`, in [0, 1], and `guidance`, which is the same but nowhere flat.

    `steps` is the stopping time and `taken` the steps that were really taken. `failed` tells the runs that score worst.
    `x` is the last iterate, or is empty if it was not asked for.
    """

    values: Tensor
    guidance: Tensor
    steps: Tensor
    taken: Tensor
    failed: Tensor
    x: Tensor

    @classmethod
    def empty(cls) -> "Scores":
        """Those of no runs."""
        return cls(*(torch.zeros(0) for _ in cls._fields))


class Evaluator:
    """Rollouts of one algorithm, at given latent vectors, on some of the `problems`, scored by the `objective`.

    A run whose loss is worse than that of the reference's `answers` counts as failed.
    """

    def __init__(
        self,
        space: ParameterSpace,
        objective: Average,
        problems: Problems,
        training: Training,
        answers: Answers | None = None,
    ) -> None:
        self.space, self.objective, self.problems, self.training = space, objective, problems, training
        self.answers = answers

    def on(self, objective: Average, problems: Problems) -> "Evaluator":
        """The same build, for other problems."""
        other = Evaluator(self.space, objective, problems, self.training)
        other.kernel = self.kernel
        return other

    @cached_property
    def kernel(self) -> Kernel:
        algorithm = Drawn(self.space, Discrete(self.space.moments[0][None], torch.zeros(1)))
        kernel = self.training.kernel(self.space.problem, algorithm, self.objective.needs_details)
        self.training.spent += self.training.setting_up(kernel)
        return kernel

    @property
    def run_time(self) -> RunTime:
        return self.training.run_time(self.kernel)

    def affordable(self, seconds: float, steps: float) -> int:
        """How many runs of so many steps fit in `seconds`."""
        return int(seconds / (self.run_time.of(steps) + self.objective.seconds(None)))

    def __call__(self, latents: Tensor, rows: Tensor, horizon: int | None = None, keep_x: bool = False) -> Scores:
        """Run vector i on the problems `rows[i]`, or every vector on the same `rows`. Each score has a row for each."""
        rows, horizon = rows.expand(len(latents), -1), horizon or self.space.problem.t_max
        task = partial(_run_block, self.kernel, self.objective, keep_x)
        results = self.training.once(partial(self._run, task, latents, rows, horizon))
        return Scores(**{name: values.unflatten(0, rows.shape) for name, values in results.items()})

    def _run(self, task: "partial[Scores]", latents: Tensor, rows: Tensor, horizon: int) -> Tensors:
        theta = self.problems.head(int(rows.max()) + 1)

        def job(block: Block) -> _Job:
            index = torch.arange(block.first, block.first + block.n)
            used, owner = (index // rows.shape[1]).unique(return_inverse=True)
            own = rows.flatten()[index]
            answers = self.answers and self.answers.take(own)
            return _Job(block, trees.take(theta, own), latents[used], owner, horizon, answers)

        jobs = map(job, Problems(self.space.problem, rows.numel(), self.training.next_seed()).blocks())
        results = trees.concatenate(list(map_blocks(task, jobs, self.training.executor)))
        taken, run_time = results.taken.double(), self.run_time
        runs = len(taken) * (run_time.of(float(taken.mean())) + self.objective.seconds(None))
        self.training.spent += _SECONDS_PER_CALL + runs + run_time.overhead * float(taken.max())
        return results._asdict()


class _Job(NamedTuple):
    """Run i of the block has the latent vector number `owner[i]`."""

    block: Block
    theta: Theta
    latents: Tensor
    owner: Tensor
    horizon: int
    answers: Answers | None


def _run_block(kernel: Kernel, objective: Average, keep_x: bool, job: _Job) -> Scores:
    block, theta, latents, owner, horizon, answers = job
    alpha = trees.take(kernel.own(kernel.alpha.given({"latent": latents})), owner) if kernel.varying else {}
    runs = run(kernel, Batch(theta, block.n, block.seed, alpha=alpha, horizon=horizon), ("x", *objective.keep))
    values, time = objective.measure(runs, 0)[0], smooth_steps(kernel.problem.rule, horizon, runs) / runs.setting.t_max
    worse = torch.zeros_like(runs.solved)
    if answers is not None:
        worse = runs.solved & answers.are_better(runs.final_loss, runs.flat_x)
        values, time = values.where(~worse, 1.0), time.where(~worse, 2 * horizon / runs.setting.t_max)
    guidance = time if objective.is_time else values + _TIE_BREAK * torch.where(runs.solved | runs.failed, time, 1.0)
    x = runs.flat_x if keep_x else torch.zeros(len(runs), 0)
    return Scores(values, guidance, runs.stopping_time, runs.steps, runs.scores_worst() | worse, x)
