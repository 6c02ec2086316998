"""`ml.learn`."""

import functools
import numbers
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import torch
from pyro.optim import PyroOptim

from .. import objectives
from ..algorithms.catalogue import default_algorithm, default_search_space
from ..certificates.data_split import DEFAULT_PROBLEMS, split
from ..certificates.issuing import Askable, Certification, Claims, as_objective, has_defaults
from ..certificates.quality import Quality
from ..engine.kernel import Engine, Kernel
from ..engine.memory import require_memory
from ..engine.reachable import require_reachable
from ..engine.run_time import seconds_to_draw
from ..engine.sampler import Sampler, theta_sampler
from ..inference import slowness
from ..inference.checkpoint import Checkpoint
from ..inference.checks import require_used
from ..inference.guides import Family
from ..inference.learner import Learned, Learner, Request
from ..inference.parameter_space import ParameterSpace
from ..inference.posterior import Deploy, planned_method
from ..inference.race import SearchSpace
from ..inference.training import Training
from ..inference.user_guides import as_family
from ..interface import instances
from ..interface.algorithm import Algorithm, Deploys, as_algorithm
from ..interface.problem import Problem
from ..process.blocks import theta_size
from ..solver import Solver
from ..utils.digests import digest, settings_digest
from ..utils.errors import MistakeError
from ..utils.isolation import derive, plain_torch
from ..utils.progress import Report, reporting
from .claims import asked, with_reference

MAX_EFFORT = 10_000
"""It is days of work already."""

_COPIES_IN_LEARNING = 250
"""Learning on 512 × 512 pictures holds about so many arrays the size of x and θ, each with a copy: 2.2 GB."""

_SECONDS_TO_DRAW, _FEWEST_DRAWN, _MOST_PRIOR = 1.0, 64, 2000
"""By default, the prior gets as many problems as can be drawn in that time, within those limits."""
_FEWEST_PRIOR = 8
"""Of your own instances. With fewer left over by the claims, nothing could be learned."""


