"""From problems to a certified algorithm: the prior, the number of problems, the posterior, and the certificate."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from pyro.optim import PyroOptim

from ..certificates.certificate import Certificate
from ..certificates.data_split import Split
from ..certificates.issuing import Certification, Measurements, side_by_side
from ..certificates.methods import Evidence, FinitePosterior, Fresh, Method, OneDraw, PriorCentre
from ..certificates.quality import Quality
from ..certificates.questions import Average, Plan
from ..certificates.sample_size import enough_problems
from ..engine.kernel import Kernel
from ..engine.run_time import seconds_to_draw
from ..interface.algorithm import Algorithm, Fixed
from ..process.blocks import Problems, run_all
from ..process.runs import Runs
from ..utils import trees
from ..utils.isolation import seeded
from ..utils.progress import part_of
from . import svi
from .answers import Answers, reference_answers
from .bound_model import BoundModel
from .distributions import Drawn, Gaussian, own_prior
from .evaluation import Evaluator
from .guides import Family
from .parameter_space import ParameterSpace
from .posterior import CENTRE_WEIGHT, Deploy, Deployment, PosteriorBudget, deployment, draw_pays, fit_posterior
from .prior_stages import PriorStages, Version
from .race import Race, RaceResult, SearchSpace
from .slowness import Slowness
from .training import CORES, Training

PRIOR_SECONDS, POSTERIOR_SECONDS, CERTIFYING_SECONDS = 16.0, 1.0, 5.0
"""Modelled seconds for each part at effort 1. Small problems take less. Without a trained prior, the posterior gets
the prior's time."""

_PILOT = 500
"""Runs on prior problems, from which n and the theorems' free parameters are chosen."""
_FEWEST_PROBLEMS = 50
"""To certify, however slow a run is. So many can show 90% solved."""
_UNTRAINED_STEPS = 0.25
"""Without a trained prior, runs are expected to take this share of `t_max`."""
_MANY = 5000
"""A class that can afford to certify so many problems will be solved in large batches too."""

_PRIOR_WIDTH = 0.5
"""The prior has this share of the last stage's spread, so that its draws are nearly as good as its centre."""

