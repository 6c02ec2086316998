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
from ..engine.kernel import Engine
from ..inference.distributions import Discrete, Drawn, Gaussian, Traced
from ..inference.parameter_space import ParameterSpace
from ..interface.algorithm import Algorithm, Deploys, Fixed, as_algorithm
from ..interface.problem import Problem
from ..timing import Timing
from ..utils.files import replacing
from ..utils.isolation import plain_torch, seeded
from . import fingerprint, migration, probes, recording
from .contents import Contents
from .encoding import decode, encode, is_built_in

FORMAT = 3
"""The version that is written. Every earlier one is read."""

_GUIDE_DRAWS = 1024
"""A user's guide is code, which no file holds. So many of its draws stand for it."""


@plain_torch()
def save(solver: Contents, path: Path) -> None:
    """Write the solver in the newest format."""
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
        "probes": probes.record(solver.problem, Fixed(space.algorithm, alpha)),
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
    """The solver in a file, if it is the one for `problem`.

    With `same_distribution`, θ must be drawn as it was, too.
    """
    metadata, tensors = _open(path)
    encoded = json.loads(metadata["content"])
    content = {name: decode(value, tensors) for name, value in encoded.items() if name != "algorithm"}
    facts, certificate = json.loads(metadata["problem"]), Certificate.from_dict(json.loads(metadata["certificate"]))
    if metadata["format_version"] == "1":
        migration.from_format_1(content, facts, problem)
    problem = migration.with_certified_rule(problem, facts)
    if metadata["format_version"] in ("1", "2"):
        migration.from_format_2(content, problem)
    if differences := probes.problem_differences(problem, facts, content["probes"], same_distribution):
        raise ValueError(f"the certificate in {path} would not apply: {'; '.join(differences)}")
    if algorithm is None:
        inner = _saved_algorithm(encoded["algorithm"], tensors, content, problem)
    else:
        inner = as_algorithm(algorithm)
    fixed = Fixed(inner, content["alpha"], content["seen"])
    if differences := probes.algorithm_differences(problem, fixed, content["probes"]):
        raise ValueError(f"the certificate in {path} would not apply: {'; '.join(differences)}")
    space = ParameterSpace(problem, inner, {key: fixed.alpha[key] for key in content["measured"]}, content["frozen"])
    prior, posterior = (
        Drawn(space, _distribution(content[name], space), content["seen"]) for name in ("prior", "posterior")
    )
    deployed = fixed if content["fixed"] else posterior
    if "runs" not in content["probes"] and algorithm is not None and same_distribution:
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
    if isinstance(distribution, Traced) and distribution.program is not None:
        with seeded(0):
            points, counts = distribution.sample((_GUIDE_DRAWS,)).unique(dim=0, return_counts=True)
        distribution = Discrete(points, counts.double().log())
    if isinstance(distribution, Discrete):
        return {"points": distribution.points, "logits": distribution.logits}
    if isinstance(distribution, Traced):
        return {}
    return {"loc": distribution.loc, "scale": distribution.scale, "factor": distribution.factor}


def _distribution(parts: dict[str, Tensor], space: ParameterSpace) -> Any:
    return Discrete(**parts) if "points" in parts else Gaussian(**parts) if parts else Traced(space)
