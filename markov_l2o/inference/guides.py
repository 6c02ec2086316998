"""Families for the posterior. `learn(guide=...)` takes one of these, or one of the user's own."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import pyro
import torch
from torch import Tensor

from ..utils.errors import MistakeError, whole_number
from .distributions import Discrete, Gaussian, Traced
from .parameter_space import ParameterSpace

MAX_CANDIDATES = 1024


"""A finite family is run on every problem, so its cost grows with its size."""


class Family(ABC):
    """A family of posteriors on α's latent vector z, whose members SVI chooses among by their `pyro.param`s."""

    is_reparameterised: ClassVar[bool] = True

    @property
    def runs_per_problem(self) -> int:
        """The values of α that are run on each certification problem."""
        return 1

    def sets_spread(self, parameter: str) -> bool:
        """Whether the `pyro.param` of this name sets the guide's spread, going by the names that Pyro's guides use."""
        return "scale" in parameter or "factor" in parameter

    def keeps_own_prior(self, space: ParameterSpace) -> bool:
        """Whether the family is written for the algorithm's own prior, which training must then leave alone."""
        return False

    def restricted(self, space: ParameterSpace, prior: Any) -> Any:
        """The prior that the posterior is compared with. It may draw random numbers, but sees no problems."""
        return prior

    @abstractmethod
    def posterior(self, space: ParameterSpace, prior: Any) -> Any:
        """A distribution of z at the current values of its `pyro.param`s."""

    def parameters(self, space: ParameterSpace, posterior: Any) -> dict[str, Tensor]:
        """What users can read of a fitted posterior: each site's mean and deviation, in unconstrained coordinates."""
        moments = {"loc": posterior.normal.mean, "scale": posterior.normal.stddev}
        return {f"{name}.{kind}": part for kind, z in moments.items() for name, part in space.split(z).items()}


def prior_moments(space: ParameterSpace, prior: Any) -> tuple[Tensor, Tensor]:
    """The centre and the spread of z under the prior, where a normal guide starts."""
    if space.discrete:
        raise MistakeError("a Gaussian guide cannot fit a discrete site of the prior; use ml.guides.Finite()")
    return space.moments if isinstance(prior, Traced) else (prior.loc, prior.scale)


def _location_and_scale(centre: Tensor, spread: Tensor, width: float = 1.0) -> tuple[Tensor, Tensor]:
    shift, log_scale = (pyro.param(name, torch.zeros_like(centre)) for name in ("shift", "log_scale"))
    return centre + spread * shift, width * spread * log_scale.exp()


@dataclass(frozen=True)
class DiagonalGaussian(Family):
    """Independent normals in unconstrained coordinates. They start at the prior, with `width` times its spread."""

    width: float = 1.0

    def posterior(self, space: ParameterSpace, prior: Any) -> Any:
        return Gaussian(*_location_and_scale(*prior_moments(space, prior), self.width))


@dataclass(frozen=True)
class LowRankGaussian(Family):
    """A normal distribution with a diagonal plus `rank` directions of correlation, in unconstrained coordinates."""

    rank: int = 2

    def posterior(self, space: ParameterSpace, prior: Any) -> Any:
        loc, scale = _location_and_scale(*prior_moments(space, prior))
        # At exactly zero the factor would get no gradient.
        start = torch.arange(1.0, 1 + len(loc) * whole_number("rank", self.rank, 1)).double().square().sin()
        factor = pyro.param("factor", 0.1 * start.reshape(len(loc), self.rank) / len(loc) ** 0.5)
        return Gaussian(loc, scale, scale[:, None] * factor)


@dataclass(frozen=True, eq=False)
class Finite(Family):
    """Weights on finitely many values of α.

    `candidates` lists values for the prior's sites, which get equal prior weight. Without it, a prior with few
    discrete values is enumerated, and any other gives `size` draws.
    """

    candidates: Sequence[Mapping[str, Any]] | None = None
    size: int = 16

    @property
    def runs_per_problem(self) -> int:
        return self.size if self.candidates is None else len(self.candidates)

    def keeps_own_prior(self, space: ParameterSpace) -> bool:
        return self.candidates is not None or space.discrete

    def restricted(self, space: ParameterSpace, prior: Any) -> Discrete:
        if self.candidates is None and (values := _enumerated(space)):
            points = torch.stack([space.encode(value) for value in values])
            return Discrete(points[(logits := prior.log_prob(points)).isfinite()], logits[logits.isfinite()])
        count = whole_number("size", self.runs_per_problem, 1, MAX_CANDIDATES)
        if self.candidates is None:
            draws = prior.sample((count,))
        else:
            draws = torch.stack([_point(space, candidate) for candidate in self.candidates])
        places = {tuple(z.tolist()): i for i, z in reversed(list(enumerate(draws)))}
        first, counts = torch.tensor([places[tuple(z.tolist())] for z in draws]).unique(return_counts=True)
        return Discrete(draws[first], counts.double().log())

    def posterior(self, space: ParameterSpace, prior: Any) -> Discrete:
        return Discrete(prior.points, pyro.param("logits", prior.logits.clone()))

    def parameters(self, space: ParameterSpace, posterior: Any) -> dict[str, Tensor]:
        return {"weights": posterior.logits.exp()}


def _point(space: ParameterSpace, candidate: Mapping[str, Any]) -> Tensor:
    if candidate.keys() != space.shapes.keys():
        raise MistakeError(f"each candidate must give the prior's sites {list(space.shapes)}, not {list(candidate)}")
    like = {name: space.sampler.sites[name]["value"] for name in candidate}
    dtypes = {name: torch.float64 if value.is_floating_point() else value.dtype for name, value in like.items()}
    z = space.encode(
        {name: torch.as_tensor(candidate[name], dtype=dtypes[name]).expand_as(like[name]) for name in like}
    )
    if z.isnan().any():
        raise MistakeError(f"the candidate {dict(candidate)} lies outside the prior's support")
    return z


def _enumerated(space: ParameterSpace) -> list[dict[str, Tensor]]:
    distributions = {name: space.sampler.sites[name]["fn"] for name in space.shapes}
    if not space.sampler.vectorised or not all(
        distribution.has_enumerate_support and not distribution.batch_shape for distribution in distributions.values()
    ):
        return []
    supports = [distribution.enumerate_support() for distribution in distributions.values()]
    if math.prod(map(len, supports)) > MAX_CANDIDATES:
        return []
    return [dict(zip(distributions, values, strict=True)) for values in itertools.product(*supports)]
