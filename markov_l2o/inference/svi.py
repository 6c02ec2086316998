"""One stage of learning: Pyro's SVI on the public model, with `ml.ELBO`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.optim import PyroOptim
from torch import Tensor
from torch.optim.adam import adam

from ..process.model import ALPHA
from ..utils import trees
from ..utils.errors import MistakeError
from ..utils.isolation import Stream
from .bound_model import BoundModel
from .elbo import ELBO, Gradient
from .guides import Family

_SCORE_BETAS, _PATHWISE_BETAS = (0.6, 0.9), (0.9, 0.99)
"""Adam's memories. A stage of score-function steps is short, and so they are."""

_SPREAD_RATE = 0.25
"""With normalised gradients, a guide's spread is learned at this share of the rate, or it would collapse."""

_SHORTER_THAN_ANY_GRADIENT = 0.01
"""Clipping to this norm gives all gradients one length, and Adam does not care which."""


class Schedule(NamedTuple):
    """So many `steps`, or fewer if they would take more than `seconds`. Each runs `particles` draws of α on `problems`.

    Adam's rate is in deviations of the prior. It falls from `rate` to `last_rate`, which averages out the noise.
    With `normalised`, every gradient counts alike however large, so one wild draw cannot stall the steps after it.
    """

    gradient: Gradient
    steps: int
    rate: float
    last_rate: float
    seconds: float = torch.inf
    particles: int = 2
    problems: int = 1
    normalised: bool = False


class Fit(NamedTuple):
    """The posterior, its parameters by name, and SVI's loss at each step."""

    posterior: Any
    parameters: dict[str, Tensor]
    history: list[float]


class _ScheduledAdam(PyroOptim):
    """Adam whose rate for each parameter, by its name, is looked up again at every step.

    It calls torch's functional form, since the first `torch.optim.Optimizer` of a process takes a second to make.
    """

    def __init__(self, schedule: Schedule, rate: Callable[[str], float]) -> None:
        super().__init__(torch.optim.Adam, {})
        self._rate, self._normalised = rate, schedule.normalised
        self._betas = _PATHWISE_BETAS if schedule.gradient == "pathwise" else _SCORE_BETAS
        self._moments: dict[Tensor, tuple[Tensor, Tensor, Tensor]] = {}

    @torch.no_grad()
    def __call__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        for parameter in (parameter for parameter in params if parameter.grad is not None):
            if self._normalised:
                torch.nn.utils.clip_grad_norm_(parameter, _SHORTER_THAN_ANY_GRADIENT)
            if parameter not in self._moments:
                self._moments[parameter] = torch.zeros_like(parameter), torch.zeros_like(parameter), torch.tensor(0.0)
            first, second, steps = self._moments[parameter]
            adam(
                [parameter], [parameter.grad], [first], [second], [], [steps],
                lr=self._rate(pyro.get_param_store().param_name(parameter) or ""),
                beta1=self._betas[0], beta2=self._betas[1], eps=1e-8, weight_decay=0, amsgrad=False, maximize=False,
            )  # fmt: skip


def fit(
    model: BoundModel,
    prior: Any,
    family: Family,
    schedule: Schedule,
    report: Callable[[float], None],
    optimizer: PyroOptim | None = None,
) -> Fit:
    """`report` is told the share that is done. An `optimizer` of the user's keeps its own learning rate."""
    space, training, done = model.evaluate.space, model.evaluate.training, 0.0
    stream, history = Stream(training.next_seed()), []

    spread_rate = _SPREAD_RATE if schedule.normalised else 1.0

    def guide(n: int) -> None:
        posterior = family.posterior(space, prior)
        with stream:
            pyro.sample(f"{ALPHA}latent", posterior)

    def rate(name: str) -> float:
        """While no run succeeds, widening the guide always looks like progress. So its spread is then held fixed."""
        share = (0 if model.is_warming_up else spread_rate) if family.sets_spread(name) else 1
        return share * schedule.rate * (schedule.last_rate / schedule.rate) ** (done**2)

    if schedule.gradient == "exact":  # Its gradient is the natural one, which a plain step follows.
        optimizer = optimizer or PyroOptim(torch.optim.SGD, {"lr": schedule.rate})
    read = space.sampler.reach().tensors
    before = [tensor.clone() for tensor in read]
    with pyro.get_param_store().scope(), poutine.block(), torch.enable_grad():
        elbo = ELBO(schedule.particles, schedule.gradient, vectorize_particles=True)
        svi = pyro.infer.SVI(model, guide, optimizer or _ScheduledAdam(schedule, rate), elbo)
        while done < 1 - 1e-9:
            spent = training.spent
            history.append(float(svi.step(schedule.problems)))
            done += max((not model.is_warming_up) / schedule.steps, (training.spent - spent) / schedule.seconds)
            report(min(done, 1.0))
        if not trees.same(before, read):
            raise MistakeError("fitting the guide changed a tensor that the prior reads; give the guide a copy of it")
        with torch.no_grad():
            posterior = family.posterior(space, prior)
            parameters = trees.apply(lambda leaf: leaf.detach().clone(), family.parameters(space, posterior))
            return Fit(posterior, parameters, history)
