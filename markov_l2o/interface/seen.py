"""The data that an algorithm was learned from, which therefore cannot certify it.

It must follow α wherever users take it: into `Fixed`, a list, a closure, a copy or a plain number. So it is looked for
among all that an algorithm can reach. Solvers and the tensors of their α carry it, and a learned number that has been
copied out is recognised by its digits.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..utils import trees
from ..utils.reach import Reach

_NUMBERS_NOTED, _NUMBERS_SEARCHED = 4, 1000
"""A few of each learned tensor's numbers are enough to know a copy by. They are taken from among its first."""

_LEARNED_NUMBERS: dict[float, list["Seen"]] = {}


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
    if not tensor.is_floating_point() or tensor.is_sparse:
        return np.zeros(0)
    return tensor.double().numpy(force=True).reshape(-1)


def marked(alpha: Any, seen: Seen) -> Any:
    """A copy of α whose tensors remember `seen`."""
    copy = trees.apply(Tensor.clone, alpha)
    for leaf in trees.leaves(copy):
        vars(leaf)["learned_from"] = seen
    return copy


def note_numbers(learned: Any, seen: Seen) -> None:
    """Know these tensors' numbers again. A short one, such as 0.25, could be anyone's."""
    instances = dataclasses.replace(seen, seeds=frozenset())  # Seeds would make results depend on what was loaded.
    for leaf in trees.leaves(learned) if seen.instances else ():
        long = (
            number for number in _numbers(leaf)[:_NUMBERS_SEARCHED].tolist() if not _is_short(number, leaf.itemsize)
        )
        for number in itertools.islice(long, _NUMBERS_NOTED):
            if instances not in (sources := _LEARNED_NUMBERS.setdefault(number, [])):
                sources.append(instances)


def _is_short(number: float, size: int) -> bool:
    """Whether it has fewer digits than a float of so many bytes holds."""
    digits = 6 if size == 4 else 12
    return not abs(number - float(f"{number:.{digits - 1}g}")) > 10.0 ** -(digits + 1) * abs(number)


def reached_from(roots: Iterable[Any], ignoring: tuple[type, ...]) -> Seen:
    """All that the roots hold, have been marked with, or are known by."""
    found: dict[int, Seen] = {}
    known = np.array(list(_LEARNED_NUMBERS))
    for thing in Reach(*roots, ignoring=(Seen, *ignoring), every_attribute=True).objects:
        marks = [vars(thing).get("learned_from") if isinstance(thing, Tensor) else thing]
        if len(known) and isinstance(thing, Tensor | float | np.ndarray | np.floating):
            numbers = _numbers(thing) if isinstance(thing, Tensor) else np.ravel(thing)
            for number in known[np.isin(known, numbers)].tolist() if numbers.dtype.kind == "f" else ():
                marks += _LEARNED_NUMBERS[number]
        found |= {id(mark): mark for mark in marks if isinstance(mark, Seen)}
    return functools.reduce(operator.or_, found.values(), Seen())
