"""The Jacobian of a captured function, as a graph.

For a few parameters, each one's tangent is pushed forward through the calls, and dropped wherever it is zero by
construction. A model that acts point by point then costs little more than its value. Every rule comes from autograd.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .capture import capture
from .graph import Call, Graph, Value
from .stand_in import is_varying

_MOST_COLUMNS, _MOST_CALLS = 12, 3000
"""Beyond so many parameters, or calls times parameters, all columns go through the graph as one batch."""

_SELECTING = ("where", "masked_fill", "nan_to_num")
"""Multiplying by their derivative, 0 or 1, would let a NaN through from the branch that was not taken."""

Tangents = list[Tensor | None]


def _is_zero(tangent: Tensor) -> bool:
    return not is_varying(tangent) and not tangent.any()


def _results(call: Call, known: dict[Value, Tensor], operand: Value, leaf: Tensor) -> list[Tensor]:
    others = [value for value in dict.fromkeys(call.operands) if value is not operand]
    results = [value for value in call.results if value]
    return Graph([operand, *others], [call], results)(leaf, *(known[value] for value in others))


def _linearised(call: Call, known: dict[Value, Tensor], operand: Value) -> Callable[[Tensor], Tangents]:
    """The map from a tangent of one operand to those of the call's results."""
    entrywise = torch.Tag.pointwise in call.op.tags and call.operation not in _SELECTING
    shape = call.results[0].shape if entrywise and call.results[0] else operand.shape
    leaf = known[operand].expand(shape).detach().requires_grad_()
    results = _results(call, known, operand, leaf)
    moving = [result for result in results if result.requires_grad]
    if not moving:
        return lambda tangent: [None] * len(results)
    if entrywise and len(results) == 1:
        (slope,) = torch.autograd.grad(moving, leaf, torch.ones_like(moving[0]))
        return lambda tangent: [(slope * tangent).to(results[0].dtype)]
    # The pullback is linear in its seeds, so its own pullback is the push forward.
    seeds = [torch.zeros_like(result).requires_grad_() for result in moving]
    (pulled,) = torch.autograd.grad(moving, leaf, seeds, create_graph=True)

    def push(tangent: Tensor) -> Tangents:
        if not pulled.requires_grad:
            return [None] * len(results)
        pushed = iter(torch.autograd.grad(pulled, seeds, tangent.expand(shape), retain_graph=True, allow_unused=True))
        return [next(pushed) if result.requires_grad else None for result in results]

    return push


def _by_columns(graph: Graph, x: Tensor, *others: Tensor) -> Sequence[Tensor]:
    values = [value for call in graph.calls for value in (*call.operands, *call.results) if value]
    everything = Graph(graph.inputs, graph.calls, [*values, *graph.outputs])
    known = dict(zip(everything.outputs, everything(x, *others), strict=True))
    tangents: dict[Value, Tangents] = {graph.inputs[0]: list(torch.eye(len(x), dtype=x.dtype))}
    for call in graph.calls:
        results = [value for value in call.results if value]
        for operand in (value for value in dict.fromkeys(call.operands) if value in tangents and results):
            push = _linearised(call, known, operand)
            for column, tangent in enumerate(tangents[operand]):
                for result, part in zip(results, () if tangent is None else push(tangent), strict=False):
                    if part is not None and not _is_zero(part):
                        earlier = tangents.setdefault(result, [None] * len(x))[column]
                        tangents[result][column] = part if earlier is None else earlier + part
    value, columns = known[graph.outputs[0]], tangents.get(graph.outputs[0], [None] * len(x))
    return value, torch.stack([torch.zeros_like(value) if column is None else column for column in columns])


def _as_a_batch(graph: Graph, x: Tensor, *others: Tensor) -> Sequence[Tensor]:
    leaf = x.detach().requires_grad_()
    (value,) = graph(leaf, *others)
    seed = torch.zeros_like(value).requires_grad_()
    (pulled,) = torch.autograd.grad(value, leaf, seed, create_graph=True)
    column = torch.vmap(lambda unit: torch.autograd.grad(pulled, seed, unit, retain_graph=True)[0])
    return value.detach(), column(torch.eye(len(x), dtype=x.dtype))


def with_jacobian(graph: Graph, examples: Sequence[Tensor]) -> Graph:
    """From a graph of (x, …) to one vector, that of the vector and of its Jacobian in x, transposed."""
    count = len(examples[0])
    is_small = count <= _MOST_COLUMNS and count * len(graph.calls) <= _MOST_CALLS
    function = partial(_by_columns if is_small else _as_a_batch, graph)
    return capture(torch.enable_grad()(lambda *inputs: function(*inputs)), examples, catches=False)