@plain_torch()
def learn(
    problem: Problem,
    algorithm: Algorithm | Deploys | None = None,
    *,
    effort: float = 1,
    baseline: Algorithm | Deploys | None = None,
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
    """Learn an algorithm for `problem`, and certify it.

    SVI builds a prior on `n_prior` problems, and then fits a posterior on n others. One α is deployed, and certified
    on those n.

    algorithm: by default the winner of a race among the built-in ones for the problem's kind.
    effort: so many times the default work. The seed still fixes the result.
    baseline: adds the claim `speed_up`, and the solver's `timing` beside that algorithm's.
    n_prior: by default 2,000, or a third of your own instances. With 0, the prior is the algorithm's own.
    n: by default enough for a tight certificate, as far as the effort allows, or the rest of your own instances.
    guide, objective, claims: see `ml.guides`, `ml.objectives` and `ml.claims`. The guide may also be the class of
        one of Pyro's normal autoguides.
    optimizer: one of `pyro.optim`, for the posterior. By default it is Adam with a falling rate.
    checkpoint: a folder in which an interrupted call leaves what the same call needs to resume.

    >>> import markov_l2o as ml
    >>> solver = ml.learn(ml.problems.lasso(12, 8))
    >>> solver.certificate["solved"].bound > 0.999
    True
    """
    _check_settings(effort, optimizer)
    given, deploy = default_algorithm(problem) if algorithm is None else as_algorithm(algorithm), Deploy(deploy)
    kernel, space = Kernel(problem, given, device=device, engine=engine), ParameterSpace(problem, given)
    family, target = as_family(guide, space), objectives.default() if objective is None else as_objective(objective)
    trained = n_prior != 0 and not family.keeps_own_prior(space)
    method = planned_method(deploy, family, space, trained)

    questions, seen = asked(claims, baseline, kernel, method), given.seen()
    if objective is not None:
        questions[target.name] = target
    if baseline is not None:
        seen |= as_algorithm(baseline).seen()
    certification = Certification(questions, delta)

    sampler, least = theta_sampler(problem), certification.least_problems(kernel, method)
    slow = slowness.timed(kernel, sampler)
    n_prior = _default_n_prior(problem, sampler, slow, n, least) if n_prior is None else n_prior
    job = certification.digest(kernel, target, guide, deploy, algorithm is None, _settings(guide, optimizer))
    purpose, chooses_n = "learn" + job * (sampler is not None), sampler is not None and n is None
    data = split(
        problem,
        n_prior,
        max(least, DEFAULT_PROBLEMS) if chooses_n else n,
        seed,
        purpose,
        seen,
        kernel.keys_read,
        effort,
    )
    if trained and data.prior is None:
        trained, method = False, planned_method(deploy, family, space, False)
    require_memory(_COPIES_IN_LEARNING * (problem.dimension + theta_size(problem)), "learning", "use a smaller problem")
    require_reachable(kernel, data.test.n)
    require_used(space, kernel)
    certification.settled(kernel, method, data.n, None)

    search_space = default_search_space(problem) if algorithm is None else SearchSpace.of(given)
    request = Request(
        algorithm=given,
        search_space=search_space if trained else None,
        family=family,
        optimizer=optimizer,
        objective=target,
        certification=certification,
        deploy=deploy,
        method=method,
        effort=float(effort),
        chooses_n=chooses_n,
        slowness=slow,
        seed=seed,
        quality=functools.cache(lambda: with_reference(Quality(), kernel)),
        has_default_claims=has_defaults(claims),
    )
    sizes = data.test.n, chooses_n, n_prior, request.effort
    name = digest(job, data.test.seed, *sizes, sorted(data.used.instances), engine, slow)
    saved = Checkpoint(None if checkpoint is None else Path(checkpoint, f"learn-{name}.checkpoint"))
    with saved:
        with reporting(progress) as report:
            stream = derive((data.prior or data.test).seed, "training")
            training = Training(stream, kernel.device, engine, executor, report, saved, slow.step)
            learned = Learner(request, data, training).run()
        return _solver(problem, learned, engine, baseline)


def _check_settings(effort: Any, optimizer: Any) -> None:
    if isinstance(effort, bool) or not isinstance(effort, numbers.Real) or not 0 < float(effort) <= MAX_EFFORT:
        raise ValueError(
            f"effort must be a positive number of at most {MAX_EFFORT:,}, such as 0.5 or 4, not {effort!r}"
        )
    if optimizer is not None and not isinstance(optimizer, PyroOptim):
        raise ValueError(f'optimizer must be one of Pyro\'s, such as pyro.optim.Adam({{"lr": 0.1}}), not {optimizer!r}')


def _solver(problem: Problem, learned: Learned, engine: Engine | None, baseline: Algorithm | Deploys | None) -> Solver:
    deployed, certificate, prior, posterior, fit, certified = learned
    solver = Solver(problem, deployed, certificate, prior, posterior, tuple(fit.history), fit.parameters, engine)
    if solver.digest != certified:
        raise MistakeError(
            "a value that the problem or the algorithm reads changed while it was being certified, so the solver "
            "would not be the one that was tested; keep such values fixed, and keep no state in the loss"
        )
    if baseline is not None:
        object.__setattr__(solver, "timing", solver.time(baseline))
    return solver


def _settings(guide: Any, optimizer: Any) -> str:
    """A hash of what a guide and an optimizer hold in lists and dicts."""
    listed = [list(candidate.items()) for candidate in getattr(guide, "candidates", None) or ()]
    options = [getattr(guide, "keywords", {}), getattr(optimizer, "pt_optim_args", {})]
    return digest(listed, *(settings_digest(*part.values()) for part in options if isinstance(part, dict) and part))


def _default_n_prior(
    problem: Problem, theta: Sampler | None, slow: slowness.Slowness, n: int | None, least: int
) -> int:
    """Of your own instances it is a third, or what is left once the claims have the `least` that they need."""
    if theta is not None:
        each = slow.draw * seconds_to_draw(theta)
        return (
            _MOST_PRIOR if each * _MOST_PRIOR <= _SECONDS_TO_DRAW else max(int(_SECONDS_TO_DRAW / each), _FEWEST_DRAWN)
        )
    total = instances.count(problem.theta)
    if n is not None:
        return min(_MOST_PRIOR, max(total - n, 0))
    if least > 1 and total - least < _FEWEST_PRIOR:
        raise ValueError(
            f"{total:,} instances are too few for these claims: {least:,} must certify, and learning needs some more. "
            f"Bring about {least + max(least // 4, 4 * _FEWEST_PRIOR):,}, or ask for a lower quantile or fewer claims"
        )
    return min(_MOST_PRIOR, total // 3, total - least)
