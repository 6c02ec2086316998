"""Priors and posteriors: laws of a chart's latent vector z, with exact densities."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..interface.algorithm import Algorithm, Alpha, Examples, Seen, Wrapper
from ..interface.problem import Problem
from .chart import Chart


class _Measure(dist.TorchDistribution):
    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = dist.constraints.real_vector

    def __init__(self, size: int) -> None:
        super().__init__(event_shape=torch.Size([size]), validate_args=False)


class Table(_Measure):
    """A law on finitely many distinct `points`."""

    has_enumerate_support = True

    def __init__(self, points: Tensor, logits: Tensor) -> None:
        self.points, self.logits = points, logits.log_softmax(0)
        super().__init__(points.shape[1])

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self.points

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.points[dist.Categorical(logits=self.logits).sample(sample_shape)]

    def log_prob(self, value: Tensor) -> Tensor:
        rows = value.reshape(math.prod(value.shape[:-1]), value.shape[-1])
        matches = torch.stack([(self.points == row).all(1) for row in rows])
        return torch.where(matches, self.logits, -math.inf).amax(1).reshape(value.shape[:-1])


class Traced(_Measure):
    """The law of a Pyro program on the chart's sites, by default the algorithm's own prior."""

    def __init__(self, chart: Chart, program: Callable[[], Any] | None = None) -> None:
        self.chart, self.program = chart, program
        super().__init__(chart.size)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draws = torch.stack([self.chart.draw(self.program) for _ in range(math.prod(sample_shape))])
        if draws.isnan().any():
            raise ValueError("the guide draws values outside the prior's support; give its sites the prior's supports")
        return draws.detach().reshape(*sample_shape, self.chart.size)

    def log_prob(self, value: Tensor) -> Tensor:
        densities = [self.chart.log_density(z, self.program) for z in value.reshape(-1, self.chart.size)]
        return torch.stack(densities).reshape(value.shape[:-1])


class Gaussian(_Measure):
    """The normal law with covariance diag(scale²) + factor·factorᵀ, or with the Cholesky factor `scale`."""

    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, factor: Tensor | None = None) -> None:
        self.loc, self.scale, self.factor = loc, scale, factor
        self.law: Any
        if factor is not None:
            self.law = dist.LowRankMultivariateNormal(loc, factor, scale.square(), validate_args=False)
        elif scale.dim() == 2:
            self.law = dist.MultivariateNormal(loc, scale_tril=scale, validate_args=False)
        else:
            self.law = dist.Normal(loc, scale, validate_args=False).to_event(1)
        super().__init__(len(loc))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.law.rsample(torch.Size(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.law.log_prob(value)


def own_prior(chart: Chart) -> Any:
    return Gaussian(*chart.moments) if chart.gaussian else Traced(chart)


def kl_divergence(posterior: Any, prior: Any) -> float:
    """KL(ρ‖π) in closed form, for two tables or two normal laws of which π is diagonal."""
    if isinstance(posterior, Table):
        return float((posterior.logits.exp() * (posterior.logits - prior.logits)).nansum())
    cross_entropy = (posterior.law.variance / prior.scale**2).sum() / 2 - prior.log_prob(posterior.loc)
    return max(float(cross_entropy - posterior.law.entropy()), 0.0)


@dataclass(frozen=True, eq=False)
class Drawn(Wrapper):
    """The chart's algorithm, with α drawn through `measure`. Its one site is `latent`."""

    chart: Chart
    measure: Any
    data: Seen = field(default_factory=Seen)

    @property
    def inner(self) -> Algorithm:  # type: ignore[override]
        return self.chart.algorithm

    def prior(self, problem: Problem) -> Alpha:
        return self.chart.alpha(pyro.sample("latent", self.measure) if self.chart.size else torch.zeros(0))

    def calibrate(self, problem: Problem, examples: Examples) -> Alpha:
        return {}
