"""From a posterior to the algorithm that is deployed, and the route that certifies exactly that algorithm."""

import enum
from typing import Any, NamedTuple

from ..certificates.routes import ContinuousPosterior, FinitePosterior, Fresh, OneDraw, Route
from ..interface.algorithm import Algorithm, Fixed
from ..utils.isolation import seeded
from .chart import Chart
from .guides import MAX_CANDIDATES, Family, Finite, Program
from .measures import Drawn, Table, kl_divergence


class Deploy(enum.StrEnum):
    """What the solver runs, and so what its certificate is about."""

    DRAW = "draw"
    """One α drawn from the posterior."""
    POSTERIOR = "posterior"
    """A fresh α from the posterior for each problem, as in the papers' statements."""
    BEST = "best"
    """The candidate of a finite family that has the most posterior weight."""


class Deployment(NamedTuple):
    """`tested` holds the algorithms whose runs the route needs: the deployed one, or each of a finite family."""

    algorithm: Algorithm
    route: Route
    tested: list[Algorithm]


def provisional_route(deploy: Deploy, family: Family, chart: Chart, trained: bool) -> Route:
    """A route of the kind that `deployment` will return, after checking that there is one."""
    if deploy is Deploy.BEST and not isinstance(family, Finite):
        raise ValueError(
            "only a finite family has a best candidate that can be certified; pass guide=ml.guides.Finite()"
        )
    if deploy is not Deploy.POSTERIOR:
        return OneDraw(0.0) if deploy is Deploy.DRAW else Fresh(1 / MAX_CANDIDATES)
    if not isinstance(family, Finite) and (isinstance(family, Program) or not (trained or chart.gaussian)):
        raise ValueError(
            "the KL of this posterior has no closed form, so it cannot be certified on its training problems; "
            "learn with the default deploy, then call ml.certify(problem, solver.posterior)"
        )
    return ContinuousPosterior(0.0)


def deployment(deploy: Deploy, prior: Any, posterior: Drawn, seed: int) -> Deployment:
    chart, measure = posterior.chart, posterior.measure

    def at(z: Any) -> Fixed:
        return Fixed(chart.algorithm, chart.alpha(z), posterior.data)

    if deploy is Deploy.POSTERIOR and isinstance(measure, Table):
        route = FinitePosterior(measure.logits.exp().numpy(), kl_divergence(measure, prior))
        return Deployment(posterior, route, [at(z) for z in measure.points])
    if deploy is Deploy.POSTERIOR:
        return Deployment(posterior, ContinuousPosterior(kl_divergence(measure, prior)), [posterior])
    if deploy is Deploy.BEST:
        index = measure.logits.argmax()
        best = at(measure.points[index])
        return Deployment(best, Fresh(float(prior.logits[index].exp())), [best])
    with seeded(seed):
        z = measure.sample()
        drawn = at(z)
        return Deployment(drawn, OneDraw(float(measure.log_prob(z) - prior.log_prob(z))), [drawn])
