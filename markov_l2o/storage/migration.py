"""Opening what earlier releases saved."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

from ..certificates.certificate import Certificate
from ..certificates.drift import contradiction
from ..engine.kernel import Kernel
from ..interface import stop
from ..interface.algorithm import Algorithm
from ..interface.problem import Problem
from ..process.blocks import Problems, run_all
from ..utils.errors import caller_level
from ..utils.isolation import derive
from ..utils.reach import Reach

_MOST_RUNS = 2000
"""Enough to show a changed algorithm, and few enough to keep `load` to seconds."""
_RESIDUAL, _AT_DECLARED_STEP = "proximal residual < ", "proximal residual at step 1/smoothness < "


def from_format_1(content: dict[str, Any], facts: dict[str, Any], problem: Problem) -> None:
    """Bring the parts of a file of format 1 up to date, in place."""
    content["seen"] = dataclasses.replace(content["seen"], columns=(tuple(sorted(facts["shape of θ"])),))
    declared_smoothness = not content["probes"]["behaviour"]["declared optimum or smoothness"][:, -1].isnan().all()
    if declared_smoothness:  # That was then the default step of `residual_below`, and the words left it out.
        facts["stopping rule"] = facts["stopping rule"].replace(_RESIDUAL, _AT_DECLARED_STEP)
    if problem.own_instances is None and Reach(problem.theta).generators:  # They were not seeded, so the draws differ.
        content["probes"]["drawn"] = False


def from_format_2(content: dict[str, Any], problem: Problem) -> None:
    """Mini-batches keep their distribution, but a seed now gives other rows."""
    content["probes"]["other_draws"] = problem.rows is not None


def with_certified_rule(problem: Problem, facts: dict[str, Any]) -> Problem:
    """The problem at the step 1/smoothness, if the solver was certified at that and the problem's rule means it."""
    tolerance = problem.rule.tolerance
    if facts["stopping rule"] != f"{_AT_DECLARED_STEP}{tolerance!r}" or str(problem.rule) == facts["stopping rule"]:
        return problem
    if str(problem.rule) == f"{_RESIDUAL}{tolerance!r}":
        warnings.warn(
            "This solver was certified for residual_below at the step 1/smoothness, and keeps that rule, which is "
            'looser than step 1 if the smoothness is above 1. Pass step="1/smoothness" to say so, or learn again.',
            stacklevel=caller_level(),
        )
    elif callable(problem.smoothness) or str(problem.rule) != str(
        stop.residual_below(tolerance, 1 / (problem.smoothness or 1))
    ):
        return problem
    return problem.replace(stop=stop.residual_below(tolerance, "1/smoothness"))


def require_certificate_holds(problem: Problem, algorithm: Algorithm, certificate: Certificate, path: Path) -> None:
    """Format 1 has only the first steps of a run. So whole runs on new problems are held against the certificate."""
    if problem.own_instances is None:
        problems = Problems(problem, min(max(certificate.n, 1000), _MOST_RUNS), derive("load"))
        if findings := contradiction(run_all(Kernel(problem, algorithm, detailed=False), problems, ()), certificate):
            raise ValueError(
                f"the certificate in {path} would not apply: {algorithm.label()} takes other steps than the algorithm "
                f"that was saved. On new problems, {findings}"
            )
