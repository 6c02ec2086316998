"""From the words on a command line to problems, algorithms and claims."""

import functools
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .. import objectives
from ..algorithms.catalogue import CLASSICAL, LEARNED
from ..certificates.budgets import ErrorQuantile, Quantile
from ..interface.algorithm import Algorithm, as_algorithm
from ..interface.problem import Problem
from ..problems.catalogue import CATALOGUE
from ..solver import Solver
from ..storage.files import read
from ..utils.errors import blaming
from . import data_files

_OBJECTIVES: dict[str, Callable[[], Any]] = {
    "stopping-time-theorem": objectives.stopping_time_theorem,
    "rate-theorem": objectives.rate_theorem,
    "convergence-theorem": objectives.convergence_theorem,
}


def listing() -> str:
    """The text of `markov-l2o list`."""
    problems = [f"  {name:<20}{entry.summary}" for name, entry in CATALOGUE.items()]
    learned, classical = ([f"  {name}" for name in names] for names in (LEARNED, CLASSICAL))
    return "\n".join(
        ["Problems", *problems, "", "Learned algorithms", *learned, "", "Classical algorithms", *classical]
    )


@functools.cache
def _names_in(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"there is no file {path.name} in {path.parent}")
    sys.path.insert(0, str(path.parent))  # As when Python runs the file, it can import its neighbours.
    with blaming(path.name):
        return runpy.run_path(str(path), run_name="__markov_l2o_user__")


def _defined(spec: str) -> Any:
    """The object that `file.py:name` names, or what it returns if it is a function or a class."""
    file, _, name = spec.rpartition(":")
    names = _names_in(Path(file).resolve())
    if name not in names:
        raise ValueError(f"{file} defines nothing called {name!r}")
    with blaming(spec):
        return names[name]() if isinstance(names[name], type | type(_defined)) else names[name]


class Data(NamedTuple):
    """The file or folder of --data, and the columns of --id."""

    path: Path | None = None
    ids: Sequence[str] = ()


def problem(spec: str, given: Data | None = None) -> Problem:
    """The problem, on the instances or the pictures that are `given` if there are any."""
    entry, (data, ids) = CATALOGUE.get(spec), given or Data()
    if entry is None and ".py:" not in spec:
        raise ValueError(f"unknown problem {spec!r}; use file.py:name or one of {', '.join(CATALOGUE)}")
    if data is not None and not data.exists():
        raise ValueError(f"there is no file or folder {data}")
    if data is not None and entry is not None and entry.images and data.suffix.lower() not in data_files.SUFFIXES:
        return entry.make(data)
    found = _defined(spec) if entry is None else entry.make()
    if not isinstance(found, Problem):
        raise ValueError(f"{spec} is not an ml.Problem")
    found = found.replace(name=spec.rpartition(":")[2]) if found.name == "custom" else found
    if data is None:
        return found
    instances, _ = data_files.read(data, found, ids)
    return found.replace(theta=found.conform(instances, found.examples[0])[0])


def algorithm(spec: str, target: Problem, own: str | None = None) -> Algorithm | Solver:
    """A saved solver may meet problems from another source, since `certify` and `sample` make no use of its claims."""
    if spec in CLASSICAL | LEARNED:
        return (CLASSICAL | LEARNED)[spec]()
    if ".py:" in spec:
        return as_algorithm(_defined(spec))
    path = Path(spec, "solver.safetensors") if Path(spec).is_dir() else Path(spec)
    if not path.is_file():
        raise ValueError(
            f"unknown algorithm {spec!r}; use a saved solver, file.py:name, or a name from `markov-l2o list`"
        )
    return Solver(**vars(read(path, target, None if own is None else _defined(own), same_distribution=False)))


def claims(specs: list[str] | None, quantiles: list[float] | None) -> list[Any] | None:
    """The argument `claims` that --claim and --quantile stand for."""
    if not specs and not quantiles:
        return None
    found: list[Any] = []
    for spec in specs or ["default"]:
        kind, _, level = spec.partition(":")
        if kind in ("quantile", "error_quantile"):
            if not level.replace(".", "", 1).isdecimal():
                raise ValueError(f"{spec!r} needs a share after the colon, as in {kind}:0.99")
            found.append((Quantile if kind == "quantile" else ErrorQuantile)(float(level)))
        else:
            found.append(_defined(spec) if ".py:" in spec else spec)
    return found + [Quantile(p) for p in quantiles or []]


def objective(spec: str | None) -> Any:
    """The objective that --objective names."""
    if spec is not None and spec not in _OBJECTIVES:
        raise ValueError(f"unknown objective {spec!r}; use one of {', '.join(_OBJECTIVES)}")
    return spec and _OBJECTIVES[spec]()
