"""Coordinates for α: one unconstrained vector for all the sites of an algorithm's prior."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from ..engine.sampler import Sampler, latent_sites
from ..interface.algorithm import Algorithm, Alpha
from ..interface.problem import Problem
from ..utils import trees
from ..utils.errors import MistakeError
from ..utils.isolation import LOCK, seeded
from ..utils.precision import Promote

Values = dict[str, Tensor]


def _transform(site: Any) -> Any:
    """The map from unconstrained numbers onto a site's support, or None if the site is discrete."""
    support = site["fn"].support
    return None if support.is_discrete else biject_to(support)


class _Place(Messenger):
    """Gives each site the value at its coordinates. Supports are read as the program runs, so they may be dependent."""

    def __init__(self, coordinates: Values) -> None:
        super().__init__()
        self.coordinates = coordinates

    def _pyro_sample(self, msg: Any) -> None:
        if msg["is_observed"] or site_is_subsample(msg):
            return
        if msg["name"] not in self.coordinates:
            raise MistakeError(f"prior must have the same sites in every draw, but {msg['name']!r} comes and goes")
        transform, point = _transform(msg), self.coordinates[msg["name"]]
        whole = isinstance(_base(msg["fn"]), torch.distributions.Categorical)
        msg["value"] = transform(point) if transform else point.long() if whole else point


@dataclass(frozen=True, eq=False)
class ParameterSpace:
    """α as a function of a latent vector z. Sites in `frozen` and entries in `calibrated` are not part of z."""

    problem: Problem
    algorithm: Algorithm
    calibrated: Alpha = field(default_factory=dict)
    frozen: Values = field(default_factory=dict)

    @cached_property
    def sampler(self) -> Sampler:
        sampler = Sampler(partial(self.algorithm.prior, self.problem), "prior", self.problem.dtype)
        if not sampler.replayable:
            raise MistakeError("prior draws random numbers outside pyro.sample; build modules once, in __init__")
        return sampler

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """The unconstrained shape of each free site."""
        free = {name: site for name, site in self.sampler.sites.items() if name not in self.frozen}
        return {name: self._coordinates(site).shape for name, site in free.items()}

    @property
    def size(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    @property
    def discrete(self) -> bool:
        return any(_transform(self.sampler.sites[name]) is None for name in self.shapes)

    @property
    def gaussian(self) -> bool:
        """Whether z has independent normal entries under the algorithm's own prior."""
        return self.sampler.vectorised and all(_normal(self.sampler.sites[name]["fn"]) for name in self.shapes)

    def split(self, z: Tensor) -> Values:
        parts = z.split([shape.numel() for shape in self.shapes.values()]) if self.shapes else ()
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def join(self, coordinates: Values) -> Tensor:
        return torch.cat([torch.zeros(0).double(), *(coordinates[name].flatten() for name in self.shapes)])

    def freezing(self, coordinates: Values) -> "ParameterSpace":
        return replace(self, frozen=self.frozen | coordinates)

    def alpha(self, z: Tensor) -> Alpha:
        return self.alpha_at(self.split(z))

    def alpha_at(self, coordinates: Values) -> Alpha:
        return trees.cast(self._trace(coordinates).nodes["_RETURN"]["value"] | self.calibrated, self.problem.dtype)

    def log_density(self, z: Tensor, program: Callable[[], Any] | None = None) -> Tensor:
        """The density at z of the algorithm's own prior, or of another program on its sites, from whole traces."""
        coordinates = self.split(z)
        trace = self._trace(coordinates)
        sites = {name: trace.nodes[name] for name in coordinates}
        jacobian: Any = sum(
            transform.log_abs_det_jacobian(coordinates[name], site["value"]).sum()
            for name, site in sites.items()
            if (transform := _transform(site))
        )
        if program is not None:
            trace = self._run(program, poutine.condition(data={name: site["value"] for name, site in sites.items()}))
        with Promote(torch.float64):
            return jacobian + sum(trace.nodes[name]["fn"].log_prob(site["value"]).sum() for name, site in sites.items())

    def log_prob(self, values: Values) -> Tensor:
        """The density of the algorithm's own prior at these values of its sites."""
        trace = self._run(self.sampler.program, poutine.condition(data=values))
        with Promote(torch.float64):
            return torch.stack(
                [trace.nodes[name]["fn"].log_prob(trace.nodes[name]["value"]).sum() for name in values]
            ).sum()

    def encode(self, values: Values) -> Tensor:
        """The z at which the sites have these values."""
        trace = self._run(self.sampler.program, poutine.condition(data=values))
        return self.join({name: self._coordinates(trace.nodes[name]) for name in self.shapes})

    def draw(self, program: Callable[[], Any] | None = None) -> Tensor:
        """One z from the algorithm's own prior, or from another program on its sites."""
        sites = latent_sites(self._run(program or self.sampler.program, Messenger()))
        return self.encode({name: site["value"] for name, site in sites.items()})

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor]:
        """The centre and the spread of z under the algorithm's own prior. They are exact for normal sites."""
        if not self.size:
            return self.join({}), self.join({})
        with seeded(0):
            count = 1 if self.gaussian else max(16, min(128, 2**22 // self.size))
            draws = torch.stack([self.draw() for _ in range(count)]).nan_to_num(0, 30, -30)
        centre = draws.median(0).values
        centres, spreads = self.split(centre), self.split(1.5 * (draws - centre).abs().median(0).values)
        for name in self.shapes:
            if (site := _normal(self.sampler.sites[name]["fn"])) and self.sampler.vectorised:
                centres[name], spreads[name] = site.loc.double(), site.scale.double()
        return self.join(centres), self.join(spreads).clamp_min(1e-12)

    def _trace(self, coordinates: Values) -> Any:
        return self._run(self.sampler.program, _Place(self.frozen | coordinates))

    @staticmethod
    def _run(program: Callable[[], Any], handler: Messenger) -> Any:
        with LOCK, poutine.block(expose_types=["param"]), Promote(torch.float64):
            return poutine.trace(handler(program)).get_trace()

    @staticmethod
    def _coordinates(site: Any) -> Tensor:
        transform, value = _transform(site), torch.as_tensor(site["value"], dtype=torch.float64)
        with Promote(torch.float64):
            return transform.inv(value) if transform else value


def _base(distribution: Any) -> Any:
    while isinstance(distribution, torch.distributions.Independent):
        distribution = distribution.base_dist
    return distribution


def _normal(distribution: Any) -> Any:
    """The normal distribution that a site has in unconstrained coordinates, if it plainly has one."""
    distribution = _base(distribution)
    if type(distribution) is dist.LogNormal:
        return distribution.base_dist
    return distribution if type(distribution) is dist.Normal else None
