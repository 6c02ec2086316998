"""Fitting the posterior: Pyro's SVI on the public model, with `ml.ELBO`."""

from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.optim import PyroOptim
from torch import Tensor

from ..process.model import ALPHA
from ..utils import trees
from ..utils.errors import MistakeError
from ..utils.isolation import Stream
from .bound_model import BoundModel
from .distributions import Discrete
from .elbo import ELBO
from .guides import Family

_FINAL_RATE = 0.02
"""The learning rate ends at this share of its first value, so that the last steps average out the noise."""

_MOST_PROBLEMS = 16


class Schedule(NamedTuple):
    """How SVI runs: so many steps on so many problems each, with Adam at this first rate."""

    particles: int
    steps: int
    rate: float
    problems: int = 1


class Fit(NamedTuple):
    """The posterior, its parameters by name, and SVI's loss at each step."""

    posterior: Any
    parameters: dict[str, Tensor]
    history: list[float]


def _schedule(model: BoundModel, is_pathwise: bool, trained: bool, seconds: float) -> Schedule:
    """A prior that is already `trained` needs only a short, gentle fit."""
    if is_pathwise:
        return Schedule(2, 20, 0.002) if trained else Schedule(2, 600, 0.03)
    plan = Schedule(8, 10, 0.05) if trained else Schedule(16, 100, 0.2)
    run = model.evaluate.kernel.seconds_per_run * model.kernel.problem.t_max / 4
    return plan._replace(problems=min(max(int(seconds / (plan.steps * plan.particles * run)), 1), _MOST_PROBLEMS))


def fit(model: BoundModel, prior: Any, family: Family, optimizer: Any, trained: bool, seconds: float) -> Fit:
    """An `optimizer` of the user's keeps its own learning rate."""
    space, training, is_finite = model.space, model.training, isinstance(prior, Discrete)
    is_pathwise = not is_finite and family.is_reparameterised and model.suits_pathwise_gradients
    plan, stream = _schedule(model, is_pathwise, trained and not is_finite, seconds), Stream(training.next_seed())
    elbo = ELBO(plan.particles, "exact" if is_finite else "pathwise" if is_pathwise else "score", True)
    annealed = optimizer is None and not is_finite
    if optimizer is None:  # For a finite family, each natural-gradient step halves the distance to the Gibbs posterior.
        adam = PyroOptim(torch.optim.Adam, {"lr": plan.rate, "betas": (0.7, 0.9)})
        optimizer = PyroOptim(torch.optim.SGD, {"lr": 0.5}) if is_finite else adam
    model.warm_ups_left *= not trained

    def guide(n: int) -> None:
        posterior = family.posterior(space, prior)
        with stream:
            pyro.sample(f"{ALPHA}latent", posterior)

    history: list[float] = []
    read = space.sampler.reach().tensors
    before = [tensor.clone() for tensor in read]
    with pyro.get_param_store().scope(), poutine.block(), torch.enable_grad():
        svi, done = pyro.infer.SVI(model, guide, optimizer, elbo), 0.0
        while done < 1:
            spent = training.spent
            history.append(float(svi.step(plan.problems)))
            if not model.is_warming_up:
                done += max(1 / plan.steps, 0 if is_finite else (training.spent - spent) / seconds)
            training.progress("Fitting the posterior", min(done, 1.0))
            if annealed:
                _set_rates(optimizer, plan.rate * _FINAL_RATE ** (done**2), model.is_warming_up)
        if not trees.same(before, read):
            raise MistakeError("fitting the guide changed a tensor that the prior reads; give the guide a copy of it")
        with torch.no_grad():
            posterior = family.posterior(space, prior)
            return Fit(
                posterior, trees.apply(lambda leaf: leaf.detach().clone(), family.parameters(space, posterior)), history
            )


def _set_rates(optimizer: Any, rate: float, is_warming_up: bool) -> None:
    """While α is only ranked, a wider guide always finds better ranks. So only its centre moves, and not its spread."""
    for parameter, own in optimizer.optim_objs.items():
        name = pyro.get_param_store().param_name(parameter) or ""
        own.param_groups[0]["lr"] = 0 if is_warming_up and ("scale" in name or "factor" in name) else rate
