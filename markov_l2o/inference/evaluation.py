"""Running many values of α on shared problems."""

from collections.abc import Callable, Collection
from functools import cached_property, partial

import torch
from torch import Tensor

from ..engine.kernel import Kernel
from ..engine.rollout import Batch
from ..interface.instances import Theta
from ..interface.stop import Rule
from ..process.blocks import Block, Problems, map_blocks
from ..process.runs import Runs, run
from ..utils import trees
from .distributions import Discrete, Drawn
from .parameter_space import ParameterSpace
from .training import Tensors, Training

Measure = Callable[[Runs], Tensors]


def effort(rule: Rule, horizon: int, runs: Runs) -> Tensor:
    """The stopping time, continued past the horizon so that it is never flat.

    Time-outs rank by how far their residual still has to fall. Divergences come last, by how long they lasted.
    """
    first, last = (rule.log_error(runs.stats[name].double()) for name in ("first_residual", "residual"))
    distance = rule.log_distance(first)
    left = (1 - (first - last) / distance).nan_to_num(9, 9, 0).clamp_min(0)
    late = torch.where(runs.diverged, 5 - runs.steps / horizon, 1 + torch.where(left < 1, 2 * left, 3 - 1 / left))
    return torch.where(runs.solved, runs.steps, horizon * late)


class Evaluator:
    """Rollouts of one chart's algorithm, at given latent vectors, on rows of `theta`."""

    def __init__(self, space: ParameterSpace, theta: Theta, training: Training, detailed: bool = False) -> None:
        self.space, self.theta, self.training, self.detailed = space, theta, training, detailed

    @cached_property
    def kernel(self) -> Kernel:
        algorithm = Drawn(self.space, Discrete(self.space.moments[0][None], torch.zeros(1)))
        return self.training.kernel(self.space.problem, algorithm, self.detailed)

    def __call__(
        self,
        latents: Tensor,
        rows: Tensor,
        horizon: int | None = None,
        measure: Measure | None = None,
        keep: Collection[str] = (),
    ) -> Tensors:
        """Run vector i on the problems `rows[i]`, or every vector on the same `rows`.

        Each result has a row for each vector: `effort`, `steps` (the stopping time), `solved` and what `measure` adds.
        """
        rows, horizon = rows.expand(len(latents), -1), horizon or self.space.problem.t_max
        results = self.training.once(partial(self._run, latents, rows, horizon, measure, keep))
        return {name: values.unflatten(0, rows.shape) for name, values in results.items()}

    def _run(
        self, latents: Tensor, rows: Tensor, horizon: int, measure: Measure | None, keep: Collection[str]
    ) -> Tensors:
        def job(block: Block) -> tuple[Block, Theta, Tensor, Tensor, int]:
            index = torch.arange(block.first, block.first + block.n)
            used, owner = (index // rows.shape[1]).unique(return_inverse=True)
            return block, trees.take(self.theta, rows.flatten()[index]), latents[used], owner, horizon

        jobs = map(job, Problems(self.space.problem, rows.numel(), self.training.next_seed()).blocks())
        parts = list(map_blocks(partial(_run_block, self.kernel, measure, keep), jobs, self.training.executor))
        for steps in (part.pop("taken") + 1 for part in parts):
            longest = int(steps.max())
            self.training.spent += 0.02 + longest * self.kernel.seconds(1.3 * float(steps.sum()) / longest)
        return trees.concatenate(parts)


def _run_block(
    kernel: Kernel, measure: Measure | None, keep: Collection[str], job: tuple[Block, Theta, Tensor, Tensor, int]
) -> Tensors:
    block, theta, latents, owner, horizon = job
    alpha = trees.take(kernel.own(kernel.alpha.given({"latent": latents})), owner) if kernel.varying else {}
    runs = run(kernel, Batch(theta, block.n, block.seed, alpha=alpha, horizon=horizon), keep)
    results = {"effort": effort(kernel.problem.rule, horizon, runs), "steps": runs.stopping_time, "solved": runs.solved}
    return results | {"taken": runs.steps} | (measure(runs) if measure else {})
