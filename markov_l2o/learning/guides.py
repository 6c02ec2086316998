"""Families for the posterior. `learn(guide=...)` takes one of these, or a Pyro program like `Algorithm.prior`."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..engine.law import latent_sites
from ..engine.randomness import draws_from
from ..errors import MistakeError, blaming, whole_number
from ..isolation import seeded
from ..problem import Problem
from ..reach import Reach
from .chart import Chart
from .measures import Gaussian, Table, Traced

MAX_CANDIDATES = 1024


class Family(ABC):
    def keeps_own_prior(self, chart: Chart) -> bool:
        """Whether the family is written for the algorithm's own prior, which training must then leave alone."""
        return False

    def restricted(self, chart: Chart, prior: Any) -> Any:
        """The prior that the posterior is compared with. It may draw random numbers, but sees no problems."""
        return prior

    @abstractmethod
    def posterior(self, chart: Chart, prior: Any) -> Any:
        """A law of z at the current values of its `pyro.param`s."""


def _moments(chart: Chart, prior: Any) -> tuple[Tensor, Tensor]:
    if chart.discrete:
        raise MistakeError("a Gaussian guide cannot fit a discrete site of the prior; use ml.guides.Finite()")
    return chart.moments if isinstance(prior, Traced) else (prior.loc, prior.scale)


def _location_and_scale(centre: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    shift, log_scale = (pyro.param(name, torch.zeros_like(centre)) for name in ("shift", "log_scale"))
    return centre + spread * shift, spread * log_scale.exp()


@dataclass(frozen=True)
class DiagonalGaussian(Family):
    """Independent normal laws in unconstrained coordinates, which start at the prior."""

    def posterior(self, chart: Chart, prior: Any) -> Any:
        return Gaussian(*_location_and_scale(*_moments(chart, prior)))


@dataclass(frozen=True)
class LowRankGaussian(Family):
    """A normal law with a diagonal plus `rank` directions of correlation, in unconstrained coordinates."""

    rank: int = 2

    def posterior(self, chart: Chart, prior: Any) -> Any:
        loc, scale = _location_and_scale(*_moments(chart, prior))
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

    def keeps_own_prior(self, chart: Chart) -> bool:
        return self.candidates is not None or chart.discrete

    def restricted(self, chart: Chart, prior: Any) -> Table:
        if self.candidates is None and (values := _enumerated(chart)):
            points = torch.stack([chart.encode(value) for value in values])
            return Table(points[(logits := prior.log_prob(points)).isfinite()], logits[logits.isfinite()])
        count = whole_number("size", self.size if self.candidates is None else len(self.candidates), 1, MAX_CANDIDATES)
        draws = (
            prior.sample((count,))
            if self.candidates is None
            else torch.stack([_point(chart, c) for c in self.candidates])
        )
        places = {tuple(z.tolist()): i for i, z in reversed(list(enumerate(draws)))}
        first, counts = torch.tensor([places[tuple(z.tolist())] for z in draws]).unique(return_counts=True)
        return Table(draws[first], counts.double().log())

    def posterior(self, chart: Chart, prior: Any) -> Table:
        return Table(prior.points, pyro.param("logits", prior.logits.clone()))


def _point(chart: Chart, candidate: Mapping[str, Any]) -> Tensor:
    if candidate.keys() != chart.shapes.keys():
        raise MistakeError(f"each candidate must give the prior's sites {list(chart.shapes)}, not {list(candidate)}")
    like = {name: chart.law.sites[name]["value"] for name in candidate}
    dtypes = {name: torch.float64 if value.is_floating_point() else value.dtype for name, value in like.items()}
    z = chart.encode(
        {name: torch.as_tensor(candidate[name], dtype=dtypes[name]).expand_as(like[name]) for name in like}
    )
    if z.isnan().any():
        raise MistakeError(f"the candidate {dict(candidate)} lies outside the prior's support")
    return z


def _enumerated(chart: Chart) -> list[dict[str, Tensor]]:
    laws = {name: chart.law.sites[name]["fn"] for name in chart.shapes}
    if not chart.law.vectorised or not all(law.has_enumerate_support and not law.batch_shape for law in laws.values()):
        return []
    supports = [law.enumerate_support() for law in laws.values()]
    if math.prod(map(len, supports)) > MAX_CANDIDATES:
        return []
    return [dict(zip(laws, values, strict=True)) for values in itertools.product(*supports)]


class _OwnParameters(Messenger):
    """Pyro trains the very tensor that a parameter starts from, which the prior may hold too. So it gets a copy."""

    def _pyro_param(self, msg: Any) -> None:
        name, *initial = msg["args"]
        if initial and initial[0] is not None and not isinstance(initial[0], torch.nn.Parameter):
            msg["args"] = name, lambda: (initial[0]() if callable(initial[0]) else initial[0]).detach().clone()


@dataclass(frozen=True)
class Program(Family):
    """A user's guide: a Pyro program of the problem, with `pyro.param`s, that samples exactly the prior's sites."""

    guide: Callable[[Problem], Any]

    def keeps_own_prior(self, chart: Chart) -> bool:
        return True

    def restricted(self, chart: Chart, prior: Any) -> Any:
        """Refuse any guide whose density against the prior is not exactly known."""

        program = partial(self.guide, chart.problem)
        with seeded(0), pyro.get_param_store().scope(), _OwnParameters(), blaming("the guide"):
            sites = latent_sites(poutine.trace(program).get_trace())
            replayed = poutine.condition(program, {name: site["value"] for name, site in sites.items()})
            is_random = draws_from(Reach(program).all_generators, replayed)
        if sites.keys() != chart.shapes.keys() or is_random:
            raise MistakeError(
                f"the guide must sample exactly the prior's sites {list(chart.shapes)}, with no auxiliary latents or "
                f"other randomness, but it samples {list(sites)}; use ml.guides.DiagonalGaussian() for an autoguide"
            )
        for name, site in sites.items():
            if not _has_density(site, chart.law.sites[name]):
                raise MistakeError(f"the guide's site {name!r} is a point mass or has no density against the prior's")
        return prior

    def posterior(self, chart: Chart, prior: Any) -> Traced:
        program = partial(self.guide, chart.problem)
        if torch.is_grad_enabled():
            return Traced(chart, _OwnParameters()(program))
        values = {name: value.detach().clone() for name, value in pyro.get_param_store().items()}
        return Traced(chart, poutine.substitute(program, data=values))


def _has_density(site: Any, prior_site: Any) -> bool:
    law = site["fn"]
    while law is not None:
        if isinstance(law, dist.Delta | dist.MaskedDistribution | dist.Empirical):
            return False
        law = getattr(law, "base_dist", None) or getattr(law, "component_distribution", None)

    def kind(node: Any) -> Any:
        support, shape = node["fn"].support, node["value"].shape
        return shape, support.is_discrete or torch.distributions.biject_to(support).inverse_shape(shape)

    return bool(kind(site) == kind(prior_site))


def as_family(guide: Family | Callable[[Problem], Any] | None, chart: Chart) -> Family:
    if guide is None:
        return Finite() if chart.discrete else DiagonalGaussian()
    if not isinstance(guide, Family) and (isinstance(guide, type) or not callable(guide)):
        raise ValueError(
            f"guide must be a family such as ml.guides.DiagonalGaussian(), or a Pyro program, not {guide!r}"
        )
    return guide if isinstance(guide, Family) else Program(guide)
