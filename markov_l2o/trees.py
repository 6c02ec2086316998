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

__all__ = ["Tree", "apply", "cast", "choose", "concatenate", "flatten", "leaves", "same", "stack", "take", "unflatten"]

Tree = Any


def cast(tree: Tree, dtype: torch.dtype, device: torch.device | None = None) -> Tree:
    """Every leaf as a tensor on `device`, the floating-point ones in `dtype`."""

    def convert(leaf: Any) -> Tensor:
        tensor = leaf if isinstance(leaf, Tensor) else torch.tensor(np.asarray(leaf))
        return tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)

    return apply(convert, tree)


def take(tree: Tree, index: Any) -> Tree:
    """Index the first axis of every leaf."""
    return apply(lambda leaf: leaf[index], tree)


def stack(trees: Sequence[Tree]) -> Tree:
    return apply(lambda *parts: torch.stack(parts), *trees)


def concatenate(trees: Sequence[Tree]) -> Tree:
    return apply(lambda *parts: torch.cat(parts), *trees)


def choose(condition: Tensor, yes: Tree, no: Tree) -> Tree:
    return apply(lambda a, b: torch.where(condition, a, b), yes, no)


def same(first: Tree, second: Tree, tolerance: float = 0.0) -> bool:
    """Whether two trees hold equal numbers, to within `tolerance` of each leaf's largest entry. NaN equals NaN."""

    def close(a: Tensor, b: Tensor) -> bool:
        scale = float(a.double().nan_to_num(0, 0, 0).abs().max()) if tolerance and a.numel() else 0.0
        return a.shape == b.shape and torch.allclose(a.double(), b.double(), 0, tolerance * scale, equal_nan=True)

    ours, theirs = leaves(first), leaves(second)
    return len(ours) == len(theirs) and all(map(close, ours, theirs))
