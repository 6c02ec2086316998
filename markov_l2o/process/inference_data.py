"""Runs and draws of α as ArviZ data, for ArviZ 0.23 and 1.x alike."""

from collections.abc import Mapping
from typing import Any

import arviz
import numpy as np
import xarray
from torch import Tensor

from .. import trees
from ..algorithm import Algorithm
from ..engine.kernel import Kernel
from ..engine.memory import require_memory
from ..errors import whole_number
from ..isolation import derive
from ..problem import Problem
from . import functionals
from .runs import CURVES, Runs


def _variables(name: str, tree: Any, leading: tuple[str, ...] = ()) -> dict[str, Any]:
    """A variable for each leaf, with dimensions (chain, draw, *leading, NAME_dim_0, …)."""
    if isinstance(tree, Tensor):
        own = [f"{name}_dim_{i}" for i in range(tree.dim() - 1 - len(leading))]
        return {name: (("chain", "draw", *leading, *own), np.array(tree.numpy()[None]))}
    parts = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    named = ((f"{name}.{key}".lstrip(".").replace("/", "."), part) for key, part in parts)
    return {key: value for label, part in named for key, value in _variables(label, part, leading).items()}


def _assemble(groups: dict[str, dict[str, Any]]) -> Any:
    datasets: dict[str, Any] = {name: xarray.Dataset(variables) for name, variables in groups.items() if variables}
    datasets = {
        name: data.assign_coords({d: np.arange(n) for d, n in data.sizes.items()}) for name, data in datasets.items()
    }
    return (
        arviz.InferenceData(**datasets) if arviz.__version__.startswith("0.") else xarray.DataTree.from_dict(datasets)
    )


def from_runs(runs: Runs) -> Any:
    """`posterior` holds the functionals and any α that was kept, and `posterior_predictive` the trajectories."""
    scalars = {f.name: f(runs) for f in (functionals.stopping_time, functionals.rate, functionals.oracle_calls)}
    paths = _variables("x", runs.kept.get("x", {}))
    for name in CURVES:
        paths |= _variables(name, runs.kept.get(name, {}), ("step",))
    outcomes = {"solved": runs.solved, "timed_out": runs.timed_out, "diverging": runs.diverged, "n_steps": runs.steps}
    return _assemble(
        {
            "posterior": _variables("", scalars | {"alpha": runs.kept.get("alpha", {})}),
            "posterior_predictive": paths,
            "sample_stats": _variables("", outcomes),
            "problems": _variables("", runs.kept.get("theta", {})),
        }
    )


def from_algorithms(problem: Problem, algorithms: Mapping[str, Algorithm], draws: int, seed: int) -> Any:
    """A group for each algorithm, with draws of the entries of α that are random."""
    groups = {}
    for name, algorithm in algorithms.items():
        kernel = Kernel(problem, algorithm, detailed=False)
        size = sum(leaf.numel() for leaf in trees.leaves(kernel.own(kernel.alpha.example)))
        require_memory(whole_number("draws", draws, 1) * size, f"{draws:,} draws of α", "ask for fewer")
        groups[name] = _variables("", kernel.own(kernel.alpha.draw(draws, derive(name, seed))))
    return _assemble(groups)
