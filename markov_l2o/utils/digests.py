"""Names for things that change whenever the things do, and are the same in every process."""

import hashlib
from collections import deque
from typing import Any

from torch import Tensor

from . import trees
from .reach import Reach


def digest(*things: Any) -> str:
    """A hash of tensors, to single precision since machines round apart, and of how other plain values print."""
    total = hashlib.sha256()
    for leaf in trees.leaves(things):
        total.update(leaf.float().numpy(force=True).tobytes() if isinstance(leaf, Tensor) else repr(leaf).encode())
    return total.hexdigest()[:16]


def settings_digest(*things: Any, ignoring: tuple[type, ...] = ()) -> str:
    """A hash of objects and functions: their classes, code and constants. Containers, which may fill, are left out."""
    reach = Reach(*things, ignoring=(list, set, dict, deque, *ignoring), every_attribute=True)
    names = [getattr(getattr(thing, "func", thing), "__name__", type(thing).__name__) for thing in things]
    return digest(names, list(reach.state().values()))
