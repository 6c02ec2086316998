"""The few operations that C is generated for. Every torch operation is lowered to these.

An `Array` is an immutable expression. Equal expressions are one object, so repeats vanish as they are built.
"""

import hashlib
import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .access import Access, Shape, strided
from .functions import FORMULAS, DType

BOOL, INDEX = np.dtype(np.bool_), np.dtype(np.int64)


class Unsupported(Exception):
    """The message names what no C is generated for."""


@dataclass(frozen=True, eq=False, repr=False)
class Array:
    """`detail` holds what else `op` needs. `varies` tells whether the array changes from step to step of a run."""

    op: str
    dtype: DType
    shape: Shape
    operands: tuple["Array", ...]
    detail: Any
    varies: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def base(self) -> "Array":
        """The array whose entries this one shows: itself, unless it is a view."""
        return self.operands[0] if self.op == "view" else self

    @property
    def access(self) -> Access:
        """Where its entries are in `base`."""
        return self.detail if self.op == "view" else Access.whole(self.shape)

    @property
    def numbers(self) -> NDArray[Any] | None:
        """The entries, if they are constant."""
        if self.op == "literal":
            return np.full(self.shape, self.detail, self.dtype)
        if self.base.op != "constant":
            return None
        shape, strides, offset = self.access
        entries = self.base.detail.reshape(-1)[offset:]
        return np.lib.stride_tricks.as_strided(entries, shape, [stride * entries.itemsize for stride in strides])

    def __add__(self, other: Any) -> "Array":
        return apply("add", self, other)

    def __sub__(self, other: Any) -> "Array":
        return apply("sub", self, other)

    def __mul__(self, other: Any) -> "Array":
        return apply("mul", self, other)

    def __truediv__(self, other: Any) -> "Array":
        return apply("div", self, other)

    def __neg__(self) -> "Array":
        return apply("neg", self)


_BUILT: "weakref.WeakValueDictionary[Any, Array]" = weakref.WeakValueDictionary()


def build(op: str, dtype: DType, shape: Iterable[int], operands: Sequence[Array] = (), detail: Any = None) -> Array:
    """The one array with this operation, these operands and this detail."""
    shape = tuple(shape)
    if 0 in shape:
        op, operands, detail = "literal", (), dtype.type(0).item()
    identity = hashlib.sha1(detail).digest() if op == "constant" else repr(detail)
    key = op, dtype, shape, tuple(map(id, operands)), identity
    if (array := _BUILT.get(key)) is None:
        varies = op in ("state", "noise") or any(operand.varies for operand in operands)
        array = _BUILT[key] = Array(op, dtype, shape, tuple(operands), detail, varies)
    return array


def literal(number: Any, dtype: DType, shape: Shape = ()) -> Array:
    """One number in every entry, which is written into the code."""
    with np.errstate(all="ignore"):
        return build("literal", dtype, shape, detail=np.array(number).astype(dtype).item())


def constant(numbers: NDArray[Any]) -> Array:
    """Numbers that are passed to the code as data, so that one build serves all their values."""
    first = numbers.flat[0] if numbers.size else 0
    plain = numbers.dtype.kind != "f" or first in (0, 1, -1, math.inf, -math.inf)
    if plain and (numbers == first).all() and (np.signbit(numbers) == np.signbit(first)).all():
        return literal(first, numbers.dtype, numbers.shape)
    # A matrix and its transpose, or a vector and its broadcast, share one copy.
    kept = numbers[(*(slice(None) if stride else slice(1) for stride in numbers.strides), ...)]
    order = sorted(range(kept.ndim), key=lambda axis: -kept.strides[axis])
    stored = kept.transpose(order)
    entries = build("constant", numbers.dtype, [stored.size], detail=np.array(stored, order="C").reshape(-1))
    return broadcast(permute(reshape(entries, stored.shape), np.argsort(order).tolist()), numbers.shape)


def view(base: Array, shape: Iterable[int], strides: Iterable[int], offset: int = 0) -> Array:
    """Some entries of `base`, by their flat places. A view of a view goes straight to the first base."""
    shape = tuple(shape)
    if base.op == "literal" or 0 in shape:
        return literal(base.detail if base.op == "literal" else 0, base.dtype, shape)
    access = Access.of(shape, strides, offset)
    while base.op == "view" and (direct := access.through(base.detail)) is not None:
        base, access = base.operands[0], direct
    return base if access == Access.whole(base.shape) else build("view", base.dtype, shape, [base], access)


def reshape(array: Array, shape: Iterable[int]) -> Array:
    """As in NumPy."""
    return view(array, *Access.whole(tuple(shape)))


def permute(array: Array, order: Sequence[int]) -> Array:
    """As NumPy's `transpose`."""
    strides = Access.whole(array.shape).strides
    return view(array, [array.shape[axis] for axis in order], [strides[axis] for axis in order])


