"""Runs and draws of α as ArviZ data, for ArviZ 0.23 and 1.x alike."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ..engine.kernel import Kernel
from ..engine.memory import require_memory
from ..interface.algorithm import Algorithm
from ..interface.problem import Problem
from ..utils import trees
from ..utils.errors import whole_number
from ..utils.isolation import derive


def _variables(name: str, tree: Any, leading: tuple[str, ...] = ()) -> dict[str, Any]:
    """A variable for each leaf, with dimensions (chain, draw, *leading, NAME_dim_0, …)."""
    if isinstance(tree, Tensor):
        own = [f"{name}_dim_{i}" for i in range(tree.dim() - 1 - len(leading))]
        return {name: (("chain", "draw", *leading, *own), np.array(tree.numpy()[None]))}
    parts = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    named = ((f"{name}.{key}".lstrip(".").replace("/", "."), part) for key, part in parts)
    return {key: value for label, part in named for key, value in _variables(label, part, leading).items()}


def _apart_from_dimensions(variables: dict[str, Any]) -> dict[str, Any]:
    """A variable that is named like a dimension, such as `draw`, would be lost. So its name gains an underscore."""
    dimensions, renamed = {name for names, _ in variables.values() for name in names}, {}
    for name, variable in variables.items():
        new = name
        while new in dimensions or (new != name and new in variables):
            new += "_"
        renamed[new] = variable
    return renamed


def _assemble(groups: dict[str, dict[str, Any]]) -> Any:
    import arviz  # It takes a second, and most programs never need it.
    import xarray

    datasets: dict[str, Any] = {
        name: xarray.Dataset(_apart_from_dimensions(variables)) for name, variables in groups.items() if variables
    }
    datasets = {
        name: data.assign_coords({d: np.arange(n) for d, n in data.sizes.items()}) for name, data in datasets.items()
    }
    return (
        arviz.InferenceData(**datasets) if arviz.__version__.startswith("0.") else xarray.DataTree.from_dict(datasets)
    )


def from_groups(groups: Mapping[str, Any], curves: Mapping[str, Any]) -> Any:
    """Each group is a dict of trees, with a draw along their first axis. `curves` have steps on their second."""
    variables = {name: _variables("", group) for name, group in groups.items()}
    variables["posterior_predictive"] |= _variables("", curves, ("step",))
    return _assemble(variables)


def from_algorithms(problem: Problem, algorithms: Mapping[str, Algorithm], draws: int, seed: int) -> Any:
    """A group for each algorithm, with draws of the entries of α that are random."""
    groups = {}
    for name, algorithm in algorithms.items():
        kernel = Kernel(problem, algorithm, detailed=False)
        size = sum(leaf.numel() for leaf in trees.leaves(kernel.own(kernel.alpha.example)))
        require_memory(whole_number("draws", draws, 1) * size, f"{draws:,} draws of α", "ask for fewer")
        groups[name] = _variables("", kernel.own(kernel.alpha.draw(draws, derive(name, seed))))
    return _assemble(groups)
