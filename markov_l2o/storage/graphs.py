"""Captured graphs as plain data. Reading one admits only pure operations on tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..engine.graph import Call, Graph, Value, aten

_OPERATIONS = frozenset(
    """
    _linalg_solve_ex _log_softmax _softmax _to_copy addmm addmv all amax amin any argmax argmin argsort bmm cat
    cholesky_solve constant_pad_nd cumprod cumsum diag_embed diagonal dot expand flip fmax fmin gather index index_put
    index_select linalg_cholesky_ex linalg_inv_ex linalg_lu_factor_ex linalg_solve_triangular linalg_vector_norm
    masked_fill max mean min mm mv permute prod repeat reshape roll rsub scatter scatter_add select slice softplus sort
    split split_with_sizes squeeze stack sum t to topk transpose tril triu unbind unsqueeze where
    """.split()  # noqa: SIM905
)
"""Besides the entrywise ones. None touches a file or draws a number. An algorithm that needs another adds it here."""


def _checked(name: str) -> str:
    namespace, operation, _ = name.split(".")
    call, is_known = Call(name, (), {}, (), ""), namespace == "aten" and hasattr(aten, operation)
    if not is_known or call.writes_in_place or not (operation in _OPERATIONS or torch.Tag.pointwise in call.op.tags):
        raise ValueError(f"a saved program may not use the operation {name}; upgrade markov_l2o")
    return name


def _type(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name.removeprefix("torch."), None), torch.dtype):
        raise ValueError(f"a saved program names the unknown type {name}")
    return dtype


def to_data(graph: Graph) -> dict[str, Any]:
    """Lists, dicts and tensors that describe the graph."""
    numbers: dict[Value, int] = {}

    def plain(item: Any) -> Any:
        if isinstance(item, Value):
            return {"value": numbers.setdefault(item, len(numbers))}
        if isinstance(item, torch.dtype):
            return {"type": str(item)}
        return [plain(part) for part in item] if isinstance(item, list | tuple) else item

    inputs = plain(graph.inputs)
    calls = [
        [_checked(call.name), plain(call.args), {k: plain(v) for k, v in call.kwargs.items()}, plain(call.results)]
        for call in graph.calls
    ]
    outputs = plain(graph.outputs)
    values = [[list(value.shape), str(value.dtype), value.constant] for value in numbers]
    return {"values": values, "inputs": inputs, "calls": calls, "outputs": outputs}


def from_data(data: dict[str, Any]) -> Graph:
    """The inverse of `to_data`."""
    values = [Value(tuple(shape), _type(dtype), constant) for shape, dtype, constant in data["values"]]

    def rich(item: Any) -> Any:
        if isinstance(item, dict):
            return values[item["value"]] if "value" in item else _type(item["type"])
        return [rich(part) for part in item] if isinstance(item, list) else item

    calls = [
        Call(_checked(name), rich(args), {k: rich(v) for k, v in kwargs.items()}, rich(results), "the saved program")
        for name, args, kwargs, results in data["calls"]
    ]
    return Graph(rich(data["inputs"]), calls, rich(data["outputs"]))


def evaluate(graph: Graph, known: dict[Value, Tensor], wanted: Sequence[Value]) -> list[Tensor]:
    """The `wanted` values, from those that are `known`. What is computed on the way becomes known too."""
    calls = [call for call in graph.calls if not any(result in known for result in call.results)]
    part = Graph(list(known), calls, wanted).pruned()
    found = [value for call in part.calls for value in call.results if value]
    results = Graph(part.inputs, part.calls, [*found, *wanted])(*known.values())
    known.update(zip([*found, *wanted], results, strict=True))
    return results[len(found) :]
