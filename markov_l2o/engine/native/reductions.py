"""Torch's reductions and order statistics, in terms of sums, extremes and sorting."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .primitives import running_maximum


def _count(x: Tensor, dim: Any) -> int:
    return math.prod(x.shape[axis] for axis in dim) if dim and x.dim() else x.numel()


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return x.sum(dim, keepdim, dtype=dtype) / _count(x, dim)


def _variance(x: Tensor, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    squares = (x - _mean(x, dim, keepdim=True)).square().sum(dim, keepdim)
    return squares / max(_count(x, dim) - (1 if correction is None else correction), 0)


def _norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dim or (), keepdim)
    if order == 0:
        return (x != 0).sum(dim, keepdim)
    return ((x if order == 2 else x.abs()) ** order).sum(dim, keepdim) ** (1 / order)


def _logsumexp(x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    top = x.amax(dim, keepdim=True)
    top = top.masked_fill(top.abs() == math.inf, 0)
    return (x - top).exp().sum(dim, keepdim=True).log() + top


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim, keepdim=True)


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def first_true(flags: Tensor, dim: int = -1) -> Tensor:
    """The first place along `dim` that is flagged, or the length if none is."""
    flags = flags.movedim(dim, -1)
    return torch.where(flags, torch.arange(flags.shape[-1]), flags.shape[-1]).amin(-1)


def _place_of(extreme: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    x, dim = (x.reshape(-1), 0) if dim is None or not x.dim() else (x, dim)
    return first_true((x == extreme(x, dim, keepdim=True)) | (x != x), dim)


def _extreme(extreme: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return extreme(x) if dim is None else (extreme(x, dim), _place_of(extreme, x, dim))


def _running(sign: int, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    values = sign * running_maximum(sign * x, dim)
    places = torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.dim() - 1 - dim % x.dim()))
    return values, running_maximum(torch.where((x == values) | (x != x), places, 0), dim)


def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """By doubling: after each round, an entry covers twice as many of those before it."""
    x, reach = x.movedim(dim, 0), 1
    while reach < len(x):
        x, reach = torch.cat([x[:reach], x[reach:].logaddexp(x[:-reach])]), 2 * reach
    return x.movedim(0, dim)


def _order_statistics(x: Tensor, dim: int, first: int, count: int, descending: bool = False) -> list[Tensor]:
    return [part.narrow(dim, first, count) for part in (x if x.dim() else x[None]).sort(dim, descending)]


def _median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    rows, axis = (x.reshape(-1), 0) if dim is None or not x.dim() else (x, dim)
    value, place = _order_statistics(rows, axis, (rows.shape[axis] - 1) // 2, 1)
    missing = (rows != rows).any(axis, keepdim=True)
    place = torch.where(missing, first_true(rows != rows, axis).unsqueeze(axis), place)
    value = rows.gather(axis, place)
    return value if dim is None else (value, place)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "var": _variance,
    "std": lambda *args, **options: _variance(*args, **options).sqrt(),
    "linalg_vector_norm": _norm,
    "logsumexp": _logsumexp,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "_softmax_backward_data": lambda gradient, y, dim, _: y * (gradient - (gradient * y).sum(dim, keepdim=True)),
    "_log_softmax_backward_data": lambda gradient, y, dim, _: gradient - y.exp() * gradient.sum(dim, keepdim=True),
    "argmax": partial(_place_of, torch.amax),
    "argmin": partial(_place_of, torch.amin),
    "max": partial(_extreme, torch.amax),
    "min": partial(_extreme, torch.amin),
    "topk": lambda x, k, dim=-1, largest=True, sorted=True: _order_statistics(x, dim, 0, k, largest),
    "kthvalue": lambda x, k, dim=-1, keepdim=False: _order_statistics(x, dim, k - 1, 1),
    "median": _median,
    "cummax": partial(_running, 1),
    "cummin": partial(_running, -1),
    "logcumsumexp": _logcumsumexp,
    "trace": lambda x: x.diagonal().sum(),
}
"""A result need only have the right entries in the right order: `lowering` gives it its shape and type."""
