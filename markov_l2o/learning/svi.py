"""Fitting the posterior with Pyro's SVI.

The model draws α from the prior and adds one factor for the training problems, Σ ln(1 − γ·X_n) by default. Minus its
ELBO is N·ρ[G_γ] + KL(ρ‖π), of which the bound is an increasing function. SVI only chooses ρ: the certificate is
computed afterwards, from the true functional.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.optim import PyroOptim
from torch import Tensor

from ..certificates.questions import Average
from ..isolation import Stream, one_thread
from ..process.blocks import Problems
from ..process.runs import Runs
from .chart import Chart
from .evaluation import Evaluator
from .guides import Family, Program
from .measures import Table
from .pathwise import UNROLL, Pool, can_differentiate
from .prior import SMALL_TOTAL
from .search import utilities
from .workshop import Tensors, Workshop

_MOST_WARM_UP = 80


def leave_one_out_elbo(finite: bool, model: Callable[[], None], guide: Callable[[], None]) -> Tensor:
    """Minus the ELBO, with a score-function gradient in which the other particles are each one's baseline.

    If the particles are all the points of a `finite` family, this gradient is the natural one.
    """
    guide_trace: Any = poutine.trace(guide).get_trace()
    model_trace: Any = poutine.trace(poutine.replay(model, guide_trace)).get_trace()
    latent, factor = guide_trace.nodes["latent"], model_trace.nodes["evidence"]
    log_q = latent["fn"].log_prob(latent["value"])
    with torch.no_grad():
        weights = model_trace.nodes["latent"]["fn"].log_prob(latent["value"]) + factor["fn"].log_factor - log_q
        if not weights.isfinite().all():
            raise ValueError("the ELBO is not finite; give the guide's sites the supports of the prior's")
        elbo = weights @ log_q.exp() if finite else weights.mean()
    surrogate = ((weights - weights.mean()) * log_q).sum() / max(len(weights) - 1, 1)
    return -(surrogate - surrogate.detach() + elbo)


class Evidence:
    """Estimates of the model's log factor. `flat` tells that the last one saw almost no run succeed."""

    def __init__(self, chart: Chart, objective: Average, problems: Problems, workshop: Workshop) -> None:
        theta, self.count = problems.affordable_head()
        self.objective, self.n, self.flat, self.warm_ups = objective, problems.n, False, 0
        self.evaluate = Evaluator(chart, theta, workshop, detailed=objective.name not in ("stopping_time", "solved"))
        self.generator = workshop.generator()

    def _factors(self, latents: Tensor, rows: Tensor) -> tuple[Tensor, Tensors]:
        results = self.evaluate(latents, rows, measure=partial(_values, self.objective), keep=self.objective.keep)
        return self._log_factor(results["values"]).mean(1) * self.n, results

    def _log_factor(self, values: Tensor) -> Tensor:
        assert self.objective.theorem is not None
        return torch.from_numpy(self.objective.theorem.log_factor(values.numpy(), self.n))

    def exact(self, latents: Tensor) -> Tensor:
        return self._factors(latents, torch.arange(self.count))[0]

    def sampled(self, problems: int, may_warm_up: bool, latents: Tensor) -> Tensor:
        """From a few shared problems. While the objective is flat, ranks by effort stand in for it."""
        factors, results = self._factors(latents, torch.randperm(self.count, generator=self.generator)[:problems])
        stuck = (results["values"] == 1).double().mean() > 0.9 and not results["solved"].double().mean() > 0.1
        self.flat = bool(may_warm_up and stuck and self.warm_ups < _MOST_WARM_UP)
        self.warm_ups += self.flat
        return factors + 200 * utilities(results["effort"].mean(1)) if self.flat else factors

    def pathwise(self, pool: Pool, latents: Tensor) -> Tensor:
        """The factor for a smooth estimate of τ: the log distance to the tolerance over the log decay in a step."""
        (z,), t_max = latents, self.evaluate.chart.problem.t_max
        gradient, decay = pool.gradient(z)
        decay = max(decay, pool.distance / t_max)
        factor = self.n * self._log_factor(
            torch.tensor(min(pool.distance / decay / t_max, 1.0), dtype=torch.float64)[None]
        )
        # The unrolled steps' mean log error is about −decay·(UNROLL + 1)/2, and the factor goes as 1/decay.
        return factor * (1 + gradient @ (z - z.detach()) / (decay * (UNROLL + 1) / 2))


