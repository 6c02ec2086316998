"""The Markovian model with the PAC-Bayes bound as its factor.

The factor is Σ ln(1 − γ·X_n) over N problems by default. Minus the model's ELBO is then N·ρ[G_γ] + KL(ρ‖π), of which
the bound is an increasing function. SVI only chooses ρ: a certificate is computed afterwards, from the true functional.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from ..certificates.data_split import Split
from ..certificates.questions import Average
from ..engine.kernel import Kernel
from ..interface.algorithm import Algorithm, Alpha, Examples, Wrapper
from ..interface.problem import Problem
from ..interface.seen import Seen
from ..process.model import ALPHA, Model
from ..process.runs import Runs
from .distributions import Drawn
from .evaluation import Evaluator
from .parameter_space import ParameterSpace
from .pathwise import UNROLL, Pool, can_differentiate
from .prior import SMALL_TOTAL
from .search import utilities
from .training import Tensors, Training

_MOST_WARM_UPS = 80
_FLAT = 0.9
"""If a greater share of runs scores worst, the factor cannot tell one α from another."""

_RANK_WEIGHT = 200
"""In nats. It lets the ranks outweigh the KL of a prior that is several deviations from any α that works."""


class BoundModel(Model):
    """A `Model` whose n problems are a mini-batch of the N in `data`, and add the factor `objective`.

    `is_warming_up` tells that the last estimate saw almost no run succeed, and ranked α by how close its runs came.
    """

    def __init__(
        self, kernel: Kernel, objective: Average, data: Split, training: Training, keep: Collection[str] = ()
    ) -> None:
        super().__init__(kernel, {*keep, *objective.keep}, data.test.data)
        self.objective, self.data, self.training = objective, data, training
        self.warm_ups_left, self.is_warming_up = _MOST_WARM_UPS, False
        self._generator = training.generator()
        self._exact: tuple[Tensor, Tensor] | None = None

    def __call__(self, n: int = 1) -> Runs:
        runs = super().__call__(n)
        pyro.factor("objective", self._log_factor(_values(self.objective, runs)["values"]))
        return runs

    def posterior(self, guide: Callable[[int], Any]) -> Algorithm:
        """The algorithm with a fresh α from `guide` for each problem, at the guide's present parameters."""
        with poutine.block():
            nodes: Any = poutine.trace(guide, param_only=True).get_trace(1).nodes
        parameters = {name: site["value"].detach().clone() for name, site in nodes.items() if site["type"] == "param"}
        return Guided(self.kernel.algorithm, guide, parameters, self.data.used)

    @cached_property
    def space(self) -> ParameterSpace:
        algorithm = self.kernel.algorithm
        return algorithm.space if isinstance(algorithm, Drawn) else ParameterSpace(self.kernel.problem, algorithm)

    @cached_property
    def evaluate(self) -> Evaluator:
        detailed = self.objective.name not in ("stopping_time", "solved")
        return Evaluator(self.space, self.data.test.affordable_head()[0], self.training, detailed)

    @cached_property
    def suits_pathwise_gradients(self) -> bool:
        """Score functions are too noisy for a large α."""
        return self.space.size > SMALL_TOTAL and can_differentiate(self.evaluate.kernel)

    @property
    def _rows(self) -> Tensor:
        return torch.arange(self.data.test.affordable)

    def latents(self, values: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """For particles along the first axis of each of α's sites, their coordinates and their prior log density."""
        if isinstance(algorithm := self.kernel.algorithm, Drawn):
            return values["latent"], algorithm.distribution.log_prob(values["latent"])
        particles = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
        return torch.stack([*map(self.space.encode, particles)]), torch.stack([*map(self.space.log_prob, particles)])

    def _log_factor(self, values: Tensor) -> Tensor:
        """The factor of N problems, from the values of some along the last axis."""
        assert self.objective.theorem is not None
        n = self.data.test.n
        return n * torch.from_numpy(self.objective.theorem.log_factor(values.numpy(), n)).mean(-1)

    def _results(self, latents: Tensor, rows: Tensor) -> Tensors:
        return self.evaluate(latents, rows, measure=partial(_values, self.objective), keep=self.objective.keep)

    def exact_factors(self, latents: Tensor) -> Tensor:
        """From all the problems. They are computed once for a finite family."""
        if self._exact is None or not torch.equal(self._exact[0], latents):
            self._exact = latents, self._log_factor(self._results(latents, self._rows)["values"])
        return self._exact[1]

    def sampled_factors(self, latents: Tensor, n: int) -> Tensor:
        """From n problems that all the particles share."""
        results = self._results(latents, torch.randperm(len(self._rows), generator=self._generator)[:n])
        is_flat = min((results["values"] == 1).double().mean(), (~results["solved"]).double().mean()) > _FLAT
        self.is_warming_up = bool(is_flat and self.warm_ups_left)
        self.warm_ups_left -= self.is_warming_up
        ranks = utilities(results["effort"].mean(1)) if self.is_warming_up else 0
        return self._log_factor(results["values"]) + _RANK_WEIGHT * ranks

    @cached_property
    def _pool(self) -> Pool:
        return Pool(self.evaluate, self._rows, self.kernel.problem.t_max)

    def smooth_factor(self, z: Tensor) -> Tensor:
        """The factor for a smooth estimate of τ: the log distance to the tolerance over the log decay in a step."""
        pool, t_max = self._pool, self.kernel.problem.t_max
        gradient, decay = pool.gradient(z)
        decay = max(decay, pool.distance / t_max)
        factor = self._log_factor(torch.tensor([min(pool.distance / decay / t_max, 1.0)], dtype=torch.float64))
        # The unrolled steps' mean log error is about −decay·(UNROLL + 1)/2, and the factor goes as 1/decay.
        return factor * (1 + gradient @ (z - z.detach()) / (decay * (UNROLL + 1) / 2))


def _values(objective: Average, runs: Runs) -> Tensors:
    return {"values": objective.measure(runs, 0)[0]}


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