def broadcast(array: Array, shape: Shape) -> Array:
    """As NumPy's `broadcast_to`."""
    if array.shape == shape:
        return array
    return view(array, shape, (0,) * (len(shape) - len(array.shape)) + Access.whole(array.shape).strides)


def cast(operand: Any, dtype: DType) -> Array:
    """An array or a Python number as an array of this type."""
    if not isinstance(operand, Array):
        return literal(operand, dtype)
    if operand.dtype == dtype:
        return operand
    if operand.op == "literal":
        return literal(operand.detail, dtype, operand.shape)
    return build("map", dtype, operand.shape, [operand], "cast")


_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


def apply(name: str, *operands: Any) -> Array:
    """A function from `functions.FORMULAS`, entry by entry. The operands are broadcast, and share one type."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Array))
    if name not in FORMULAS[dtype.kind]:
        raise Unsupported(f"{name} on {dtype}")
    arrays = [cast(operand, dtype) for operand in operands]
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    arrays = [broadcast(array, shape) for array in arrays]
    if name in _COMPARISONS and dtype.kind != "f" and arrays[0] is arrays[1]:
        return literal(name in ("eq", "le", "ge"), BOOL, shape)
    ones = [array.op == "literal" and array.detail == 1 for array in arrays]
    if name in ("mul", "div") and ones[1]:
        return arrays[0]
    if name == "mul" and ones[0]:
        return arrays[1]
    return build("map", BOOL if name in _COMPARISONS else dtype, shape, arrays, name)


def where(condition: Array, yes: Any, no: Any) -> Array:
    """As in NumPy. A choice that is already settled leaves no trace."""
    dtype = (yes if isinstance(yes, Array) else no).dtype
    arrays = [condition, cast(yes, dtype), cast(no, dtype)]
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    condition, yes, no = (broadcast(array, shape) for array in arrays)
    if condition.op == "literal" or yes is no:
        return yes if yes is no or condition.detail else no
    return build("map", dtype, shape, [condition, yes, no], "where")


def neutral(name: str, dtype: DType) -> Array:
    """The number that "add", "mul", "maximum" or "minimum" leaves every other unchanged by."""
    if name in ("add", "mul"):
        return literal(name == "mul", dtype)
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (0, 1)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return literal(low if name == "maximum" else high, dtype)


def reduce(name: str, array: Array, axes: Sequence[int]) -> Array:
    """Combine the entries along `axes`, which are dropped, by one of the functions that `neutral` knows."""
    axes = sorted(axes)
    others = [axis for axis in range(len(array.shape)) if axis not in axes]
    shape, count = [array.shape[axis] for axis in others], math.prod(array.shape[axis] for axis in axes)
    if count <= 1:
        return reshape(array, shape) if count else broadcast(neutral(name, array.dtype), tuple(shape))
    before = [axis for axis in others if axis < axes[-1]]
    outer, inner = math.prod(shape[: len(before)]), math.prod(shape[len(before) :])
    block = reshape(permute(array, [*before, *axes, *others[len(before) :]]), (outer, count, inner))
    return reshape(build("reduce", array.dtype, (outer, inner), [block], name), shape)


def assemble(shape: Shape, pieces: Sequence[tuple[Access, Array]]) -> Array:
    """The array made by writing each piece to its place, in order. Together they cover it."""
    pieces = [(place, piece) for place, piece in pieces if piece.size]
    if not pieces:
        return literal(0, BOOL, shape)
    if pieces[-1][0] == Access.whole(shape):
        return pieces[-1][1]
    places, operands = zip(*pieces, strict=True)
    return build("assemble", operands[0].dtype, shape, operands, places)


def take(source: Array, positions: Array) -> Array:
    """The entries of `source` at flat positions, which must be in range."""
    if source.op == "view" and (entries := source.numbers) is not None:  # Or every run would make a copy of it.
        source = build("constant", source.dtype, [source.size], detail=entries.flatten())
    if source.op == "literal" or not positions.size:
        return literal(source.detail if positions.size else 0, source.dtype, positions.shape)
    if (numbers := positions.numbers) is not None and (access := strided(numbers)):
        return view(source, *access)
    return build("take", source.dtype, positions.shape, [positions, source])


def put(target: Array, positions: Array, values: Array, combine: str | None) -> Array:
    """`target` with `values` at flat positions that are in range. They replace its entries, or `combine` with them."""
    if not positions.size:
        return target
    values = reshape(values, positions.shape)
    if (numbers := positions.numbers) is not None and (place := strided(numbers)) and not place.repeats:
        values = values if combine is None else apply(combine, view(target, *place), values)
        return assemble(target.shape, [(Access.whole(target.shape), target), (place, values)])
    return build("put", target.dtype, target.shape, [target, positions, values], combine)


def in_order(outputs: Iterable[Array]) -> list[Array]:
    """The outputs and all that they are made from, each after its operands."""
    done: dict[Array, None] = {}
    stack = list(outputs)[::-1]
    while stack:
        if waiting := [operand for operand in stack[-1].operands if operand not in done]:
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return list(done)
