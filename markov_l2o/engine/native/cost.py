"""A model of the time that generated C takes. Choices and budgets use it, not a clock, so that a seed fixes a result.

It counts the work of each kind in a program, and weighs it. The weights are a least-squares fit to the time of a step
of the built-in algorithms on the benchmark classes, where the model is usually within a quarter.
"""

import math
from collections import Counter
from collections.abc import Iterable

from . import routines
from .arrays import Array
from .functions import LIBM, WIDE
from .fusion import Fusion, loops
from .products import VECTOR_BYTES

NANOSECONDS = {
    "loop": 0.5,
    "scalar": 0.1,
    "vector": 0.33,
    "library call": 16.0,
    "product": 0.125,
    "product beyond the first cache": 0.18,
    "routine": 0.14,
}
"""For one unit of each kind of work, on one core of a recent processor. Only their ratios decide between algorithms."""

_FIRST_CACHE_BYTES = 40_000
"""Of a first-level cache of 48 KB, this much is left for a matrix."""
_SLOW = {"div": 4, "sqrt": 6} | dict.fromkeys(WIDE, 20)
"""Functions that take as long as so many additions."""

_FROM_LIBM = {*LIBM, "pow", "atan2", "hypot", "fmod", "lgamma"} - {"sqrt", "floor", "ceil", "trunc"}


def _vectors(count: int, array: Array) -> int:
    return math.ceil(count * max(array.dtype.itemsize, 4) / VECTOR_BYTES)


def _work(fusion: Fusion, arrays: Iterable[Array]) -> Counter[str]:
    """The units of each kind that computing these stored arrays takes."""
    total: Counter[str] = Counter()
    for array in arrays:
        if array.op == "product":
            (batch, rows, inner), columns = array.operands[0].shape, array.shape[2]
            is_large = inner * columns * array.dtype.itemsize > _FIRST_CACHE_BYTES and rows == 1
            along, across = (inner + VECTOR_BYTES // 2, columns) if array.detail.dots else (columns, inner)
            total["product" + " beyond the first cache" * is_large] += batch * rows * across * _vectors(along, array)
            total["loop"] += 1
        elif array.op in routines.NAMES:
            total["routine"] += routines.operations(array)
        for loop in loops(array):
            size, functions = math.prod(loop.shape), fusion.functions[loop]
            is_wide = size >= VECTOR_BYTES // 8
            calls = [name for name in functions if name in _FROM_LIBM and not (is_wide and name in WIDE)]
            additions = 1 + sum(_SLOW.get(name, 1) for name in functions if name not in calls)
            total["library call"] += size * len(calls)
            total["vector" if is_wide else "scalar"] += additions * (_vectors(size, array) if is_wide else size)
            total["loop"] += size > 1
    return total


def seconds(fusion: Fusion, arrays: Iterable[Array]) -> float:
    """The modelled time to compute these stored arrays."""
    return 1e-9 * sum(NANOSECONDS[kind] * units for kind, units in _work(fusion, arrays).items())
