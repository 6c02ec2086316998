"""Plain data and built-in algorithms as JSON with named tensors. Decoding builds only this package's own classes."""

import dataclasses
import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import algorithms
from ..interface.algorithm import Algorithm, Fixed
from ..interface.seen import Seen
from .recording import Recorded

_CLASSES: dict[str, type] = {name: getattr(algorithms, name) for name in algorithms.__all__} | {
    "Fixed": Fixed,
    "Seen": Seen,
    "Recorded": Recorded,
}


def encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """JSON for `value`. Its tensors are added to `tensors`, under names that start with `name`."""
    if isinstance(value, Tensor):
        key = name if name not in tensors else f"{name}/{len(tensors)}"
        tensors[key] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": key}
    if isinstance(value, frozenset):
        return {"set": encode(torch.tensor(sorted(value), dtype=torch.int64), name, tensors)}
    if isinstance(value, dict):
        return {"dict": [[key, encode(part, f"{name}/{key}", tensors)] for key, part in value.items()]}
    if isinstance(value, list | tuple):
        return [encode(part, f"{name}/{i}", tensors) for i, part in enumerate(value)]
    if dataclasses.is_dataclass(value) and _CLASSES.get(type(value).__name__) is type(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"class": type(value).__name__, "fields": encode(fields, name, tensors)}
    if isinstance(value, Algorithm | algorithms.bases.Basis):
        return {"own": type(value).__name__}
    return value.item() if isinstance(value, np.generic) else value


def is_built_in(algorithm: Algorithm) -> bool:
    """Whether a file can hold all of it, so that it need not be passed to `load`."""
    return '{"own": ' not in json.dumps(encode(algorithm, "", {}))


def decode(data: Any, tensors: dict[str, Tensor]) -> Any:
    """The inverse of `encode`."""
    match data:
        case {"tensor": key}:
            return tensors[key]
        case {"set": members}:
            return frozenset(decode(members, tensors).tolist())
        case {"dict": pairs}:
            return {key: decode(part, tensors) for key, part in pairs}
        case {"class": name, "fields": fields}:
            return _CLASSES[name](**decode(fields, tensors))
        case {"own": name}:
            raise ValueError(
                f"this solver uses your own class {name}; pass it, "
                f"as ml.load(path, problem, {name}()) or --class file.py:{name}"
            )
        case list():
            return [decode(part, tensors) for part in data]
    return data
