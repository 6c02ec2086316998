"""`ml.certify`."""

import dataclasses
from concurrent.futures import Executor
from functools import partial

import torch

from ..certificates.certificate import Certificate
from ..certificates.convergence import ConvergenceConditions
from ..certificates.data_split import split
from ..certificates.issuing import Certification, Claims
from ..certificates.methods import Fresh
from ..certificates.questions import Question
from ..engine.kernel import Engine, Kernel
from ..engine.reachable import require_reachable
from ..interface.algorithm import Algorithm, Deploys, as_algorithm
from ..interface.problem import Problem
from ..process.blocks import run_all
from ..solver import Solver
from ..utils.isolation import plain_torch
from ..utils.progress import Report, reporting
from .claims import asked

_PILOT = 64
"""Runs on other problems, from which a claim's constants are chosen."""


@plain_torch()
def certify(
    problem: Problem,
    algorithm: Algorithm | Deploys,
    n: int | None = None,
    *,
    delta: float = 0.05,
    seed: int = 0,
    claims: Claims = None,
    baseline: Algorithm | Deploys | None = None,
    executor: Executor | None = None,
    device: str | torch.device = "cpu",
    engine: Engine | None = None,
    progress: bool | Report = False,
) -> Certificate:
    """Certify a fixed algorithm on n problems that it has not seen. The claims hold together with probability 1 − δ.

    n defaults to 1,000 fresh draws, or to all of the problem's own instances. An algorithm with a prior, such as
    `solver.posterior`, gets a fresh α for each problem. `baseline` adds the claim `speed_up`.

    >>> import markov_l2o as ml
    >>> certificate = ml.certify(ml.problems.lasso(12, 8), ml.algorithms.FISTA(), claims="solved")
    >>> certificate["solved"].statement
    'At least 99.7% of problems are solved within 600 steps.'
    """
    if isinstance(algorithm, Solver) and algorithm.problem.loss is problem.loss:
        algorithm.require_unchanged()  # Or the certificate would not be about what the solver runs.
    kernel, purpose = Kernel(problem, as_algorithm(algorithm), device=device, engine=engine), "certify"
    questions, seen = asked(claims, baseline, kernel, Fresh()), kernel.algorithm.seen()
    if baseline is not None:
        seen |= as_algorithm(baseline).seen()
    certification = Certification(
        {name: _with_known_constants(q, algorithm, problem) for name, q in questions.items()}, delta
    )
    wants_pilot = False
    if problem.own_instances is None:
        wants_pilot = any(question.wants_pilot for question in certification.questions.values())
        purpose += certification.digest(kernel)
    data = split(problem, _PILOT if wants_pilot else 0, n, seed, purpose, seen, kernel.keys_read)
    require_reachable(kernel, data.test.n)
    pilot = None if data.prior is None else run_all(kernel, data.prior, certification.keep, executor)
    certification = certification.settled(kernel, Fresh(), data.n, pilot)
    with reporting(progress) as report:
        found = certification.measure(kernel, data, executor, partial(report, "Certifying"))
    return certification.certificate(found, kernel, Fresh(), data, seed)


def _with_known_constants(question: Question, solver: object, problem: Problem) -> Question:
    """Held-out instances are too precious for a pilot, so a solver's own a, b and R are used again."""
    earlier = getattr(solver, "certificate", {}).get(question.name)
    if problem.own_instances is None or earlier is None or not isinstance(question, ConvergenceConditions):
        return question
    known = {
        name: earlier.details.get(name) for name in ("a", "b", "radius", "tolerance") if getattr(question, name) is None
    }
    return dataclasses.replace(question, **known)
