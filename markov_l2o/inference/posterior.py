"""The PAC-Bayes stage: fitting the posterior on the certification problems, and choosing what to deploy."""

import enum
import math
from functools import partial
from typing import Any, NamedTuple

import torch
from pyro.optim import PyroOptim

from ..certificates.methods import ContinuousPosterior, FinitePosterior, Fresh, Method, OneDraw, PriorCentre
from ..interface.algorithm import Algorithm, Fixed
from ..utils.isolation import seeded
from . import svi
from .bound_model import BoundModel
from .distributions import Discrete, Drawn, kl_divergence
from .guides import MAX_CANDIDATES, Family, Finite
from .parameter_space import ParameterSpace
from .user_guides import OwnGuide

CENTRE_WEIGHT = 0.95
"""A trained prior puts this mass on its centre, and the rest on a normal distribution around it.

Deploying the centre then costs 0.05 nats, under 2% of any bound's gap. A draw from the posterior costs 3 nats more than
it would, and is deployed only where it gains more than that.
"""

_USUAL_NATS = 3.0
"""The price of learning that n is planned for, before the posterior is known."""
_MOST_PROBLEMS = 32
"""In one step of SVI. The particles share them, so more would remove little of the gradient's noise."""
_MOST_COMPARED = 2000
"""Problems on which a draw is held against the prior's centre."""
_RATE_FALL = 50
"""The learning rate ends so many times lower than it starts."""
_EXACT = svi.Schedule("exact", steps=100, rate=0.5, last_rate=0.5)
"""Each step halves the distance to the Gibbs posterior, and needs no new runs."""


class _Length(NamedTuple):
    """The `steps` of a fit at effort 1, its first learning `rate`, and the draws of α in a step."""

    steps: int
    rate: float
    particles: int = 2


_PATHWISE, _PATHWISE_AFTER_TRAINING = _Length(600, 0.03), _Length(20, 0.01)
_SCORES, _SCORES_AFTER_TRAINING = _Length(100, 0.2, 16), _Length(20, 0.15, 8)
"""A trained prior needs only a short, gentle fit."""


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
        return PriorCentre(CENTRE_WEIGHT) if trained else OneDraw(_USUAL_NATS)
    if not isinstance(family, Finite) and (isinstance(family, OwnGuide) or not (trained or space.gaussian)):
        raise ValueError(
            "the KL of this posterior has no closed form, so it cannot be certified on its training problems; "
            "learn with the default deploy, then call ml.certify(problem, solver.posterior)"
        )
    return ContinuousPosterior(_USUAL_NATS)


class PosteriorBudget(NamedTuple):
    """Whether the prior was `trained`, the fit's modelled `seconds`, and the `steps` of a usual run."""

    trained: bool
    seconds: float
    steps: float
    effort: float


def _schedule(model: BoundModel, prior: Any, family: Family, budget: PosteriorBudget) -> svi.Schedule:
    if isinstance(prior, Discrete):
        return _EXACT
    if family.is_reparameterised and model.suits_pathwise_gradients:
        steps, rate, _ = _PATHWISE_AFTER_TRAINING if budget.trained else _PATHWISE
        return svi.Schedule("pathwise", math.ceil(steps * budget.effort), rate, rate / _RATE_FALL, budget.seconds)
    steps, rate, particles = _SCORES_AFTER_TRAINING if budget.trained else _SCORES
    steps, runs = math.ceil(steps * budget.effort), model.evaluate.affordable(budget.seconds, budget.steps)
    problems = min(max(runs // (steps * particles), 1), _MOST_PROBLEMS)
    return svi.Schedule("score", steps, rate, rate / _RATE_FALL, budget.seconds, particles, problems)


def fit_posterior(
    model: BoundModel, prior: Any, family: Family, optimizer: PyroOptim | None, budget: PosteriorBudget
) -> svi.Fit:
    """SVI on the certification problems, with the kind of gradient that suits the family and the size of α."""
    if budget.trained:
        model.warm_ups_left = 0
    report = partial(model.evaluate.training.progress, "Fitting the posterior")
    return svi.fit(model, prior, family, _schedule(model, prior, family, budget), report, optimizer)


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
    values = model.evaluate(torch.stack([centre, draw]), rows).values
    gains = model.log_factor(values[1, :, None]) - model.log_factor(values[0, :, None])
    unseen = 1 - len(rows) / model.evaluate.problems.n
    return bool(gains.mean() - 2 * gains.std() * math.sqrt(unseen / len(rows)) > price)