_MODEL_ERROR = 1.1
"""Learning has paid if it beats the classical algorithm so many times, since the model of their seconds is rough."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """A call of `learn`, checked and with its defaults.

    `search_space` is None if the prior is the algorithm's own. `method` is the one that is planned. With `chooses_n`,
    the number of certification problems is still open. `quality` makes the question that holds the reference.
    """

    algorithm: Algorithm
    search_space: SearchSpace | None
    family: Family
    optimizer: PyroOptim | None
    objective: Average
    certification: Certification
    deploy: Deploy
    method: Method
    effort: float
    chooses_n: bool
    slowness: Slowness
    seed: int
    quality: Callable[[], Quality]
    has_default_claims: bool


class Learned(NamedTuple):
    """`digest` names the program that was certified."""

    deployed: Algorithm
    certificate: Certificate
    prior: Drawn
    posterior: Drawn
    fit: svi.Fit
    digest: str


class Learner:
    """The methods that come before `_fit` see the prior problems alone, and settle all that the theorems need fixed."""

    def __init__(self, request: Request, data: Split, training: Training) -> None:
        self.request, self.data, self.training, self.problem = request, data, training, data.test.problem

    def run(self) -> Learned:
        race = self._race()
        request, training = self.request, self.training
        space = race.winner.space if race else ParameterSpace(self.problem, request.algorithm)
        normal = Gaussian(race.winner.loc, _PRIOR_WIDTH * race.winner.scale) if race else own_prior(space)
        with seeded(training.next_seed()):
            prior = Drawn(space, request.family.restricted(space, normal) if space.size else normal, self.data.used)
        typical = Fixed(space.algorithm, space.alpha(normal.loc), self.data.used) if race else prior
        kernel = training.kernel(self.problem, typical)
        kernel.build_ahead()
        pilot = self._pilot(kernel, race)
        if request.chooses_n:
            self.data = self.data._replace(test=dataclasses.replace(self.data.test, n=self._size(kernel, pilot)))
        objective = request.objective.settled(
            Plan(kernel, OneDraw(0.0), self.data.n, request.certification.share, pilot)
        )

        fit, chosen, before = self._fit(prior, objective, race, kernel, pilot)
        training.checkpoint.save()
        certification = request.certification.settled(kernel, self._planned(chosen.method), self.data.n, pilot)
        # The solver is captured after the runs that certify it, and must be the program that it was before them.
        plain = training.kernel(self.problem, chosen.algorithm, detailed=False)
        plain.build_ahead(for_batches=self.data.n >= _MANY)
        found, certificate = self._certified(certification, chosen)
        stages = [*_prior_stages(race, self.data), self._last_stage(before, found, chosen.method)]
        notes = request.slowness.notes + _verdict(race, request)
        certificate = dataclasses.replace(
            certificate,
            about=certificate.about | {"effort": request.effort, "stages": stages},
            notes=certificate.notes + notes,
        )
        posterior = Drawn(space, fit.posterior, self.data.used)
        return Learned(chosen.algorithm, certificate, prior, posterior, fit, plain.digest())

    def _certified(self, certification: Certification, chosen: Deployment) -> tuple[Measurements, Certificate]:
        """Run each algorithm that the method needs on all the certification problems."""
        parts, progress = [], partial(self.training.progress, "Certifying")
        for number, algorithm in enumerate(chosen.tested):
            kernel = self.training.kernel(self.problem, algorithm)
            report = part_of(progress, number, len(chosen.tested))
            parts.append(certification.measure(kernel, self.data, self.training.executor, report))
        found = side_by_side(parts) if isinstance(chosen.method, FinitePosterior) else parts[0]
        return found, certification.certificate(found, kernel, chosen.method, self.data, self.request.seed)

    def _planned(self, method: Method) -> Method:
        """Constants follow from the kind of method alone, and not from its price, which the data have shaped."""
        if isinstance(method, Fresh):
            return method
        return OneDraw(-math.log(1 - CENTRE_WEIGHT)) if isinstance(self.request.method, Fresh) else self.request.method

    def _race(self) -> RaceResult | None:
        request = self.request
        if request.search_space is None or self.data.prior is None:
            return None
        seconds = PRIOR_SECONDS * min(request.effort, 1)
        answers = self._answers(self.data.prior, seconds)
        stages = PriorStages(self.data.prior, request.objective, self.training, seconds, answers)
        result = Race(request.search_space, stages, request.effort).run()
        self.training.progress("Building the prior", 1.0)
        return result

    def _answers(self, problems: Problems, seconds: float) -> Answers | None:
        """Where there are several minima, the certificate also gets the claim `quality` by default."""
        request, rule = self.request, self.problem.rule
        if not self.problem.differentiable or (rule.stationarity is None and not rule.is_unit_free):
            return None  # The stopping rule itself says what a good answer is, as a threshold on the loss does.
        reference = request.quality().reference
        assert reference is not None
        answers = reference_answers(reference.kernel, problems, self.training, seconds)
        if answers and answers.has_several_minima and request.has_default_claims:
            questions = request.certification.questions | {"quality": request.quality()}
            self.request = dataclasses.replace(
                request, certification=Certification(questions, request.certification.delta)
            )
        return answers

    def _pilot(self, kernel: Kernel, race: RaceResult | None) -> Runs | None:
        """Runs on prior problems, those held back first."""
        if (problems := self.data.prior) is None:
            return None
        rows = race.held[: max(race.winner.count, 1)] if race else torch.arange(problems.affordable)
        rows = rows[: _PILOT if race else self._affordable(kernel, self.problem.t_max, POSTERIOR_SECONDS)][:_PILOT]
        theta = trees.take(problems.head(int(rows.max()) + 1), rows)
        keep = self.request.certification.keep | set(self.request.objective.keep)
        return run_all(kernel, Problems.given(self.problem, theta, problems.seed), keep, self.training.executor)

    def _affordable(self, kernel: Kernel, steps: float, seconds: float) -> int:
        return max(int(seconds / self.training.run_time(kernel).of(steps)), 4)

    def _size(self, kernel: Kernel, pilot: Runs | None) -> int:
        """The n that a tight certificate needs, as far as the effort allows, to two digits.

        Without a trained prior, the pilot says little about the algorithm that will be deployed.
        """
        request, certification = self.request, self.request.certification
        known = pilot if request.search_space is not None else None
        steps = float(known.steps.double().mean()) if known is not None else _UNTRAINED_STEPS * self.problem.t_max
        each = self.training.run_time(kernel).of(steps)
        each += request.slowness.draw * seconds_to_draw(self.data.test.sampler)
        each += sum(question.seconds(pilot) for question in certification.questions.values()) / CORES
        each *= request.family.runs_per_problem
        wanted = enough_problems(known, self.problem.t_max, request.method, certification.share)
        n = max(min(wanted, int(CERTIFYING_SECONDS * request.effort / each)), _FEWEST_PROBLEMS)
        return max(int(float(f"{n:.2g}")), certification.least_problems(kernel, request.method))

    def _fit(
        self, prior: Drawn, objective: Average, race: RaceResult | None, kernel: Kernel, pilot: Runs | None
    ) -> tuple[svi.Fit, Deployment, float | None]:
        """The posterior, what is deployed, and the mean steps before this stage if they differ from those after it."""
        request, training, space = self.request, self.training, prior.space
        if not space.size:
            fixed = Fixed(space.algorithm, space.alpha(torch.zeros(0)), self.data.used)
            return svi.Fit(prior.distribution, {}, []), Deployment(fixed, Fresh(), [fixed]), None
        if race:
            evaluate = race.winner.evaluate.on(objective, self.data.test)
        else:
            evaluate = Evaluator(space, objective, self.data.test, training)
        model = BoundModel(evaluate.kernel.with_prior(prior), evaluate, self.data.used)
        seconds = request.effort * (POSTERIOR_SECONDS if race else PRIOR_SECONDS)
        budget = PosteriorBudget(
            race is not None,
            seconds,
            race.winner.steps if race else _UNTRAINED_STEPS * self.problem.t_max,
            request.effort,
        )
        fit = fit_posterior(model, prior.distribution, request.family, request.optimizer, budget)
        posterior, has_centre = Drawn(space, fit.posterior, self.data.used), isinstance(request.method, PriorCentre)
        weight = 1 - CENTRE_WEIGHT if has_centre else 1
        chosen, z = deployment(request.deploy, prior.distribution, posterior, training.next_seed(), weight)
        count = max(evaluate.affordable(request.effort * POSTERIOR_SECONDS / 4, budget.steps), 4)
        if race is not None and has_centre:
            can_answer = request.certification.least_problems(kernel, chosen.method) <= self.data.n
            if not (can_answer and draw_pays(model, race.winner.loc, z, chosen.method.complexity, count)):
                return fit, Deployment(kernel.algorithm, request.method, [kernel.algorithm]), None
        rows = model.rows[: min(count, _PILOT)]
        with seeded(training.next_seed()):
            latents = race.winner.loc[None] if race else prior.distribution.sample((min(len(rows), 64),))
        rows = rows[: len(rows) // len(latents) * len(latents)].reshape(len(latents), -1)
        return fit, chosen, float(evaluate(latents, rows).steps.mean())

    def _last_stage(self, before: float | None, found: Measurements, method: Method) -> dict[str, Any]:
        """Its price is how far the bound on the mean steps lies above that of an algorithm which had been given."""
        share, t_max = self.request.certification.share, self.problem.t_max
        evidence = Evidence(method, share, self.data.distinct)
        after = t_max * evidence.mean(found.times)
        times = method.likeliest(found.times)
        given = Evidence(Fresh(), share, self.data.distinct)
        gaps = (
            evidence.upper(found.times, None, False) - evidence.mean(found.times),
            given.upper(times, None, False) - given.mean(times),
        )
        paid = {"nats": method.complexity, "steps": t_max * (gaps[0] - gaps[1])}
        return _stage("PAC-Bayes", after if before is None else before, after, paid)


def _stage(name: str, before: float, after: float, paid: dict[str, Any]) -> dict[str, Any]:
    return {"stage": name, "steps_before": before, "steps_after": after, "gained": before - after, "paid": paid}


def _prior_stages(race: RaceResult | None, data: Split) -> list[dict[str, Any]]:
    if race is None or data.prior is None:
        return []

    def steps(version: Version) -> float:
        return float(version.held.steps.mean())

    first, calibrated, winner = map(steps, (race.first, race.winner.origin or race.winner, race.winner))
    paid = {"prior_problems": data.prior.n}
    return [
        _stage("calibration", first, calibrated, paid),
        _stage("the race, by SVI", calibrated, winner, paid),
    ]


def _verdict(race: RaceResult | None, request: Request) -> tuple[str, ...]:
    """A note for the certificate if learning did not pay."""
    if (
        race is None
        or request.search_space is None
        or request.search_space.first is request.algorithm
        or race.advantage > _MODEL_ERROR
    ):
        return ()
    classical = request.search_space.first.label()
    outcome = f"so the solver is {classical} itself" if race.winner is race.first else "or hardly so"
    return (f"Learning did not pay: on the prior problems nothing that was learned beat {classical}, {outcome}.",)
