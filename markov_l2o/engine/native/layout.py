"""Giving each array a place in a C struct."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from .arrays import Array, DType
from .functions import C_TYPES
from .products import VECTOR_BYTES


def _rounded_up(count: int, dtype: DType) -> int:
    lanes = VECTOR_BYTES // dtype.itemsize
    return -(-count // lanes) * lanes


class Region:
    """A struct with one field for each type. Every field is whole cache lines long, so that C adds no padding.

    With several runs `abreast`, each entry is a row of so many numbers.
    """

    def __init__(self, abreast: int = 1) -> None:
        self._abreast = abreast
        self.places: dict[Array, int] = {}
        self._used: dict[DType, int] = {}
        self._free: defaultdict[tuple[DType, int], list[int]] = defaultdict(list)

    def add(self, array: Array) -> None:
        if free := self._free[array.dtype, array.size]:
            self.places[array] = free.pop()
            return
        start = self._used.get(array.dtype, 0)
        if array.size * array.dtype.itemsize >= VECTOR_BYTES:
            start = _rounded_up(start, array.dtype)
        self.places[array], self._used[array.dtype] = start, start + max(array.size, 1)

    def release(self, array: Array) -> None:
        """Let a later array have this one's place."""
        self._free[array.dtype, array.size].append(self.places[array])

    @property
    def fields(self) -> dict[DType, int]:
        """The length of each field. C has no empty struct."""
        return {dtype: _rounded_up(count, dtype) for dtype, count in (self._used or {np.dtype(float): 1}).items()}

    @property
    def bytes(self) -> int:
        return self._abreast * sum(count * dtype.itemsize for dtype, count in self.fields.items())

    def offset(self, array: Array) -> int:
        """In bytes from the start of the struct."""
        sizes = [count * dtype.itemsize for dtype, count in self.fields.items()]
        before = sum(sizes[: list(self.fields).index(array.dtype)]) + self.places[array] * array.dtype.itemsize
        return self._abreast * before

    def declaration(self) -> str:
        row = "[ABREAST]" * (self._abreast > 1)
        return " ".join(f"{C_TYPES[dtype]} {field(dtype)}[{count}]{row};" for dtype, count in self.fields.items())

    def contents(self) -> dict[DType, NDArray[np.generic]]:
        """The fields of a region of constants."""
        fields = {dtype: np.zeros(count, dtype) for dtype, count in self.fields.items()}
        for array, start in self.places.items():
            fields[array.dtype][start : start + array.size] = array.detail
        return fields


def field(dtype: DType) -> str:
    """The name of the struct's field that holds all arrays of this type."""
    return f"{dtype.kind}{8 * dtype.itemsize}"


def aligned(size: int) -> NDArray[np.uint8]:
    """So many zero bytes, from the start of a cache line."""
    memory = np.zeros(size + VECTOR_BYTES, np.uint8)
    return memory[-memory.ctypes.data % VECTOR_BYTES :][:size]


def parameter(name: str, array: Array, abreast: bool) -> str:
    """The declaration of a pointer into an array. Only `o` is written to."""
    kind = f"{'const ' * (name != 'o')}{C_TYPES[array.dtype]}"
    return f"{kind} (*restrict {name})[ABREAST]" if abreast and array.op != "constant" else f"{kind} *restrict {name}"
