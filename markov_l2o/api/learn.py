"""`ml.learn`."""

from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pyro.optim import PyroOptim

from .. import objectives
from ..algorithms.catalogue import default_menu
from ..certificates.data_split import Split, split
from ..certificates.issuing import Askable, Certification, Claims, as_objective, as_questions, side_by_side
from ..certificates.methods import FinitePosterior, Method, OneDraw
from ..certificates.questions import Average, Plan
from ..engine.kernel import Engine, Kernel
from ..engine.memory import require_memory
from ..engine.reachable import require_reachable
from ..inference import svi
from ..inference.bound_model import BoundModel
from ..inference.checks import require_used
from ..inference.deployment import Deploy, deployment, provisional_method
from ..inference.distributions import Drawn, own_prior
from ..inference.guides import Family, as_family
from ..inference.parameter_space import ParameterSpace
from ..inference.prior import Menu, Trainer
from ..inference.training import Training
from ..interface import instances
from ..interface.algorithm import Algorithm, Deploys, as_algorithm
from ..interface.problem import Problem
from ..process.blocks import Problems, run_all, theta_size
from ..solver import Solver
from ..utils import trees
from ..utils.digests import digest, settings_digest
from ..utils.errors import MistakeError
from ..utils.isolation import derive, plain_torch, seeded
from ..utils.progress import Report, reporting

_PILOT = 200

_COPIES_IN_LEARNING = 250
"""Learning on 512 × 512 pictures holds about so many arrays the size of x and θ, each with a copy: 2.2 GB."""


class _Request(NamedTuple):
    """A call of `learn`, checked and with its defaults. `trained` tells that the prior is built on prior problems."""

    menu: Menu
    family: Family
    optimizer: PyroOptim | None
    trained: bool
    target: Average
    certification: Certification
    deploy: Deploy
    method: Method
    seed: int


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
    optimizer: PyroOptim | None = None,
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
    guide, objective, claims: see `ml.guides`, `ml.objectives` and `ml.claims`. The guide may also be the class of
        one of Pyro's normal autoguides.
    optimizer: one of `pyro.optim`, for the posterior. By default it is Adam with a falling rate.
    checkpoint: a folder in which an interrupted call leaves what the same call needs to resume.
    """
    menu = default_menu(problem) if algorithm is None else Menu([as_algorithm(algorithm)])
    first, deploy = menu.candidates[0], Deploy(deploy)
    if optimizer is not None and not isinstance(optimizer, PyroOptim):
        raise ValueError(f'optimizer must be one of Pyro\'s, such as pyro.optim.Adam({{"lr": 0.1}}), not {optimizer!r}')
    target, questions = objectives.default() if objective is None else as_objective(objective), as_questions(claims)
    certification = Certification(questions if objective is None else questions | {target.name: target}, delta)
    kernel, space = Kernel(problem, first, device=device, engine=engine), ParameterSpace(problem, first)
    family = as_family(guide, space)
    job = certification.digest(kernel, target, guide, deploy, len(menu.candidates), _settings(guide, optimizer))
    n_prior = _default_n_prior(problem, n) if n_prior is None else n_prior
    data = split(problem, n_prior, n, seed, "learn" + job * callable(problem.theta), first.seen(), kernel.keys_read)
    require_memory(_COPIES_IN_LEARNING * (problem.dimension + theta_size(problem)), "learning", "use a smaller problem")
    require_reachable(kernel, data.test.n)
    require_used(space, kernel)
    trained = data.prior is not None and not family.keeps_own_prior(space)
    method = provisional_method(deploy, family, space, trained)
    certification.fixed(kernel, method, data.n, None)

    journal = None
    if checkpoint is not None:
        name = digest(job, data.test.seed, data.test.n, n_prior, sorted(data.used.instances), engine)
        journal = Path(checkpoint, f"learn-{name}.checkpoint")
    with reporting(progress) as report:
        training = Training(derive(data.test.seed, "training"), kernel.device, engine, executor, report, journal)
        try:
            solver = _learn(
                _Request(menu, family, optimizer, trained, target, certification, deploy, method, seed), data, training
            )
        except BaseException:
            training.save()
            raise
    training.finish()
    return solver


def _settings(guide: Any, optimizer: Any) -> str:
    """A hash of what a guide and an optimizer hold in lists and dicts."""
    listed = [list(candidate.items()) for candidate in getattr(guide, "candidates", None) or ()]
    options = [getattr(guide, "keywords", {}), getattr(optimizer, "pt_optim_args", {})]
    return digest(listed, *(settings_digest(*part.values()) for part in options if isinstance(part, dict) and part))


def _default_n_prior(problem: Problem, n: int | None) -> int:
    if callable(problem.theta):
        return 500
    total = instances.count(problem.theta)
    return min(500, total // 3 if n is None else max(total - n, 0))


def _learn(request: _Request, data: Split, training: Training) -> Solver:
    menu, family, optimizer, trained, target, certification, deploy, method, seed = request
    problem, executor = data.test.problem, training.executor

    # Everything that the theorems need fixed is settled here, from the prior problems alone.
    space, seconds, pilot_size = ParameterSpace(problem, menu.candidates[0]), 25.0, _PILOT
    distribution = own_prior(space)
    if trained and data.prior is not None:
        trainer = Trainer(data.prior, training)
        space, distribution = trainer.build(menu, data.n)
        seconds, pilot_size = 0.12 * trainer.seconds, min(len(trainer.held), _PILOT)
    if space.size:
        with seeded(training.next_seed()):
            distribution = family.restricted(space, distribution)
    prior = Drawn(space, distribution, data.used)
    kernel, pilot = training.kernel(problem, prior), None
    if data.prior is not None:
        pilot = run_all(kernel, _last(data.prior, pilot_size), certification.keep | set(target.keep), executor)
    certification = certification.fixed(kernel, method, data.n, pilot)
    target = target.fixed(Plan(kernel, OneDraw(0.0), data.n, certification.share, pilot))

    fit = svi.Fit(distribution, {}, [])
    if space.size:
        fit = svi.fit(BoundModel(kernel, target, data, training), distribution, family, optimizer, trained, seconds)
    posterior = Drawn(space, fit.posterior, data.used)
    training.save()

    deployed, method, tested = deployment(
        deploy if space.size else Deploy.DRAW, distribution, posterior, training.next_seed()
    )
    # The solver is captured after the runs that certify it, and must be the program that it was before them.
    parts, before = [], training.kernel(problem, deployed, detailed=False).digest()
    for candidate in tested:
        kernel = training.kernel(problem, candidate)
        parts.append(certification.measure(kernel, data, executor, training.progress))
    found = side_by_side(parts) if isinstance(method, FinitePosterior) else parts[0]
    certificate = certification.certificate(found, kernel, method, data, seed)
    solver = Solver(
        problem, deployed, certificate, prior, posterior, tuple(fit.history), fit.parameters, training.engine
    )
    if solver.digest != before:
        raise MistakeError(
            "a value that the problem or the algorithm reads changed while it was being certified, so the solver "
            "would not be the one that was tested; keep such values fixed, and keep no state in the loss"
        )
    return solver


def _last(problems: Problems, size: int) -> Problems:
    """The last prior problems in use, which training held back."""
    theta, count = problems.affordable_head()
    return Problems(problems.problem, min(size, count), problems.seed, trees.take(theta, slice(-size, None)))
