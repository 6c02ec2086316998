"""Saving and loading a solver as one safetensors file."""

import contextlib
import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..certificates.certificate import Certificate
from ..engine.kernel import Engine, Kernel
from ..inference.distributions import Discrete, Drawn, Gaussian, Traced
from ..inference.parameter_space import ParameterSpace
from ..interface import stop
from ..interface.algorithm import Algorithm, Deploys, Fixed, as_algorithm
from ..interface.problem import Problem
from ..timing import Timing
from ..utils import trees
from ..utils.files import replacing
from ..utils.isolation import plain_torch, seeded
from . import fingerprint, migration, recording, whole_runs
from .contents import Contents
from .encoding import decode, encode, is_built_in

FORMAT = 3

_GUIDE_DRAWS = 1024


@plain_torch()
def save(solver: Contents, path: Path) -> None:
    space, fixed = solver.posterior.space, isinstance(solver.deployed, Fixed)
    alpha = solver.deployed.alpha if isinstance(solver.deployed, Fixed) else space.alpha(space.moments[0])
    content = {
        "algorithm": space.algorithm,
        "alpha": alpha,
        "fixed": fixed,
        "engine": solver.forced_engine,
        "measured": list(space.calibrated),
        "frozen": space.frozen,
        "prior": _distribution_parts(solver.prior.distribution),
        "posterior": _distribution_parts(solver.posterior.distribution),
        "seen": solver.posterior.seen(),
        "history": torch.tensor(solver.history, dtype=torch.float64),
        "parameters": solver.parameters,
        "timing": solver.timing and dataclasses.asdict(solver.timing),
        "program": recording.record(solver.problem, space, alpha) if is_built_in(space.algorithm) else None,
        "probes": _probes(solver.problem, Fixed(space.algorithm, alpha)),
    }
    tensors: dict[str, Tensor] = {}
    metadata = {
        "format_version": str(FORMAT),
        "certificate": json.dumps(solver.certificate.to_dict()),
        "problem": json.dumps(fingerprint.facts(solver.problem)),
        "content": json.dumps({name: encode(value, name, tensors) for name, value in content.items()}),
    }
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, metadata | {"checksum": _checksum(metadata, tensors)}))


@plain_torch()
def read(
    path: Path,
    problem: Problem,
    algorithm: Algorithm | Deploys | None,
    same_distribution: bool,
    engine: Engine | None = None,
) -> Contents:
    metadata, tensors = _open(path)
    encoded = json.loads(metadata["content"])
    content = {name: decode(value, tensors) for name, value in encoded.items() if name != "algorithm"}
    facts, certificate = json.loads(metadata["problem"]), Certificate.from_dict(json.loads(metadata["certificate"]))
    if metadata["format_version"] == "1":
        migration.from_format_1(content, facts, problem)
    problem = migration.with_certified_rule(problem, facts)
    if metadata["format_version"] in ("1", "2"):
        migration.from_format_2(content, problem)
    if differences := _problem_differences(problem, facts, content["probes"], same_distribution):
        raise ValueError(f"the certificate in {path} would not apply: {'; '.join(differences)}")
    inner = (
        _saved_algorithm(encoded["algorithm"], tensors, content, problem)
        if algorithm is None
        else as_algorithm(algorithm)
    )
    fixed, probes = Fixed(inner, content["alpha"], content["seen"]), content["probes"]
    if differences := _algorithm_differences(problem, fixed, probes):
        raise ValueError(f"the certificate in {path} would not apply: {'; '.join(differences)}")
    space = ParameterSpace(problem, inner, {key: fixed.alpha[key] for key in content["measured"]}, content["frozen"])
    prior, posterior = (
        Drawn(space, _distribution(content[name], space), content["seen"]) for name in ("prior", "posterior")
    )
    deployed = fixed if content["fixed"] else posterior
    if "runs" not in probes and algorithm is not None and same_distribution:
        migration.require_certificate_holds(problem, deployed, certificate, path)
    history = tuple(content["history"].tolist())
    return Contents(
        problem,
        deployed,
        certificate,
        prior,
        posterior,
        history,
        content.get("parameters", {}),
        engine or content.get("engine"),
        Timing(**content["timing"]) if content.get("timing") else None,
    )


