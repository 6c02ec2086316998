"""The guides that users bring: Pyro's autoguides and their own programs. Each must have a density that is known."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import autoguide
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..engine.randomness import draws_from
from ..engine.sampler import latent_sites
from ..interface.problem import Problem
from ..utils.errors import MistakeError, blaming
from ..utils.isolation import seeded
from ..utils.reach import Reach
from .distributions import Gaussian, Traced
from .guides import DiagonalGaussian, Family, Finite, prior_moments
from .parameter_space import ParameterSpace

_EXACT_AUTOGUIDES = (
    autoguide.AutoNormal,
    autoguide.AutoDiagonalNormal,
    autoguide.AutoMultivariateNormal,
    autoguide.AutoLowRankMultivariateNormal,
)
"""They draw normal numbers and map them one-to-one onto the sites, so their density is known exactly."""

_POINT_MASS = "is a point mass, whose KL from a continuous prior is infinite; use a normal guide such as AutoNormal"


@dataclass(eq=False)
class Auto(Family):
    """One of Pyro's normal autoguides, on α's unconstrained coordinates in units of the prior's spread.

    In those units the prior is about standard normal, which is where the guide starts.
    """

    make: Callable[..., Any]
    _guide: Any = field(default=None, init=False)

    def posterior(self, space: ParameterSpace, prior: Any) -> Gaussian:
        centre, spread = prior_moments(space, prior)
        if self._guide is None:
            standard = dist.Normal(torch.zeros_like(centre), 1.0).to_event(1)
            start = {"init_loc_fn": autoguide.init_to_mean, "init_scale": 1.0} | getattr(self.make, "keywords", {})
            self._guide = self.make(lambda: pyro.sample("z", standard), **start)
            with seeded(0), pyro.get_param_store().scope():
                self._guide()
        guide: Any = pyro.module("guide", self._guide)
        if isinstance(guide, autoguide.AutoNormal):
            return Gaussian(centre + spread * guide.locs.z, spread * guide.scales.z)
        distribution = guide.get_posterior()
        if isinstance(guide, autoguide.AutoMultivariateNormal):
            return Gaussian(centre + spread * distribution.mean, spread[:, None] * distribution.scale_tril)
        if isinstance(guide, autoguide.AutoLowRankMultivariateNormal):
            return Gaussian(
                centre + spread * distribution.mean,
                spread * distribution.cov_diag.sqrt(),
                spread[:, None] * distribution.cov_factor,
            )
        return Gaussian(centre + spread * distribution.mean, spread * distribution.stddev)


class OwnParameters(Messenger):
    """Pyro trains the very tensor that a parameter starts from, which the prior may hold too. So it gets a copy."""

    def _pyro_param(self, msg: Any) -> None:
        name, *initial = msg["args"]
        if initial and initial[0] is not None and not isinstance(initial[0], torch.nn.Parameter):
            msg["args"] = name, lambda: (initial[0]() if callable(initial[0]) else initial[0]).detach().clone()


@dataclass(frozen=True)
class OwnGuide(Family):
    """A user's guide: a Pyro program of the problem, with `pyro.param`s, that samples exactly the prior's sites."""

    guide: Callable[[Problem], Any]
    is_reparameterised: ClassVar[bool] = False

    def parameters(self, space: ParameterSpace, posterior: Any) -> dict[str, Tensor]:
        return dict(pyro.get_param_store().items())

    def keeps_own_prior(self, space: ParameterSpace) -> bool:
        return True

    def restricted(self, space: ParameterSpace, prior: Any) -> Any:
        """Refuse any guide whose density against the prior is not exactly known."""

        program = partial(self.guide, space.problem)
        with seeded(0), pyro.get_param_store().scope(), OwnParameters(), blaming("the guide"):
            sites = latent_sites(poutine.trace(program).get_trace())
            replayed = poutine.condition(program, {name: site["value"] for name, site in sites.items()})
            is_random = draws_from(Reach(program).all_generators, replayed)
        if is_random:
            raise MistakeError("the guide has auxiliary randomness outside its sites, so its density is not known")
        require_density(None, sites, {name: space.sampler.sites[name] for name in space.shapes})
        return prior

    def posterior(self, space: ParameterSpace, prior: Any) -> Traced:
        program = partial(self.guide, space.problem)
        if torch.is_grad_enabled():
            return Traced(space, OwnParameters()(program))
        values = {name: value.detach().clone() for name, value in pyro.get_param_store().items()}
        return Traced(space, poutine.substitute(program, data=values))


def require_density(guide: Any, sites: dict[str, Any], prior_sites: dict[str, Any]) -> None:
    """Raise unless a guide with these sites has a known density against a prior with those."""
    is_exact = type(guide) in _EXACT_AUTOGUIDES
    own = {name: site for name, site in sites.items() if not (is_exact and site["infer"].get("is_auxiliary"))}
    if own.keys() != prior_sites.keys():
        raise MistakeError(
            f"the guide must sample exactly the prior's sites {list(prior_sites)}, with no auxiliary latents, but it "
            f"samples {list(own)[:9]}; an autoguide must be a normal one, built on α's sites alone, as in model.prior"
        )
    for name, site in () if is_exact else own.items():
        if not _has_density(site, prior_sites[name]):
            raise MistakeError(f"the guide's site {name!r} has no density against the prior's, or {_POINT_MASS}")


def _has_density(site: Any, prior_site: Any) -> bool:
    distribution = site["fn"]
    while distribution is not None:
        if isinstance(distribution, dist.Delta | dist.MaskedDistribution | dist.Empirical):
            return False
        distribution = getattr(distribution, "base_dist", None) or getattr(distribution, "component_distribution", None)

    def kind(node: Any) -> Any:
        support, shape = node["fn"].support, node["value"].shape
        return shape, support.is_discrete or torch.distributions.biject_to(support).inverse_shape(shape)

    return bool(kind(site) == kind(prior_site))


def as_family(guide: Family | Callable[[Problem], Any] | None, space: ParameterSpace) -> Family:
    """The family that the argument `guide` of `learn` stands for."""
    if guide is None:
        return Finite() if space.discrete else DiagonalGaussian()
    kind = getattr(guide, "func", guide)  # A functools.partial may set a rank.
    if kind in _EXACT_AUTOGUIDES:
        return Auto(guide)  # type: ignore[arg-type]
    if autoguide.AutoDelta in (kind, type(kind)):
        raise ValueError(f"AutoDelta {_POINT_MASS}")
    if isinstance(kind, autoguide.AutoGuide) or (isinstance(kind, type) and issubclass(kind, autoguide.AutoGuide)):
        names = ", ".join(exact.__name__ for exact in _EXACT_AUTOGUIDES)
        raise ValueError(f"an autoguide has auxiliary latents, so it must be given as one of the classes {names}")
    if not isinstance(guide, Family) and (isinstance(guide, type) or not callable(guide)):
        raise ValueError(
            f"guide must be a family such as ml.guides.DiagonalGaussian(), or a Pyro program, not {guide!r}"
        )
    return guide if isinstance(guide, Family) else OwnGuide(guide)
