"""Nested containers of tensors: θ, α, η and states are all such trees."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten as flatten
from torch.utils._pytree import tree_leaves as leaves
from torch.utils._pytree import tree_map as apply
from torch.utils._pytree import tree_unflatten as unflatten

__all__ = [
    "Tree",
    "apply",
    "cast",
    "choose",
    "concatenate",
    "flatten",
    "leaves",
    "like",
    "real",
    "same",
    "stack",
    "take",
    "unflatten",
]

Tree = Any


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, torch.masked.MaskedTensor) or np.ma.is_masked(value if isinstance(value, np.ndarray) else 0):
        raise ValueError("a masked array is given where every value is needed; fill it in")
    if isinstance(value, list | tuple) and any(isinstance(part, Tensor | np.ndarray) for part in value):
        return torch.stack([_as_tensor(part) for part in value])
    return value if isinstance(value, Tensor) else torch.tensor(np.asarray(value))


def real(value: Any, what: str) -> Tensor:
    """`value` as a tensor. Complex numbers are refused, since a cast would drop their imaginary parts."""
    tensor = _as_tensor(value)
    if tensor.is_complex():
        raise ValueError(f"{what} is complex, but must be real; use torch.view_as_real and torch.view_as_complex")
    return tensor


def cast(tree: Tree, dtype: torch.dtype, device: torch.device | None = None) -> Tree:
    """Every leaf as a tensor on `device`, the floating-point ones in `dtype`."""

    def convert(leaf: Any) -> Tensor:
        tensor = _as_tensor(leaf)
        return tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)

    return apply(convert, tree)


def like(example: Tree, parts: Sequence[Any]) -> Tree:
    """A tree with the structure of `example`, and with `parts` for its leaves."""
    return unflatten(parts, flatten(example)[1])


def take(tree: Tree, index: Any) -> Tree:
    """Index the first axis of every leaf."""
    return apply(lambda leaf: leaf[index], tree)


def stack(trees: Sequence[Tree]) -> Tree:
    """Trees of one structure as one, along a new first axis of every leaf."""
    return apply(lambda *parts: torch.stack(parts), *trees)


def concatenate(trees: Sequence[Tree]) -> Tree:
    """Trees of one structure as one, along the first axis of every leaf."""
    return apply(lambda *parts: torch.cat(parts), *trees)


def choose(condition: Tensor, yes: Tree, no: Tree) -> Tree:
    """`torch.where` for every leaf."""
    return apply(lambda a, b: torch.where(condition, a, b), yes, no)


def same(first: Tree, second: Tree, tolerance: float = 0.0) -> bool:
    """Whether two trees hold equal numbers, to within `tolerance` of each leaf's largest entry. NaN equals NaN."""

    def close(a: Tensor, b: Tensor) -> bool:
        scale = float(a.double().nan_to_num(0, 0, 0).abs().max()) if tolerance and a.numel() else 0.0
        return a.shape == b.shape and torch.allclose(a.double(), b.double(), 0, tolerance * scale, equal_nan=True)

    ours, theirs = leaves(first), leaves(second)
    return len(ours) == len(theirs) and all(map(close, ours, theirs))