def _saved_algorithm(encoded: Any, tensors: dict[str, Tensor], content: dict[str, Any], problem: Problem) -> Algorithm:
    """The built-in algorithm of that name if it still is the saved program, and otherwise the saved program itself."""
    if (program := content.get("program")) is None:
        return decode(encoded, tensors)
    with contextlib.suppress(KeyError, TypeError, ValueError):  # Its name, its settings or its α may have changed.
        algorithm = decode(encoded, tensors)
        calibrated = {key: content["alpha"][key] for key in content["measured"]}
        space = ParameterSpace(problem, algorithm, calibrated, content["frozen"])
        if recording.record(problem, space, content["alpha"])["digest"] == program["digest"]:
            return algorithm
    content["frozen"] = {}
    return recording.Recorded(program)


def _open(path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a saved solver ({error}); restore it or learn again") from error
    if "format_version" not in metadata:
        raise ValueError(f"{path} is a safetensors file, but not a solver saved by markov_l2o")
    if metadata["format_version"] not in map(str, range(1, FORMAT + 1)):
        raise ValueError(f"{path} has format version {metadata['format_version']}, above {FORMAT}; upgrade markov_l2o")
    if metadata.pop("checksum", None) != _checksum(metadata, tensors):
        raise ValueError(f"{path} is damaged: it was changed after it was saved; restore it or learn again")
    return metadata, tensors


def _checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tuple(tensor.shape)}".encode() + tensor.numpy().tobytes())
    return digest.hexdigest()


def _distribution_parts(distribution: Any) -> dict[str, Tensor]:
    if (
        isinstance(distribution, Traced) and distribution.program is not None
    ):  # A user's guide is code, so its draws are kept.
        with seeded(0):
            points, counts = distribution.sample((_GUIDE_DRAWS,)).unique(dim=0, return_counts=True)
        distribution = Discrete(points, counts.double().log())
    if isinstance(distribution, Discrete):
        return {"points": distribution.points, "logits": distribution.logits}
    return (
        {}
        if isinstance(distribution, Traced)
        else {"loc": distribution.loc, "scale": distribution.scale, "factor": distribution.factor}
    )


def _distribution(parts: dict[str, Tensor], space: ParameterSpace) -> Any:
    return Discrete(**parts) if "points" in parts else Gaussian(**parts) if parts else Traced(space)


def _probes(problem: Problem, fixed: Fixed) -> dict[str, Any]:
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


def _problem_differences(
    problem: Problem, saved: dict[str, Any], probes: dict[str, Any], same_distribution: bool
) -> list[str]:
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
    if comparable and trees.same(fingerprint.random_numbers(), probes["random"], 1e-6):
        then = probes.get("mean", theta)  # Format 1 has only the averages of the examples.
        drawn = fingerprint.mean_of_draws(problem) if "mean" in probes else fingerprint.averages(problem)
        names += (
            [] if drawn is not None and trees.same([drawn[key] for key in then], then, 1e-5) else ["distribution of θ"]
        )
    return [f"the {name} differs" for name in names]


def _algorithm_differences(problem: Problem, fixed: Fixed, probes: dict[str, Any]) -> list[str]:
    kernel = Kernel(problem, fixed, detailed=False)
    steps = fingerprint.first_steps(kernel, probes["theta"], probes["noise"], fixed.alpha)
    same_noise = probes.get("other_draws") or trees.same(fingerprint.probe_noise(kernel), probes["noise"], 1e-5)
    same_generator = trees.same(fingerprint.random_numbers(), probes["random"], 1e-6)
    if not trees.same(steps, probes["steps"], 1e-3) or (same_generator and not same_noise):
        return [f"{fixed.label()} takes other steps than the algorithm that was saved"]
    if "runs" in probes and whole_runs.differ(kernel, probes["theta"], probes["runs"]):
        return [f"later in its runs, {fixed.label()} takes other steps than it did, so it or the loss has changed"]
    return []