def _values(objective: Average, runs: Runs) -> Tensors:
    return {"values": objective.measure(runs, 0)[0]}


class Schedule(NamedTuple):
    """How SVI runs. `estimate` maps the particles to their log factors."""

    estimate: Callable[[Tensor], Tensor]
    particles: int
    steps: int
    optimizer: Any
    pathwise: bool = False


def _schedule(prior: Any, family: Family, evidence: Evidence, trained: bool, seconds: float) -> Schedule:
    def adam(rate: float) -> Any:
        return PyroOptim(torch.optim.Adam, {"lr": rate, "betas": (0.7, 0.9)})

    if isinstance(prior, Table):  # Each of these natural-gradient steps halves the distance to the Gibbs posterior.
        count, factors = len(prior.points), evidence.exact(prior.points)
        return Schedule(lambda _: factors, count, 100, PyroOptim(torch.optim.SGD, {"lr": max(count - 1, 1) / 2}))
    evaluate = evidence.evaluate
    if evaluate.chart.size > SMALL_TOTAL and not isinstance(family, Program) and can_differentiate(evaluate.kernel):
        pool = Pool(evaluate, torch.arange(evidence.count), evaluate.chart.problem.t_max)
        steps, rate = (20, 0.002) if trained else (600, 0.03)
        return Schedule(partial(evidence.pathwise, pool), 1, steps, adam(rate), pathwise=True)
    particles, steps, rate = (8, 10, 0.05) if trained else (16, 100, 0.2)
    run = evaluate.kernel.seconds_per_run * evaluate.chart.problem.t_max / 4
    problems = min(max(int(seconds / (steps * particles * run)), 1), 16)
    return Schedule(partial(evidence.sampled, problems, not trained), particles, steps, adam(rate))


def fit(prior: Any, family: Family, evidence: Evidence, trained: bool, seconds: float) -> tuple[Any, list[float]]:
    """The posterior, and SVI's loss at each step. A prior that is already `trained` needs only a short, gentle fit."""
    chart, workshop = evidence.evaluate.chart, evidence.evaluate.workshop
    plan, stream = _schedule(prior, family, evidence, trained, seconds), Stream(workshop.next_seed())

    def model() -> None:
        particles = pyro.plate("particles", plan.particles)
        with particles:
            latents = pyro.sample("latent", prior)
        with poutine.block():
            log_factors = plan.estimate(latents)
        with particles:
            pyro.factor("evidence", log_factors)

    def guide() -> None:
        posterior = family.posterior(chart, prior)
        with stream, pyro.plate("particles", plan.particles):
            pyro.sample("latent", posterior.has_rsample_(plan.pathwise))

    chosen = poutine.Trace()
    if isinstance(prior, Table):  # Its particles are not drawn: each candidate is one.
        chosen.add_node("latent", type="sample", value=prior.points, is_observed=False, infer={})
    history: list[float] = []
    with pyro.get_param_store().scope(), poutine.block(), torch.enable_grad(), one_thread():
        loss = pyro.infer.Trace_ELBO() if plan.pathwise else partial(leave_one_out_elbo, isinstance(prior, Table))
        svi = pyro.infer.SVI(model, poutine.replay(guide, chosen), plan.optimizer, loss)
        done = 0.0
        while done < 1:
            spent = workshop.spent
            history.append(float(svi.step()))
            done += 0 if evidence.flat else max(1 / plan.steps, (workshop.spent - spent) / seconds)
            workshop.progress("Fitting the posterior", min(done, 1.0))
            for parameter, optimizer in () if isinstance(prior, Table) else plan.optimizer.optim_objs.items():
                # Ranks reward a wide search, which the warm-up would leave for SVI to undo.
                held = evidence.flat and pyro.get_param_store().param_name(parameter) in ("log_scale", "factor")
                optimizer.param_groups[0]["lr"] = 0 if held else optimizer.defaults["lr"] * 0.02 ** (done**2)
        with torch.no_grad():
            return family.posterior(chart, prior), history
