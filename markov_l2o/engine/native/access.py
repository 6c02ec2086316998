"""Strided access to the entries of an array, which is what a view comes down to."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]


class Access(NamedTuple):
    """A block of entries of an array: the one at (i, j, …) has the flat place offset + i·strides[0] + j·strides[1] …"""

    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def of(cls, shape: Iterable[int], strides: Iterable[int], offset: int) -> "Access":
        """An axis of length 1 gets the stride 0, so that equal accesses compare equal."""
        shape = tuple(shape)
        return cls(shape, tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)), offset)

    @classmethod
    def whole(cls, shape: Shape) -> "Access":
        """All the entries, in their order."""
        return cls(shape, tuple(math.prod(shape[i + 1 :]) if size > 1 else 0 for i, size in enumerate(shape)))

    @property
    def repeats(self) -> bool:
        """Whether it may visit an entry more than once."""
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return True
            reach += stride * (size - 1)
        return False

    def through(self, view: "Access") -> "Access | None":
        """This access to a view, as an access to the view's base. None if no strides can express that."""
        sizes, (strides,) = merged_axes(view.shape, [view.strides])

        def digits(place: int) -> list[int]:
            return [place // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes)]

        first, steps = digits(self.offset), [digits(stride) for stride in self.strides]
        for axis, size in enumerate(sizes):
            last = first[axis] + sum((count - 1) * step[axis] for count, step in zip(self.shape, steps, strict=True))
            if last >= size:
                return None
        offset, *moves = (sum(map(int.__mul__, place, strides)) for place in (first, *steps))
        return Access(self.shape, tuple(moves), view.offset + offset)


def merged_axes(shape: Shape, strides: Sequence[Shape]) -> tuple[list[int], list[list[int]]]:
    """The fewest axes that visit the same places in the same order, for several accesses of one shape."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        joins = bool(sizes) and all(new[-1] == old[axis] * size for new, old in zip(merged, strides, strict=True))
        sizes.append(size * sizes.pop() if joins else size)
        for new, old in zip(merged, strides, strict=True):
            new[len(sizes) - 1 :] = [old[axis]]
    return sizes, merged


def strided(positions: NDArray[Any]) -> Access | None:
    """The access that visits these positions, if there is one."""
    first = int(positions.flat[0])
    strides = [int(positions.take(1, axis).flat[0]) - first if n > 1 else 0 for axis, n in enumerate(positions.shape)]
    expected = first + sum(map(np.multiply, np.indices(positions.shape, sparse=True), strides))
    fits = min(strides, default=0) >= 0 and (positions == expected).all()
    return Access(positions.shape, tuple(strides), first) if fits else None
