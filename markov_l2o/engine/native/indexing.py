"""Torch's indexing operations, as reads and writes at flat positions. Every index is checked before it is used."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..graph import aten
from .primitives import gather, scatter

_COMBINATIONS = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "maximum", "amin": "minimum"}


def _places(x: Tensor, first_along: Collection[int] = ()) -> Tensor:
    """The flat position of each entry, or of those that come first along some axes. x may be a whole data set."""
    places = torch.zeros([1] * x.dim(), dtype=torch.int64)
    for dim in set(range(x.dim())) - {axis % x.dim() for axis in first_along}:
        places = places + _stride(x, dim) * torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.dim() - 1 - dim))
    return places


def _checked(index: Tensor, size: int, wraps: bool = False) -> Tensor:
    """An index out of range fails the run, and is replaced so that no memory is touched on the way there."""
    index = torch.where(index < 0, index + size, index).long() if wraps else index.long()
    inside = (index >= 0) & (index < size)
    aten._assert_async.msg(inside.all(), f"IndexError: an index is out of range for a length of {size}")
    return torch.where(inside, index, 0)


def _stride(x: Tensor, dim: int) -> int:
    return math.prod(x.shape[dim % max(x.dim(), 1) + 1 :])


def _selected(x: Tensor, dim: int, index: Tensor, wraps: bool = False) -> Tensor:
    """The positions of `x.index_select(dim, index)`."""
    x = x if x.dim() else x[None]
    along = _checked(index, x.shape[dim], wraps).reshape(-1, *[1] * (x.dim() - 1 - dim % x.dim()))
    return _places(x, [dim]) + along * _stride(x, dim)


def _gathered(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """The positions of `x.gather(dim, index)`."""
    x = x if x.dim() else x[None]
    first = _places(x, [dim])[tuple(slice(size) for size in index.shape)]
    return first + _checked(index, x.shape[dim]) * _stride(x, dim)


def _indexed(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """The positions of `x[indices]`. A mask is a constant here."""
    spread: list[Tensor | None] = []
    for index in indices:
        spread += index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else [index]
    used = {dim: index for dim, index in enumerate(spread) if index is not None}
    offsets: Any = sum(_checked(index, x.shape[dim], wraps=True) * _stride(x, dim) for dim, index in used.items())
    zeros = torch.zeros(offsets.shape, dtype=torch.int64)
    first = aten.index(_places(x, used), [None if index is None else zeros for index in spread])
    before = min(used) if max(used) - min(used) + 1 == len(used) else 0  # NumPy's rule for where the new axes go.
    return first + offsets.reshape(offsets.shape + (1,) * (first.dim() - before - offsets.dim()))


def _write(x: Tensor, positions: Tensor, values: Any, combine: str | None = None) -> Tensor:
    values = torch.as_tensor(values, dtype=x.dtype)
    values = values.reshape(values.shape[max(values.dim() - positions.dim(), 0) :])
    return scatter(x, positions, values.expand(positions.shape), combine)


def _scatter(
    x: Tensor, dim: int, index: Tensor, values: Any, reduce: str | None = None, include_self: bool = True
) -> Any:
    if reduce not in (None, *_COMBINATIONS):
        return NotImplemented
    if isinstance(values, Tensor):
        values = values[tuple(slice(size) for size in index.shape[: values.dim()])]
    positions, combine = _gathered(x, dim, index), reduce and _COMBINATIONS[reduce]
    if not include_self:
        x = _write(x, positions, values if combine in ("maximum", "minimum") else int(combine == "mul"))
    return _write(x, positions, values, combine)


def _moved(op: Any, x: Tensor, *args: Any) -> Tensor:
    """An operation that only moves entries is applied to their positions."""
    return gather(x, op(_places(x).double(), *args).long())


def _moved_back(op: Any, gradient: Tensor, x: Tensor, *args: Any) -> Tensor:
    return _write(torch.zeros_like(x), op(_places(x).double(), *args).long(), gradient, "add")


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.reshape(-1), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = torch.cat(x.tensor_split([-shift % x.shape[dim]], dim)[::-1], dim)
    return x


def _pad(x: Tensor, pads: Sequence[int], value: float = 0) -> Tensor:
    for pair, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        dim = x.dim() - 1 - pair
        x = x.narrow(dim, max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
        ends = [x.new_full((*x.shape[:dim], max(size, 0), *x.shape[dim + 1 :]), value) for size in (before, after)]
        x = torch.cat([ends[0], x, ends[1]], dim)
    return x


def _triangle(op: Any, x: Tensor, diagonal: int = 0) -> Tensor:
    return torch.where(op(torch.ones(x.shape[-2:], dtype=torch.bool), diagonal), x, 0)


def _diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return torch.diagonal_scatter(torch.zeros_like(x).diag_embed(offset, dim1, dim2), x, offset, dim1, dim2)


def _spread(scatter_back: Any, gradient: Tensor, sizes: Sequence[int], *args: Any) -> Tensor:
    return scatter_back(gradient.new_zeros(sizes), gradient, *args)


def _searchsorted(
    edges: Tensor, x: Tensor, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Tensor:
    edges, x = (edges if edges.dim() == 1 else edges[..., None, :]), x[..., None]
    return (~(edges > x if right or side == "right" else edges >= x)).sum(-1)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "index": lambda x, indices: gather(x, _indexed(x, indices)),
    "index_select": lambda x, dim, index: gather(x, _selected(x, dim, index)),
    "gather": lambda x, dim, index, sparse_grad=False: gather(x, _gathered(x, dim, index)),
    "take": lambda x, index: gather(x, _checked(index, x.numel(), wraps=True)),
    "embedding": lambda weight, index, *_: gather(weight, _selected(weight, 0, index)),
    "index_put": lambda x, indices, values, add=False: _write(x, _indexed(x, indices), values, "add" if add else None),
    "put": lambda x, index, values, add=False: _write(
        x, _checked(index, x.numel(), wraps=True), values.reshape(index.shape), "add" if add else None
    ),
    "index_add": lambda x, dim, index, values, alpha=1: _write(x, _selected(x, dim, index), alpha * values, "add"),
    "index_copy": lambda x, dim, index, values: _write(x, _selected(x, dim, index), values),
    "index_fill": lambda x, dim, index, value: _write(x, _selected(x, dim, index, wraps=True), value),
    "scatter": _scatter,
    "scatter_reduce": _scatter,
    "scatter_add": partial(_scatter, reduce="add"),
    "roll": _roll,
    "constant_pad_nd": _pad,
    "tril": partial(_triangle, torch.tril),
    "triu": partial(_triangle, torch.triu),
    "diag_embed": _diag_embed,
    "slice_backward": partial(_spread, torch.slice_scatter),
    "select_backward": partial(_spread, torch.select_scatter),
    "diagonal_backward": partial(_spread, torch.diagonal_scatter),
    "unfold_backward": lambda gradient, sizes, *args: _moved_back(
        aten.unfold, gradient, gradient.new_zeros(sizes), *args
    ),
    "searchsorted": _searchsorted,
    "bucketize": lambda x, edges, **options: _searchsorted(edges, x, **options),
}
_PADS = [f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)]
DECOMPOSITIONS |= {f"_unsafe_{name}": DECOMPOSITIONS[name] for name in ("index", "index_put")}
DECOMPOSITIONS |= {name: partial(_moved, getattr(aten, name)) for name in ("flip", "repeat", *_PADS)}
DECOMPOSITIONS |= {f"{name}_backward": partial(_moved_back, getattr(aten, name)) for name in _PADS}
