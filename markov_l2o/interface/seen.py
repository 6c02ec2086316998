"""The data that an algorithm was learned from, which therefore cannot certify it.

It must follow α wherever users take it: into `Fixed`, a list, a closure, a copy or a plain number. So it is looked for
among all that an algorithm can reach. Solvers and the tensors of their α carry it, and a learned number that has been
copied out is recognised by its digits.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..utils import trees
from ..utils.reach import Reach

_NUMBERS_NOTED = 4
"""So many of each learned tensor's numbers are enough to know a copy by."""

_LEARNED_NUMBERS: dict[float, "Seen"] = {}


@dataclass(frozen=True)
class Seen:
    """`instances` holds hashes of instances, each taken over one of the sets of keys in `columns`."""

    seeds: frozenset[int] = frozenset()
    instances: frozenset[int] = frozenset()
    columns: tuple[tuple[str, ...], ...] = ()

    def __or__(self, other: "Seen") -> "Seen":
        columns = tuple(sorted({*map(tuple, self.columns), *map(tuple, other.columns)}))
        return Seen(self.seeds | other.seeds, self.instances | other.instances, columns)


def _numbers(tensor: Tensor) -> NDArray[np.float64]:
    return (
        tensor.double().numpy(force=True).reshape(-1)
        if tensor.is_floating_point() and not tensor.is_sparse
        else np.zeros(0)
    )


def marked(alpha: Any, seen: Seen) -> Any:
    """A copy of α whose tensors remember `seen`."""
    copy = trees.apply(Tensor.clone, alpha)
    for leaf in trees.leaves(copy):
        vars(leaf)["learned_from"] = seen
    return copy


def note_numbers(learned: Any, seen: Seen) -> None:
    """Know these tensors' numbers again. A short one, such as 0.25, could be anyone's."""
    for leaf in trees.leaves(learned) if seen.instances else ():
        digits = 6 if leaf.itemsize == 4 else 12
        long = (
            x
            for x in _numbers(leaf)[:1000].tolist()
            if abs(x - float(f"{x:.{digits - 1}g}")) > 10.0 ** -(digits + 1) * abs(x)
        )
        for number, _ in zip(long, range(_NUMBERS_NOTED), strict=False):
            _LEARNED_NUMBERS[number] = _LEARNED_NUMBERS.get(number, Seen()) | Seen(
                frozenset(), seen.instances, seen.columns
            )


def reached_from(roots: Iterable[Any], ignoring: tuple[type, ...]) -> Seen:
    found: dict[int, Seen] = {}
    known = np.array(list(_LEARNED_NUMBERS))
    for thing in Reach(*roots, ignoring=(Seen, *ignoring), every_attribute=True).objects:
        marks = [vars(thing).get("learned_from") if isinstance(thing, Tensor) else thing]
        if len(known) and isinstance(thing, Tensor | float | np.ndarray | np.floating):
            numbers = _numbers(thing) if isinstance(thing, Tensor) else np.ravel(thing)
            marks += (
                map(_LEARNED_NUMBERS.get, known[np.isin(known, numbers)].tolist()) if numbers.dtype.kind == "f" else ()
            )
        found |= {id(mark): mark for mark in marks if isinstance(mark, Seen)}
    total = Seen()
    for mark in found.values():
        total |= mark
    return total
