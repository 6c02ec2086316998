"""The Markovian model with the PAC-Bayes bound as its factor.

The factor is Σ ln(1 − γ·X_n) over N problems by default. Minus the model's ELBO is then N·ρ[G_γ] + KL(ρ‖π), of which
the bound is an increasing function. SVI only chooses ρ: a certificate is computed afterwards, from the true functional.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from ..engine.kernel import Kernel
from ..interface.algorithm import Algorithm, Alpha, Wrapper
from ..interface.examples import Examples
from ..interface.problem import Problem
from ..interface.seen import Seen
from ..process.model import ALPHA, Model
from ..process.runs import Runs
from .distributions import Drawn
from .evaluation import Evaluator
from .pathwise import Pathwise

MOST_FOR_SCORES = 64
"""For more parameters than these, score-function gradients are too noisy to be the default."""

_MOST_WARM_UPS = 80
"""Steps of SVI that may go to finding any α that works. They do not count against its schedule."""
_FLAT = 0.9
"""If a greater share of runs scores worst, the factor cannot tell one α from another."""

_WARM_UP_NATS = 20
"""The spread of the factor while it is flat. It outweighs the KL of a prior that is several deviations from any α that
works."""

_NUDGE = 1e-6
"""For the factor's slope."""


class Tempering(NamedTuple):
    """A stage that certifies nothing is free to choose N, and so how sharply its factor prefers a better α.

    It takes the N at which 1% of the objective is worth `nats`/100, wherever α stands. The factor is then
    −nats·ln(mean X), on the problems `rows`. Runs are cut at `horizon`, beyond which X is extrapolated.
    """

    nats: float
    rows: Tensor
    horizon: int


class BoundModel(Model):
    """A `Model` whose n problems are a mini-batch of the evaluator's N, and add the factor `objective`.

    `is_warming_up` tells that the last estimate saw almost no run succeed, and scored α by how close its runs came.
    """

    def __init__(
        self,
        kernel: Kernel,
        evaluate: Evaluator,
        seen: Seen | None = None,
        keep: Collection[str] = (),
        tempering: Tempering | None = None,
    ) -> None:
        super().__init__(kernel, {*keep, *evaluate.objective.keep}, evaluate.problems.data)
        self.evaluate, self.seen, self.tempering = evaluate, seen or Seen(), tempering
        self.rows = torch.arange(evaluate.problems.affordable) if tempering is None else tempering.rows
        self.pathwise = Pathwise(evaluate, self.rows, tempering.horizon if tempering else kernel.problem.t_max)
        self.warm_ups_left, self.is_warming_up = _MOST_WARM_UPS, False
        self._generator = evaluate.training.generator()
        self._exact: tuple[Tensor, Tensor] | None = None

    def __call__(self, n: int = 1) -> Runs:
        runs = super().__call__(n)
        pyro.factor("objective", self.log_factor(self.evaluate.objective.measure(runs, 0)[0]))
        return runs

    def posterior(self, guide: Callable[[int], Any]) -> Algorithm:
        """The algorithm with a fresh α from `guide` for each problem, at the guide's present parameters."""
        with poutine.block():
            nodes: Any = poutine.trace(guide, param_only=True).get_trace(1).nodes
        parameters = {name: site["value"].detach().clone() for name, site in nodes.items() if site["type"] == "param"}
        return Guided(self.kernel.algorithm, guide, parameters, self.seen)

    @property
    def suits_pathwise_gradients(self) -> bool:
        return self.evaluate.space.size > MOST_FOR_SCORES and self.pathwise.is_possible

    def latents(self, values: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """For particles along the first axis of each of α's sites, their coordinates and their prior log density."""
        if isinstance(algorithm := self.kernel.algorithm, Drawn):
            return values["latent"], algorithm.distribution.log_prob(values["latent"])
        space, rows = self.evaluate.space, zip(*values.values(), strict=True)
        particles = [dict(zip(values, row, strict=True)) for row in rows]
        return torch.stack([*map(space.encode, particles)]), torch.stack([*map(space.log_prob, particles)])

    def log_factor(self, values: Tensor) -> Tensor:
        """The factor of N problems, from the values of some along the last axis."""
        if self.tempering is not None:
            return -self.tempering.nats * values.mean(-1).clamp_min(torch.finfo(values.dtype).eps).log()
        theorem, n = self.evaluate.objective.theorem, self.evaluate.problems.n
        assert theorem is not None
        return n * torch.from_numpy(theorem.log_factor(values.numpy(), n)).mean(-1)

    def exact_factors(self, latents: Tensor) -> Tensor:
        """From all the problems. They are computed once for a finite family."""
        if self._exact is None or not torch.equal(self._exact[0], latents):
            self._exact = latents, self.log_factor(self.evaluate(latents, self.rows).values)
        return self._exact[1]

    def sampled_factors(self, latents: Tensor, n: int) -> Tensor:
        """From n problems that all the particles share."""
        rows = self.rows[torch.randperm(len(self.rows), generator=self._generator)[:n]]
        results = self.evaluate(latents, rows, self.tempering and self.tempering.horizon)
        if self.tempering is not None:
            return self.log_factor(results.guidance)
        self.is_warming_up = bool((results.values == 1).double().mean() > _FLAT and self.warm_ups_left)
        self.warm_ups_left -= self.is_warming_up
        closeness = -results.guidance.mean(1)
        closeness = ((closeness - closeness.mean()) / closeness.std()).nan_to_num(0, 0, 0)
        return self.log_factor(results.values) + self.is_warming_up * _WARM_UP_NATS * closeness

    def smooth_factor(self, z: Tensor) -> Tensor:
        """The factor at a smooth estimate of the objective, with its gradient in z."""
        value, log_gradient = self.pathwise.estimate(z)
        factor, nearby = self.log_factor(value * torch.tensor([[1.0], [1 - _NUDGE]], dtype=torch.float64))
        return factor + (factor - nearby) / _NUDGE * (log_gradient @ (z - z.detach()))


@dataclass(frozen=True, eq=False)
class Guided(Wrapper):
    """`inner` with α from a guide of `ml.model`. Its sites are those at which the guide really draws."""

    inner: Algorithm
    guide: Callable[[int], Any]
    parameters: dict[str, Tensor]
    data: Seen

    def prior(self, problem: Problem) -> Alpha:
        def is_derived(site: Any) -> bool:
            return site["type"] == "param" or isinstance(site["fn"], dist.Delta)

        with poutine.block(hide_fn=is_derived), poutine.substitute(data=self.parameters):
            nodes: Any = poutine.trace(self.guide).get_trace(1).nodes
        values = {name.removeprefix(ALPHA): site["value"] for name, site in nodes.items() if name.startswith(ALPHA)}
        with poutine.block(), poutine.condition(data=values):
            return self.inner.prior(problem)

    def calibrate(self, problem: Problem, examples: Examples) -> Alpha:
        return {}
