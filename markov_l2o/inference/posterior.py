"""The PAC-Bayes stage: fitting the posterior on the certification problems, and choosing what to deploy."""

import enum
import math
from typing import Any, NamedTuple

import torch
from pyro.optim import PyroOptim

from ..certificates.methods import ContinuousPosterior, FinitePosterior, Fresh, Method, OneDraw, PriorCentre
from ..interface.algorithm import Algorithm, Fixed
from ..utils.isolation import seeded
from . import svi
from .bound_model import BoundModel
from .distributions import Discrete, Drawn, kl_divergence
from .guides import MAX_CANDIDATES, Family, Finite, OwnGuide
from .parameter_space import ParameterSpace

CENTRE_WEIGHT = 0.95
"""A trained prior puts this mass on its centre, and the rest on a normal distribution around it.

Deploying the centre then costs 0.05 nats, under 2% of any bound's gap. A draw from the posterior costs 3 nats more than
it would, and is deployed only where it gains more than that.
"""

_MOST_PROBLEMS, _MOST_COMPARED = 32, 2000


class Deploy(enum.StrEnum):
    """What the solver runs, and so what its certificate is about."""

    DRAW = "draw"
    """One α drawn from the posterior, or the centre of a trained prior if that gives the better bound."""
    POSTERIOR = "posterior"
    """A fresh α from the posterior for each problem, as in the papers' statements."""
    BEST = "best"
    """The candidate of a finite family that has the most posterior weight."""


class Deployment(NamedTuple):
    """`tested` holds the algorithms whose runs the method needs: the deployed one, or each of a finite family."""

    algorithm: Algorithm
    method: Method
    tested: list[Algorithm]


def planned_method(deploy: Deploy, family: Family, space: ParameterSpace, trained: bool) -> Method:
    """A method of the kind that will be used, at a usual price, after checking that there is one."""
    if deploy is Deploy.BEST and not isinstance(family, Finite):
        raise ValueError(
            "only a finite family has a best candidate that can be certified; pass guide=ml.guides.Finite()"
        )
    if deploy is Deploy.BEST:
        return Fresh(1 / MAX_CANDIDATES)
    if deploy is Deploy.DRAW:
        return PriorCentre(CENTRE_WEIGHT) if trained else OneDraw(3.0)
    if not isinstance(family, Finite) and (isinstance(family, OwnGuide) or not (trained or space.gaussian)):
        raise ValueError(
            "the KL of this posterior has no closed form, so it cannot be certified on its training problems; "
            "learn with the default deploy, then call ml.certify(problem, solver.posterior)"
        )
    return ContinuousPosterior(3.0)


def fit_posterior(
    model: BoundModel, prior: Any, family: Family, optimizer: PyroOptim | None, budget: "PosteriorBudget"
) -> svi.Fit:
    """A trained prior needs only a short, gentle fit."""
    trained, seconds, steps, effort = budget
    if isinstance(prior, Discrete):
        schedule = svi.Schedule("exact", 100, 0.5, 0.5)
    elif family.is_reparameterised and model.suits_pathwise_gradients:
        count, rate = (20, 0.01) if trained else (600, 0.03)
        schedule = svi.Schedule("pathwise", math.ceil(count * effort), rate, rate / 50, seconds)
    else:
        count, rate, particles = (20, 0.15, 8) if trained else (100, 0.2, 16)
        count = math.ceil(count * effort)
        problems = min(max(model.evaluate.affordable(seconds, steps) // (count * particles), 1), _MOST_PROBLEMS)
        schedule = svi.Schedule("score", count, rate, rate / 50, seconds, particles, problems)
    model.warm_ups_left *= not trained
    report = model.evaluate.training.progress
    return svi.fit(model, prior, family, schedule, lambda done: report("Fitting the posterior", done), optimizer)


class PosteriorBudget(NamedTuple):
    """`steps` is about what one run takes."""

    trained: bool
    seconds: float
    steps: float
    effort: float


def deployment(deploy: Deploy, prior: Any, posterior: Drawn, seed: int, weight: float = 1.0) -> tuple[Deployment, Any]:
    """What is deployed, and its latent vector if it has one. `weight` is the prior mass of the part `prior`."""
    space, distribution = posterior.space, posterior.distribution

    def at(z: Any) -> Fixed:
        return Fixed(space.algorithm, space.alpha(z), posterior.data)

    if deploy is Deploy.POSTERIOR and isinstance(distribution, Discrete):
        method = FinitePosterior(kl_divergence(distribution, prior), distribution.logits.exp().numpy())
        return Deployment(posterior, method, [at(z) for z in distribution.points]), None
    if deploy is Deploy.POSTERIOR:
        return Deployment(posterior, ContinuousPosterior(kl_divergence(distribution, prior)), [posterior]), None
    if deploy is Deploy.BEST:
        z = distribution.points[index := distribution.logits.argmax()]
        return Deployment(best := at(z), Fresh(float(prior.logits[index].exp())), [best]), z
    with seeded(seed):
        z = distribution.sample()
        log_ratio = float(distribution.log_prob(z) - prior.log_prob(z)) - math.log(weight)
        return Deployment(drawn := at(z), OneDraw(log_ratio), [drawn]), z


def draw_pays(model: BoundModel, centre: torch.Tensor, draw: torch.Tensor, price: float, count: int) -> bool:
    """Whether the draw's factor beats the centre's by more than its `price` in nats, and by more than noise would.

    Both bounds hold together, so the choice may look at the certification problems.
    """
    rows = model.rows[: min(count, _MOST_COMPARED)]
    values = model.evaluate(torch.stack([centre, draw]), rows)["values"]
    gains = model.log_factor(values[1, :, None]) - model.log_factor(values[0, :, None])
    unseen = 1 - len(rows) / model.evaluate.problems.n
    return bool(gains.mean() - 2 * gains.std() * math.sqrt(unseen / len(rows)) > price)
