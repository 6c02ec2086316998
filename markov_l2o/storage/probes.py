"""What a file keeps of a problem's and an algorithm's behaviour, and how `load` finds that either has changed."""

from typing import Any

import torch

from ..engine.kernel import Kernel
from ..interface import stop
from ..interface.algorithm import Fixed
from ..interface.problem import Problem
from ..utils import trees
from . import fingerprint, whole_runs
from .encoding import is_built_in

_SAME_GENERATOR, _SAME_DRAWS, _SAME_STEPS = 1e-6, 1e-5, 1e-3
"""Relative tolerances. Draws may be rounded in single precision, and steps amplify that."""


def record(problem: Problem, fixed: Fixed) -> dict[str, Any]:
    """The inputs that are stored, and what the problem and the algorithm give at them."""
    kernel, theta = Kernel(problem, fixed, detailed=False), fingerprint.averages(problem)
    points, noise = fingerprint.probe_points(problem, theta), fingerprint.probe_noise(kernel)
    probes = {
        "theta": theta,
        "points": points,
        "behaviour": fingerprint.behaviour(problem, theta, points),
        "random": fingerprint.random_numbers(),
        "drawn": (mean := fingerprint.mean_of_draws(problem)) is not None,
        "mean": mean,
        "noise": noise,
        "steps": fingerprint.first_steps(kernel, theta, noise, fixed.alpha),
        "runs": whole_runs.record(kernel, theta, endless=not is_built_in(fixed.inner)),
    }
    if not isinstance(problem.stop, stop.Rule):
        boundary = fingerprint.stopping_boundary(kernel, theta)
        probes |= {"boundary": boundary, "stops": fingerprint.stops(problem, theta, boundary)}
    return probes


def problem_differences(
    problem: Problem, saved: dict[str, Any], probes: dict[str, Any], same_distribution: bool
) -> list[str]:
    """In words, how the problem differs from the one with the `saved` facts and these probes."""
    facts, theta = fingerprint.facts(problem), probes["theta"]
    shapes = facts["shape of θ"]  # A column that has been added changes nothing, unless the probes say so.
    facts["shape of θ"] = (
        {key: shapes[key] for key in shapes if key in theta} if shapes.keys() >= theta.keys() else shapes
    )
    if not (facts["labels of θ"] and saved.get("labels of θ")):  # Arrays without labels go by position.
        saved.pop("labels of θ", None)
    saved.setdefault("constraints", None)
    if differences := [
        f"the {name} was {saved[name]} and is now {facts[name]}" for name in saved if saved[name] != facts[name]
    ]:
        return differences
    now = fingerprint.behaviour(problem, theta, probes["points"])
    names = [
        name for name, then in probes["behaviour"].items() if not fingerprint.agree(now[name], then, problem.dtype)
    ]
    if "boundary" in probes and not torch.equal(fingerprint.stops(problem, theta, probes["boundary"]), probes["stops"]):
        names.append("stopping rule or its tolerance")
    comparable = same_distribution and problem.own_instances is None and probes["drawn"]
    if comparable and trees.same(fingerprint.random_numbers(), probes["random"], _SAME_GENERATOR):
        then = probes.get("mean", theta)  # Format 1 has only the averages of the examples.
        drawn = fingerprint.mean_of_draws(problem) if "mean" in probes else fingerprint.averages(problem)
        names += (
            []
            if drawn is not None and trees.same([drawn[key] for key in then], then, _SAME_DRAWS)
            else ["distribution of θ"]
        )
    return [f"the {name} differs" for name in names]


def algorithm_differences(problem: Problem, fixed: Fixed, probes: dict[str, Any]) -> list[str]:
    """In words, how the algorithm's runs differ from those that were saved."""
    kernel = Kernel(problem, fixed, detailed=False)
    steps = fingerprint.first_steps(kernel, probes["theta"], probes["noise"], fixed.alpha)
    same_noise = probes.get("other_draws") or trees.same(fingerprint.probe_noise(kernel), probes["noise"], _SAME_DRAWS)
    same_generator = trees.same(fingerprint.random_numbers(), probes["random"], _SAME_GENERATOR)
    if not trees.same(steps, probes["steps"], _SAME_STEPS) or (same_generator and not same_noise):
        return [f"{fixed.label()} takes other steps than the algorithm that was saved"]
    if "runs" in probes and whole_runs.differ(kernel, probes["theta"], probes["runs"]):
        return [f"later in its runs, {fixed.label()} takes other steps than it did, so it or the loss has changed"]
    return []
