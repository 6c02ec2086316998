"""Priors and posteriors: distributions of α's latent vector z, with exact densities."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..interface.algorithm import Algorithm, Alpha, Wrapper
from ..interface.examples import Examples
from ..interface.problem import Problem
from ..interface.seen import Seen
from .parameter_space import ParameterSpace


class _Latent(dist.TorchDistribution):
    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = dist.constraints.real_vector

    def __init__(self, size: int) -> None:
        super().__init__(event_shape=torch.Size([size]), validate_args=False)


class Discrete(_Latent):
    """A distribution on finitely many distinct `points`."""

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


class Traced(_Latent):
    """The distribution of a Pyro program on α's sites, by default the algorithm's own prior."""

    def __init__(self, space: ParameterSpace, program: Callable[[], Any] | None = None) -> None:
        self.space, self.program = space, program
        super().__init__(space.size)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draws = torch.stack([self.space.draw(self.program) for _ in range(math.prod(sample_shape))])
        if draws.isnan().any():
            raise ValueError("the guide draws values outside the prior's support; give its sites the prior's supports")
        return draws.detach().reshape(*sample_shape, self.space.size)

    def log_prob(self, value: Tensor) -> Tensor:
        densities = [self.space.log_density(z, self.program) for z in value.reshape(-1, self.space.size)]
        return torch.stack(densities).reshape(value.shape[:-1])


class Gaussian(_Latent):
    """The normal distribution with covariance diag(scale²) + factor·factorᵀ, or with the Cholesky factor `scale`."""

    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, factor: Tensor | None = None) -> None:
        self.loc, self.scale, self.factor = loc, scale, factor
        self.normal: Any
        if factor is not None:
            self.normal = dist.LowRankMultivariateNormal(loc, factor, scale.square(), validate_args=False)
        elif scale.dim() == 2:
            self.normal = dist.MultivariateNormal(loc, scale_tril=scale, validate_args=False)
        else:
            self.normal = dist.Normal(loc, scale, validate_args=False).to_event(1)
        super().__init__(len(loc))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.normal.rsample(torch.Size(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.normal.log_prob(value)


def own_prior(space: ParameterSpace) -> Any:
    """The distribution of z under the algorithm's own `prior`."""
    return Gaussian(*space.moments) if space.gaussian else Traced(space)


def kl_divergence(posterior: Any, prior: Any) -> float:
    """KL(ρ‖π) in closed form, for two tables or two normal distributions of which π is diagonal."""
    if isinstance(posterior, Discrete):
        return float((posterior.logits.exp() * (posterior.logits - prior.logits)).nansum())
    cross_entropy = (posterior.normal.variance / prior.scale**2).sum() / 2 - prior.log_prob(posterior.loc)
    return max(float(cross_entropy - posterior.normal.entropy()), 0.0)


@dataclass(frozen=True, eq=False)
class Drawn(Wrapper):
    """An algorithm with α drawn from `distribution`. Its one site is `latent`."""

    space: ParameterSpace
    distribution: Any
    data: Seen = field(default_factory=Seen)

    @property
    def inner(self) -> Algorithm:  # type: ignore[override]
        return self.space.algorithm

    def prior(self, problem: Problem) -> Alpha:
        return self.space.alpha(pyro.sample("latent", self.distribution) if self.space.size else torch.zeros(0))

    def calibrate(self, problem: Problem, examples: Examples) -> Alpha:
        return {}
