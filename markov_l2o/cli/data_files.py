"""The files of instances that commands read, and of solutions that they write: .npz, .npy and CSV."""

import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..interface.problem import Problem
from ..solution import Solution

SUFFIXES = (".npz", ".npy", ".csv", ".tsv", ".txt")


def _archive(path: Path) -> dict[str, NDArray[Any]]:
    """An array of Python objects is never unpickled, and counts as text."""

    def entry(archive: Any, key: str) -> NDArray[Any]:
        try:
            return archive[key]
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            return np.array("Python objects")

    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {key: entry(archive, key) for key in archive}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"{path} is not an .npz file of numeric arrays ({error}); write it with numpy.savez"
        ) from error


def _array(path: Path, keys: list[str]) -> dict[str, NDArray[Any]]:
    if len(keys := [key for key in keys if key != "y_imaginary"]) > 1:
        raise ValueError(f"an .npy file holds one array, but θ has the entries {keys}; use an .npz or a table")
    try:
        with open(path, "rb") as file:
            return {keys[0]: np.lib.format.read_array(file, allow_pickle=False)}
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is not an .npy file of numbers ({error}); write it with numpy.save") from error


def read(path: Path, problem: Problem, ids: Collection[str] = ()) -> tuple[dict[str, NDArray[Any]], Any]:
    """The instances, and a table's other columns."""
    example, suffix = problem.examples[0], path.suffix.lower()
    if suffix == ".npy":
        return _array(path, list(example)), None
    if suffix not in SUFFIXES[2:]:
        return _archive(path), None
    from . import tables  # pandas takes a quarter of a second to import.

    x = getattr(problem.prepare, "shared", {}).get("x")
    return tables.read(
        path,
        {key: value.shape for key, value in example.items()},
        ids,
        x.tolist() if isinstance(x, Tensor) and x.dim() == 1 else None,
    )


def _fields(solution: Solution) -> dict[str, NDArray[Any]]:
    named = {"x": solution.x}
    if "covariance" in solution.stats:
        named |= {name: getattr(solution, name) for name in ("standard_errors", "at_bound", "undetermined")}
    named |= {name: getattr(solution, name) for name in ("dual",) if name in solution.stats}
    named |= {name: getattr(solution, name) for name in ("loss", "steps", "solved", "status")}
    parts = {name: value if isinstance(value, dict) else {"": value} for name, value in named.items()}
    return {f"{name}.{key}" if key else name: np.asarray(part) for name in parts for key, part in parts[name].items()}


def write(path: Path, solution: Solution, carried: Any) -> None:
    """An .npy file holds one array of records, with the fields that an .npz has as arrays."""
    fields, axes, suffix = _fields(solution), tuple(solution.steps.shape), path.suffix.lower()
    if suffix == ".csv":
        from . import tables

        rows = {name: values.reshape(-1, *values.shape[len(axes) :]) for name, values in fields.items()}
        return tables.write(path, rows, carried)
    fields = {f"id.{name}": carried[name].to_numpy(dtype=str) for name in ([] if carried is None else carried)} | fields
    with path.open("wb") as file:
        if suffix != ".npy":
            return np.savez(file, **fields)  # type: ignore[arg-type]
        records = np.empty(axes, [(name, values.dtype, values.shape[len(axes) :]) for name, values in fields.items()])
        for name, values in fields.items():
            records[name] = values
        np.save(file, records, allow_pickle=False)
