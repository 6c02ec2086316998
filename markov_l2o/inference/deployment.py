"""From a posterior to the algorithm that is deployed, and the method that certifies exactly that algorithm."""

import enum
from typing import Any, NamedTuple

from ..certificates.methods import ContinuousPosterior, FinitePosterior, Fresh, Method, OneDraw
from ..interface.algorithm import Algorithm, Fixed
from ..utils.isolation import seeded
from .distributions import Discrete, Drawn, kl_divergence
from .guides import MAX_CANDIDATES, Family, Finite, OwnGuide
from .parameter_space import ParameterSpace


class Deploy(enum.StrEnum):
    """What the solver runs, and so what its certificate is about."""

    DRAW = "draw"
    """One α drawn from the posterior."""
    POSTERIOR = "posterior"
    """A fresh α from the posterior for each problem, as in the papers' statements."""
    BEST = "best"
    """The candidate of a finite family that has the most posterior weight."""


class Deployment(NamedTuple):
    """`tested` holds the algorithms whose runs the method needs: the deployed one, or each of a finite family."""

    algorithm: Algorithm
    method: Method
    tested: list[Algorithm]


def provisional_method(deploy: Deploy, family: Family, space: ParameterSpace, trained: bool) -> Method:
    """A method of the kind that `deployment` will return, after checking that there is one."""
    if deploy is Deploy.BEST and not isinstance(family, Finite):
        raise ValueError(
            "only a finite family has a best candidate that can be certified; pass guide=ml.guides.Finite()"
        )
    if deploy is not Deploy.POSTERIOR:
        return OneDraw(0.0) if deploy is Deploy.DRAW else Fresh(1 / MAX_CANDIDATES)
    if not isinstance(family, Finite) and (isinstance(family, OwnGuide) or not (trained or space.gaussian)):
        raise ValueError(
            "the KL of this posterior has no closed form, so it cannot be certified on its training problems; "
            "learn with the default deploy, then call ml.certify(problem, solver.posterior)"
        )
    return ContinuousPosterior(0.0)


def deployment(deploy: Deploy, prior: Any, posterior: Drawn, seed: int) -> Deployment:
    space, distribution = posterior.space, posterior.distribution

    def at(z: Any) -> Fixed:
        return Fixed(space.algorithm, space.alpha(z), posterior.data)

    if deploy is Deploy.POSTERIOR and isinstance(distribution, Discrete):
        method = FinitePosterior(distribution.logits.exp().numpy(), kl_divergence(distribution, prior))
        return Deployment(posterior, method, [at(z) for z in distribution.points])
    if deploy is Deploy.POSTERIOR:
        return Deployment(posterior, ContinuousPosterior(kl_divergence(distribution, prior)), [posterior])
    if deploy is Deploy.BEST:
        index = distribution.logits.argmax()
        best = at(distribution.points[index])
        return Deployment(best, Fresh(float(prior.logits[index].exp())), [best])
    with seeded(seed):
        z = distribution.sample()
        drawn = at(z)
        return Deployment(drawn, OneDraw(float(distribution.log_prob(z) - prior.log_prob(z))), [drawn])
