"""Algorithms see x as one flat vector. The loss sees it in the shape of the start, which may be a dict."""

from typing import Any

import torch
from torch import Tensor

AUXILIARY = "(auxiliary)"
"""The entry of a start that holds what a reformulation has added. Solutions leave it out."""

Shapes = torch.Size | dict[str, torch.Size]


def unflatten(x: Tensor, shapes: Shapes) -> Any:
    """A flat x in these shapes. Leading axes are kept."""
    if not isinstance(shapes, dict):
        return x.reshape(x.shape[:-1] + shapes)
    parts = x.split([shape.numel() for shape in shapes.values()], -1)
    return {key: part.reshape(x.shape[:-1] + shape) for (key, shape), part in zip(shapes.items(), parts, strict=True)}
