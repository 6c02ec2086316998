"""Deciding which arrays are stored. Any other is computed, entry by entry, inside the one loop that reads it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from . import routines
from .access import Access, Shape
from .arrays import Array, in_order

GIVEN = ("constant", "input", "state", "noise")
"""Arrays that are in memory before any code runs."""

_MOST_FUSED = 40
"""Functions in one loop. The C compiler's time grows faster than a loop's length."""


class Loop(NamedTuple):
    """One pass over `shape`, which computes `sources` for a part of `target`."""

    target: Array
    part: int
    shape: Shape
    sources: tuple[Array, ...]


def loops(array: Array) -> list[Loop]:
    """The passes that store an array. A product or a routine has none: it reads its operands from memory."""
    if array.op == "product" or array.op in routines.NAMES:
        return []
    if array.op == "assemble":
        return [Loop(array, part, piece.shape, (piece,)) for part, piece in enumerate(array.operands)]
    if array.op == "put":
        target, positions, _ = array.operands
        return [Loop(array, 0, array.shape, (target,)), Loop(array, 1, positions.shape, array.operands[1:])]
    if array.op in ("reduce", "copy", "result"):
        return [Loop(array, 0, array.operands[0].shape, array.operands)]
    return [Loop(array, 0, array.shape, (array,))]


class Fusion:
    """`stored` lists the arrays to compute, in order. `reads` gives the arrays in memory that each of them needs.

    `functions` names those that each loop applies. The arrays `apart` are stored in any case.
    """

    def __init__(self, outputs: Sequence[Array], apart: Iterable[Array] = ()) -> None:
        self._needed = {*outputs, *apart}
        self._requests: defaultdict[Array, dict[tuple[Loop, Access], None]] = defaultdict(dict)
        self.functions: defaultdict[Loop, list[str]] = defaultdict(list)
        self.reads: defaultdict[Array, dict[Array, None]] = defaultdict(dict)
        self.stored: list[Array] = []
        for array in reversed(in_order(outputs)):
            requests = list(self._requests.pop(array, ()))
            if array not in self._needed and (not requests or self._fuses(array, requests)):
                for loop, access in requests:
                    self._pass_on(array, loop, access)
                continue
            for loop, _ in requests:
                self.reads[loop.target][array] = None
            if array.op not in GIVEN:
                self._store(array)
        self.stored.reverse()

    def _fuses(self, array: Array, requests: list[tuple[Loop, Access]]) -> bool:
        if array.op == "literal":
            return True
        if array.op == "view":
            return all(access.through(array.detail) for _, access in requests)
        if array.op not in ("map", "take") or len(requests) > 1:
            return False
        ((loop, access),) = requests
        repeated = access.repeats or (loop.target.varies and not array.varies)
        reaches = all(access.through(operand.detail) for operand in array.operands if operand.op == "view")
        return not repeated and reaches and len(self.functions[loop]) < _MOST_FUSED

    def _pass_on(self, array: Array, loop: Loop, access: Access) -> None:
        operands = array.operands
        if array.op == "view":
            access = access.through(array.detail)  # type: ignore[assignment]
        elif array.op == "take":
            self._need(loop.target, operands[1])
            operands = operands[:1]
        self.functions[loop] += [array.detail] if array.op == "map" else []
        for operand in operands:
            self._requests[operand][loop, access] = None

    def _need(self, reader: Array, array: Array) -> None:
        self._needed.add(array)
        self.reads[reader][array] = None

    def _store(self, array: Array) -> None:
        self.stored.append(array)
        passes = loops(array)
        for operand in () if passes else array.operands:
            self._need(array, operand.base)
        for loop in passes:
            for source in loop.sources:
                if source is array:
                    self._pass_on(array, loop, Access.whole(loop.shape))
                else:
                    self._requests[source][loop, Access.whole(loop.shape)] = None
