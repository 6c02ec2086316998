"""A captured function: a straight list of pure torch operations on tensors of fixed shapes."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.precision import CPU

aten = torch.ops.aten

_SHARED_PRODUCT_SPEED, _OWN_PRODUCT_SPEED, _FACTORISATION_SPEED = 10, 2, 4
"""Multiplications in the time of writing one number. A matrix that a whole batch shares makes one large product."""


@dataclass(eq=False)
class Value:
    """One tensor of a graph. `constant` holds its numbers if no input affects them."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    constant: Tensor | None = field(default=None, repr=False)


class Call(NamedTuple):
    """`name` is an operation of torch's dispatcher, such as "aten.add.Tensor", and `line` the code that led to it."""

    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: Sequence[Value | None]
    line: str

    @property
    def operation(self) -> str:
        """The middle part of the name, such as "add"."""
        return self.name.split(".")[1]

    @property
    def op(self) -> Any:
        namespace, name, overload = self.name.split(".")
        return getattr(getattr(getattr(torch.ops, namespace), name), overload)

    @property
    def writes_in_place(self) -> bool:
        return self.op._schema.is_mutable

    @property
    def operands(self) -> Iterator[Value]:
        return (item for item in flat([*self.args, *self.kwargs.values()]) if isinstance(item, Value))

    @property
    def work(self) -> int:
        """The numbers that torch writes, with products and factorisations weighted by their arithmetic."""
        name, operands = self.operation, list(self.operands)
        size = max((math.prod(value.shape) for value in self.results if value), default=0)
        if name in ("mm", "mv", "bmm", "addmm", "addmv", "baddbmm"):
            shared = any(value.constant is not None for value in operands[-2:])
            return size + size * operands[-2].shape[-1] // (_SHARED_PRODUCT_SPEED if shared else _OWN_PRODUCT_SPEED)
        if "linalg_" in name and "norm" not in name and size:
            return size * operands[0].shape[-1] // _FACTORISATION_SPEED
        if self.op.is_view:
            return 0
        return size if "index" in name else max([size, *(math.prod(value.shape) for value in operands[:1])])

    def arguments(self, convert: Callable[[Value], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with `convert` applied to each `Value` among them."""
        return mapped(convert, Value, self.args, self.kwargs)


def flat(items: Sequence[Any]) -> Iterator[Any]:
    """The items, with lists among them spread out. The dispatcher nests no deeper."""
    for item in items:
        yield from item if isinstance(item, list | tuple) else (item,)


def mapped(
    convert: Callable[[Any], Any], kind: type, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of an operation, with `convert` applied to those of one `kind`."""

    def one(item: Any) -> Any:
        if isinstance(item, kind):
            return convert(item)
        return [one(part) for part in item] if isinstance(item, list | tuple) else item

    return [one(item) for item in args], {key: one(item) for key, item in kwargs.items()}


def _in_single_precision(constant: Tensor) -> memoryview:
    entries = constant if constant.layout == torch.strided else constant.to_sparse_coo().coalesce().values()
    singles = entries.to(torch.complex64 if entries.is_complex() else torch.float32)
    return singles.contiguous().numpy().reshape(-1).data


@dataclass(frozen=True, eq=False)
class Graph:
    """The calls that lead from the `inputs` to the `outputs`. One with no results is a check, which may raise."""

    inputs: Sequence[Value]
    calls: Sequence[Call]
    outputs: Sequence[Value]

    def pruned(self) -> "Graph":
        """Without the calls that lead to no output and to no check."""
        live, calls = set(self.outputs), []
        for call in reversed(self.calls):
            if not call.results or live.intersection(call.results):
                calls.append(call)
                live.update(call.operands)
        return Graph(self.inputs, calls[::-1], self.outputs)

    @property
    def work(self) -> int:
        return sum(call.work for call in self.calls)

    def used(self) -> set[Value]:
        """The values that some call reads, and the outputs."""
        return {value for call in self.calls for value in call.operands} | set(self.outputs)

    def digest(self) -> str:
        """A hash of the calls and the constants. Those are read in single precision, since machines round apart."""
        total, numbers = hashlib.sha256(), {value: number for number, value in enumerate(self.inputs)}

        def name(value: Value) -> str:
            if value.constant is not None and value not in numbers:
                total.update(_in_single_precision(value.constant))
            return f"{numbers.setdefault(value, len(numbers))} {value.shape} {value.dtype}"

        for call in self.calls:
            total.update(repr((call.name, call.arguments(name), [v and name(v) for v in call.results])).encode())
        total.update(repr([name(value) for value in self.outputs]).encode())
        return total.hexdigest()

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """Replay the calls in torch, on the device of the inputs."""
        known, device = dict(zip(self.inputs, inputs, strict=True)), inputs[0].device if inputs else CPU

        def look_up(value: Value) -> Tensor:
            if value not in known:
                assert value.constant is not None
                known[value] = value.constant.to(device)
            return known[value]

        for call in self.calls:
            args, kwargs = call.arguments(look_up)
            if call.name.startswith("aten._assert_async"):  # vmap cannot map it, but can gather its argument.
                args[0] = aten._is_all_true(args[0].bool())
            results = call.op(*args, **kwargs)
            for value, result in zip(call.results, flat([results]), strict=False):
                if value is not None:  # vmap promotes the types of scalars by other rules.
                    known[value] = result if result.dtype == value.dtype else result.to(value.dtype)
        return [look_up(value) for value in self.outputs]
