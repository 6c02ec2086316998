"""`ml.learn`."""

from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import torch

from .. import instances, objectives, trees
from ..algorithm import Algorithm, Deploys, as_algorithm
from ..algorithms.catalogue import default_menu
from ..certificates.data_split import Split, split
from ..certificates.issuing import Askable, Claims, Inquiry, as_question, as_questions, side_by_side
from ..certificates.questions import Average, Plan
from ..certificates.routes import FinitePosterior, OneDraw, Route
from ..digests import digest
from ..engine.kernel import Engine, Kernel
from ..engine.memory import require_memory
from ..engine.reachable import require_reachable
from ..errors import MistakeError
from ..isolation import derive, plain_torch, seeded
from ..learning import svi
from ..learning.chart import Chart
from ..learning.checks import require_used
from ..learning.deployment import Deploy, deployment, provisional_route
from ..learning.guides import Family, as_family
from ..learning.measures import Drawn, own_prior
from ..learning.prior import Menu, Trainer
from ..learning.workshop import Workshop
from ..problem import Problem
from ..process.blocks import Problems, run_all, theta_size
from ..progress import Report, reporting
from ..solver import Solver

_PILOT = 200

_COPIES_IN_LEARNING = 250
"""Learning on large pictures was measured to hold about so many arrays the size of x and θ, each with a copy."""


@plain_torch()
def learn(
    problem: Problem,
    algorithm: Algorithm | Deploys | None = None,
    *,
    n_prior: int | None = None,
    n: int | None = None,
    delta: float = 0.05,
    seed: int = 0,
    guide: Family | Callable[[Problem], Any] | None = None,
    objective: Askable | None = None,
    claims: Claims = None,
    deploy: Deploy = Deploy.DRAW,
    checkpoint: str | Path | None = None,
    executor: Executor | None = None,
    device: str | torch.device = "cpu",
    engine: Engine | None = None,
    progress: bool | Report = False,
) -> Solver:
    """Build a prior on `n_prior` problems, fit a posterior by SVI on n others, draw one α, and certify it.

    algorithm: by default the learned algorithm for the problem's kind, with the best of its preconditioners.
    n_prior, n: by default 500 and 1,000; of your own instances, a third (500 at most) and the rest. With `n_prior=0`
        the prior is the algorithm's own.
    guide, objective, claims: see `ml.guides`, `ml.objectives` and `ml.claims`.
    checkpoint: a folder in which an interrupted call leaves what the same call needs to resume.
    """
    menu = default_menu(problem) if algorithm is None else Menu([as_algorithm(algorithm)])
    first, deploy = menu.candidates[0], Deploy(deploy)
    target, inquiry = _inquiry(objective, claims, delta)
    kernel, chart = Kernel(problem, first, device=device, engine=engine), Chart(problem, first)
    listed = [list(candidate.items()) for candidate in getattr(guide, "candidates", None) or ()]
    job = inquiry.digest(kernel, target, guide, deploy, len(menu.candidates), digest(listed))
    n_prior, purpose = (
        _default_n_prior(problem, n) if n_prior is None else n_prior,
        "learn" + job * callable(problem.theta),
    )
    data = split(problem, n_prior, n, seed, purpose, first.seen(), kernel.keys_read)
    require_memory(_COPIES_IN_LEARNING * (problem.dimension + theta_size(problem)), "learning", "use a smaller problem")
    require_reachable(kernel, data.test.n)
    require_used(chart, kernel)
    family = as_family(guide, chart)
    trained = data.prior is not None and not family.keeps_own_prior(chart)
    route = provisional_route(deploy, family, chart, trained)
    inquiry.fixed(kernel, route, data.n, None)

    journal = None
    if checkpoint is not None:
        name = digest(job, data.test.seed, data.test.n, n_prior, sorted(data.used.instances), engine)
        journal = Path(checkpoint, f"learn-{name}.checkpoint")
    with reporting(progress) as report:
        workshop = Workshop(derive(data.test.seed, "training"), kernel.device, engine, executor, report, journal)
        try:
            solver = _learn(menu, family, trained, target, inquiry, deploy, route, data, seed, workshop)
        except BaseException:
            workshop.save()
            raise
    workshop.finish()
    return solver


def _default_n_prior(problem: Problem, n: int | None) -> int:
    if callable(problem.theta):
        return 500
    total = instances.count(problem.theta)
    return min(500, total // 3 if n is None else max(total - n, 0))


def _inquiry(objective: Askable | None, claims: Claims, delta: float) -> tuple[Average, Inquiry]:
    target, questions = objectives.default() if objective is None else as_question(objective), as_questions(claims)
    if not isinstance(target, Average):
        raise ValueError(f"{target.name} cannot be an objective; give a functional, an event or one of ml.objectives")
    return target, Inquiry(questions if objective is None else questions | {target.name: target}, delta)


def _learn(
    menu: Menu,
    family: Family,
    trained: bool,
    target: Average,
    inquiry: Inquiry,
    deploy: Deploy,
    route: Route,
    data: Split,
    seed: int,
    workshop: Workshop,
) -> Solver:
    problem, executor = data.test.problem, workshop.executor

    # Everything that the theorems need fixed is settled here, from the prior problems alone.
    chart, seconds, pilot_size = Chart(problem, menu.candidates[0]), 25.0, _PILOT
    measure = own_prior(chart)
    if trained and data.prior is not None:
        trainer = Trainer(data.prior, workshop)
        chart, measure = trainer.build(menu, data.n)
        seconds, pilot_size = 0.12 * trainer.seconds, min(len(trainer.held), _PILOT)
    if chart.size:
        with seeded(workshop.next_seed()):
            measure = family.restricted(chart, measure)
    prior = Drawn(chart, measure, data.used)
    kernel, pilot = workshop.kernel(problem, prior), None
    if data.prior is not None:
        pilot = run_all(kernel, _last(data.prior, pilot_size), inquiry.keep | set(target.keep), executor)
    inquiry = inquiry.fixed(kernel, route, data.n, pilot)
    target = target.fixed(Plan(kernel, OneDraw(0.0), data.n, inquiry.share, pilot))

    posterior = prior
    history: list[float] = []
    if chart.size:
        before = trees.apply(torch.clone, read := chart.law.reach().tensors)
        fitted, history = svi.fit(measure, family, svi.Evidence(chart, target, data.test, workshop), trained, seconds)
        if not trees.same(before, read):
            raise MistakeError("fitting the guide changed a tensor that the prior reads; give the guide a copy of it")
        posterior = Drawn(chart, fitted, data.used)
    workshop.save()

    deployed, route, tested = deployment(
        deploy if chart.size else Deploy.DRAW, measure, posterior, workshop.next_seed()
    )
    parts = []
    for candidate in tested:
        kernel = workshop.kernel(problem, candidate)
        parts.append(inquiry.measure(kernel, data, executor, workshop.progress))
    found = side_by_side(parts) if isinstance(route, FinitePosterior) else parts[0]
    certificate = inquiry.certificate(found, kernel, route, data, seed)
    return Solver(problem, deployed, certificate, prior, posterior, tuple(history), workshop.engine)


def _last(problems: Problems, size: int) -> Problems:
    """The last prior problems in use, which training held back."""
    theta, count = problems.affordable_head()
    return Problems(problems.problem, min(size, count), problems.seed, trees.take(theta, slice(-size, None)))
