"""A user's own instances of θ, from whatever container they came in."""

import hashlib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Theta = dict[str, Tensor]


def as_tensors(data: Any) -> Theta:
    """Copy a dict, a DataFrame or a list of dicts into float64, int64 or Boolean tensors."""
    if isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
        if any(row.keys() != data[0].keys() for row in data):
            raise ValueError("the instances in the list do not all have the same keys")
        data = {key: [row[key] for row in data] for key in data[0]}
    if not hasattr(data, "items") or not len(data.keys()):
        raise ValueError(f"θ must be a dict of arrays, a DataFrame or a list of dicts, not {type(data).__name__}")
    return {str(key): _as_tensor(str(key), value) for key, value in data.items()}


def _as_array(value: Any) -> NDArray[Any]:
    if isinstance(value, Tensor):
        return (value.double() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, list | tuple):
        return np.array([_as_array(part) if isinstance(part, Tensor | list | tuple) else part for part in value])
    array = np.ma.filled(value.astype(float), np.nan) if np.ma.is_masked(value) else np.asarray(value)
    return np.array(array.tolist()) if array.dtype == object else array


def _as_tensor(key: str, value: Any) -> Tensor:
    try:
        array = _as_array(value)
    except ValueError as error:
        raise ValueError(f"the entries of θ[{key!r}] differ in shape; pad them to one shape") from error
    dtypes = {"f": np.float64, "i": np.int64, "u": np.int64, "b": np.bool_}
    if array.dtype.kind not in dtypes:
        raise ValueError(f"θ[{key!r}] holds text, missing values or other entries that are not real numbers")
    if array.dtype.kind == "f" and np.isnan(array).any():
        where = np.argwhere(np.atleast_1d(np.isnan(array)))[0].tolist()
        raise ValueError(f"θ[{key!r}] holds NaN at index {where}; fill it in or drop that instance")
    return torch.from_numpy(np.array(array, dtype=dtypes[array.dtype.kind], order="C"))


def count(instances: Theta) -> int:
    """The number of instances, which is the length of every entry's first axis."""
    lengths = {key: len(value) if value.dim() else None for key, value in instances.items()}
    length = next(iter(lengths.values()))
    if not length or len(set(lengths.values())) > 1:
        raise ValueError(f"the first axis of every entry of θ must count the instances, but the lengths are {lengths}")
    return length


def digests(instances: Theta) -> NDArray[np.int64]:
    """A hash of each instance. It reads six or so digits, so a copy that went through float32 is still a copy."""
    columns = [instances[key].reshape(count(instances), -1) for key in sorted(instances)]
    rows = torch.cat([column.float() for column in columns], 1).add_(0.0).numpy()  # Adding 0 turns −0 into 0.
    return np.frombuffer(b"".join(hashlib.blake2b(row, digest_size=8).digest() for row in rows), dtype="<i8")


def read(path: str | Path) -> dict[str, NDArray[Any]]:
    """The instances in an `.npz` file."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{path} is not an .npz file of numeric arrays ({error}); write it with numpy.savez"
        ) from error


def conform(data: Any, example: Theta, name: str = "θ") -> tuple[Theta, bool]:
    """`data` as a batch with the keys, shapes and types of `example`, and whether it was a single instance."""
    if hasattr(data, "keys") and example.keys() <= set(data.keys()):
        data = {key: data[key] for key in example}  # Other entries, such as names, need not be numbers.
    given = as_tensors(data)
    if missing := [key for key in example if key not in given]:
        raise ValueError(
            f"{name} lacks the keys {missing}; it has {list(given)}, and the problem needs {list(example)}"
        )
    for key, like in example.items():
        if like.shape not in (given[key].shape, given[key].shape[1:]):
            shape = tuple(like.shape)
            raise ValueError(
                f"{name}[{key!r}] has shape {tuple(given[key].shape)}, but must have {shape}, or (n, *{shape})"
            )
        if not like.is_floating_point() and not torch.equal(given[key].to(like.dtype).double(), given[key].double()):
            raise ValueError(f"θ[{key!r}] must hold values of type {like.dtype}, as the problem's own instances do")
    batched = {key: given[key] for key, like in example.items() if given[key].dim() > like.dim()}
    n = count(batched) if batched else 1
    return {key: given[key].to(like.dtype).expand(n, *like.shape) for key, like in example.items()}, not batched
