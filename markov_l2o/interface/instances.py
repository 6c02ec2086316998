"""A user's own instances of θ, from whatever container they came in."""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..utils.labels import Labels, aligned, is_labelled, named, rows_aligned

Theta = dict[str, Tensor]

_MISSING = -1.234e-38
"""What NaN is hashed as, since its bits vary."""


class Watched(dict[str, Any]):
    """A θ that notes which keys are `read`, present or not. Going through all its entries reads them all."""

    def __init__(self, theta: Mapping[str, Any]) -> None:
        super().__init__(theta)
        self.read: set[str] = set()
        self.reads_all = False

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self.read.add(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        self.reads_all = True
        self.read.update(super().keys())
        return super().__iter__()

    def values(self) -> Any:
        return [self[key] for key in self]

    def items(self) -> Any:
        return [(key, self[key]) for key in self]


class Table(NamedTuple):
    """`unusable` says, for each entry that is not numbers, what is wrong with it."""

    theta: Theta
    labels: Labels
    unusable: dict[str, str]


def _entries(data: Any, name: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The entries of a dict, a DataFrame or a list of dicts, and what is wrong with those that share a key."""
    if isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
        if any(row.keys() != data[0].keys() for row in data):
            raise ValueError("the instances in the list do not all have the same keys")
        if any(map(is_labelled, data[0].values())):
            data = [rows_aligned(row, set(), name) for row in data]
        data = {key: [row[key] for row in data] for key in data[0]}
    if not hasattr(data, "items") or not len(data.keys()):
        raise ValueError(f"{name} must be a dict of arrays, a DataFrame or a list of dicts, not {type(data).__name__}")
    pairs = [(str(key), value) for key, value in data.items()]
    repeated = [key for key, copies in Counter(key for key, _ in pairs).items() if copies > 1]
    unusable = {key: f"{name} has more than one column {key!r}; rename or drop the duplicates" for key in repeated}
    return {key: value for key, value in pairs if key not in unusable}, unusable


def table(data: Any, known: Labels | None = None, missing: Collection[str] = ()) -> Table:
    """Many instances as float64, int64 or Boolean tensors. Labelled entries are put in the order that is `known`."""
    entries, unusable = _entries(data, "θ")
    result = Table({}, {}, unusable)
    for key, value in rows_aligned(entries, set(entries), "θ").items():
        try:
            value, own = _own_axis_aligned(value, (known or {}).get(key), f"θ[{key!r}]", counts=True)
            result.theta[key] = as_tensor(value, f"θ[{key!r}]", key in missing)
        except ValueError as error:
            unusable[key] = str(error)
        else:
            result.labels.update({key: own} if own else {})
    return result


def _own_axis_aligned(value: Any, wanted: list[Any] | None, what: str, counts: bool) -> tuple[Any, list[Any] | None]:
    """An entry with its last axis in the `wanted` order, and the labels of that axis. The first may count instances."""
    if counts and is_labelled(value) and value.ndim == 1 and value.dtype == object:
        value = list(value)
    if counts and isinstance(value, list | tuple) and value and all(map(is_labelled, value)):
        first, own = _own_axis_aligned(value[0], wanted, what, counts=False)
        others = [aligned(part, -1, list(first.axes[-1]), what, "its first instance") for part in value[1:]]
        return [first, *others], own
    if not is_labelled(value) or (counts and value.ndim == 1):
        return value, wanted
    if value.ndim == 2 and not value.columns.is_unique:
        raise ValueError(f"{what} has duplicate columns; rename or drop them")
    if wanted is not None and named(value.axes[-1]):
        return aligned(value, -1, wanted, what, "the problem's own instances"), wanted
    is_row_of_data = value.ndim == 1 and not all(isinstance(label, str) for label in value.index)
    return value, list(value.axes[-1]) if named(value.axes[-1]) and not is_row_of_data else wanted


def _as_array(value: Any) -> NDArray[Any]:
    """Masked values become NaN."""
    if isinstance(value, torch.masked.MaskedTensor):
        value = value.get_data().double().where(value.get_mask(), torch.nan)
    if is_labelled(value) and value.isna().to_numpy().any():
        value = value.to_numpy(dtype=object, na_value=np.nan)
    if isinstance(value, Tensor):
        return (value.double() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, list | tuple):
        return np.array([part if isinstance(part, int | float | complex | str) else _as_array(part) for part in value])
    if np.ma.is_masked(value):
        value = np.ma.filled(value.astype(np.result_type(value, float)), np.nan)
    array = np.asarray(value)
    return _as_array(array.tolist()) if array.dtype == object and array.ndim else array


def as_array(value: Any, what: str) -> NDArray[Any]:
    """Any container of numbers as a NumPy array, in which masked values are NaN."""
    try:
        return _as_array(value)
    except (ValueError, TypeError) as error:
        raise ValueError(f"the entries of {what} differ in shape or kind; pad them to one shape") from error


def as_tensor(value: Any, what: str, may_miss: bool = False, copy: bool = True) -> Tensor:
    """Any array of real numbers as float64, int64 or Booleans. Missing ones are NaN, if it `may_miss` any."""
    array = as_array(value, what)
    dtypes = {"f": np.float64, "i": np.int64, "u": np.int64, "b": np.bool_}
    if array.dtype.kind == "c":
        raise ValueError(f"{what} holds complex entries, not real numbers; give their real and imaginary parts")
    if array.dtype.kind not in dtypes:
        raise ValueError(f"{what} holds text, missing values or other entries that are not real numbers")
    if array.dtype.kind == "f" and not may_miss and np.isnan(array).any():
        where = np.argwhere(np.atleast_1d(np.isnan(array)))[0].tolist()
        raise ValueError(f"{what} holds a masked value or NaN at index {where}; fill it in or drop that instance")
    copies = True if copy or not array.flags.writeable else None
    return torch.from_numpy(np.array(array, dtype=dtypes[array.dtype.kind], order="C", copy=copies))


def count(instances: Theta) -> int:
    """The number of instances, which is the length of every entry's first axis."""
    lengths = {key: len(value) if value.dim() else None for key, value in instances.items()}
    length = next(iter(lengths.values()))
    if not length or len(set(lengths.values())) > 1:
        raise ValueError(f"the first axis of every entry of θ must count the instances, but the lengths are {lengths}")
    return length


def digests(instances: Theta, keys: Collection[str]) -> NDArray[np.int64]:
    """A hash of these entries of each instance. It reads six or so digits, so a copy in float32 is still a copy."""
    columns = [instances[key].reshape(count(instances), -1) for key in sorted(keys)]
    singles = torch.cat([column.float() for column in columns], 1).add_(0.0)  # Adding 0 turns −0 into 0.
    rows = singles.nan_to_num_(_MISSING, math.inf, -math.inf).numpy()
    return np.frombuffer(b"".join(hashlib.blake2b(row, digest_size=8).digest() for row in rows), dtype="<i8")


def conform(
    data: Any, example: Theta, name: str = "θ", labels: Labels | None = None, may_miss: Collection[str] = ()
) -> tuple[Theta, tuple[int, ...]]:
    """`data` as a batch with the keys, shapes and types of `example`, and the axes that counted its instances.

    It may share memory with `data`.
    """
    entries, unusable = _entries(data, name)
    for key in (key for key in example if key in unusable):
        raise ValueError(unusable[key])
    if missing := [key for key in example if key not in entries]:
        raise ValueError(
            f"{name} lacks the keys {missing}; it has {list(entries)}, and the problem needs {list(example)}"
        )

    def counts(key: str) -> bool:
        value = entries[key]
        if is_labelled(value):
            return value.ndim > example[key].dim() or (value.ndim == 1 and value.dtype == object)
        return isinstance(value, list | tuple)

    given, counting = {}, set(filter(counts, example))
    for key, value in rows_aligned({key: entries[key] for key in example}, counting, name).items():
        what, like = f"{name}[{key!r}]", example[key]
        value, _ = _own_axis_aligned(value, (labels or {}).get(key), what, key in counting)
        tensor = as_tensor(value, what, key in may_miss, copy=False)
        if like.shape != tensor.shape[max(tensor.dim() - like.dim(), 0) :]:
            shape = tuple(like.shape)
            raise ValueError(f"{what} has shape {tuple(tensor.shape)}, but must have {shape}, or (n, *{shape})")
        if not like.is_floating_point() and not torch.equal(tensor.to(like.dtype).double(), tensor.double()):
            raise ValueError(f"{what} must hold values of type {like.dtype}, as the problem's own instances do")
        given[key] = tensor.to(like.dtype)
    return _as_batch(given, example, name)


def _as_batch(given: Theta, example: Theta, name: str) -> tuple[Theta, tuple[int, ...]]:
    """The entries' leading axes become one. An entry without any is shared by all the instances."""
    leading = {key: given[key].shape[: given[key].dim() - like.dim()] for key, like in example.items()}
    batched = {key: tuple(axes) for key, axes in leading.items() if axes}
    if len(set(batched.values())) > 1 or not (n := math.prod(axes := next(iter(batched.values()), ()))):
        raise ValueError(f"the first axis of every entry of θ must count the instances, but the lengths are {batched}")
    for key in (key for key in example if key not in batched and n > 1 and given[key].shape[:1] == (n,)):
        raise ValueError(
            f"{name}[{key!r}] is ambiguous: its length {n} is both its own and that of the batch; "
            f"give it the shape {(n, *given[key].shape)}, with a row for each instance"
        )
    rows = {key: given[key].reshape(n if key in batched else 1, *like.shape) for key, like in example.items()}
    return {key: rows[key].expand(n, *like.shape) for key, like in example.items()}, axes
