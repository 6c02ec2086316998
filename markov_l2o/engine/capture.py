"""Capturing a function of tensors as a `Graph`.

The function runs once, on stand-ins that have no memory of their own. The only way to compute with a stand-in is
through torch's dispatcher, where each operation is recorded. So no number that depends on an input can reach Python
or NumPy unnoticed, and the graph is the same program for all inputs of these shapes. Code that needs such a number,
as an `if` does, raises `Uncapturable`. Everything else that the function reads is copied into the graph.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from ..utils.errors import current_line, describe
from ..utils.isolation import LOCK, plain_torch
from .graph import Call, Graph, Value, aten, flat, mapped
from .rewrites import WITH_FACTORS, ScalarIndices, factorises_transpose, masked_put
from .stand_in import (
    Memory,
    StandIn,
    bytes_of,
    example_of,
    forbid_writes,
    is_varying,
    is_varying_mask,
    positions_in,
    snapshot,
)

Function = Callable[..., Sequence[Tensor]]

_COPIES = {aten.detach, aten.alias, aten.clone, aten.lift_fresh, aten.lift_fresh_copy}
_UNINITIALISED = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
_READ_ONLY_THE_SHAPE = _UNINITIALISED | {
    aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full, aten.is_same_size,
}  # fmt: skip
_CHECKS = {aten._linalg_check_errors, aten._assert_async}
_FAILURES: dict[Any, type[Exception]] = {
    aten._linalg_check_errors: torch.linalg.LinAlgError,
    aten._is_all_true: ValueError,
    aten.index: IndexError,
    aten.index_select: IndexError,
    aten.gather: RuntimeError,
}
"""Operations whose failure ordinary code catches, and what they raise."""


class Uncapturable(Exception):
    """The message says what the code does, and on which line."""


class Mode(TorchDispatchMode):
    """A dispatch mode that does not import torch's compiler, which takes a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class _Recorder(Mode):
    """With `failing_line`, the first operation on that line that could fail does."""

    def __init__(self, failing_line: str | None = None) -> None:
        super().__init__()
        self.calls: dict[Any, Call] = {}
        self.constants: dict[Any, list[Value]] = {}
        self.fallible_lines: dict[str, None] = {}
        self.failing_line, self.active = failing_line, True
        self.refusal: Uncapturable | None = None

    def refuse(self, reason: str) -> NoReturn:
        """The refusal is also remembered, in case the function catches it."""
        self.refusal = self.refusal or Uncapturable(f"{current_line()} {reason}")
        raise self.refusal

    def stand_in(self, example: Tensor, value: Value | None, writable: bool = True) -> Tensor:
        return StandIn(self, example, Memory(example, value, writable), value)

    def value(self, tensor: Tensor) -> Value:
        """What `tensor` holds now."""
        if not is_varying(tensor):
            return self._constant(example_of(tensor))
        assert isinstance(tensor, StandIn)
        if tensor.recorder is not self:
            self.refuse("uses a tensor that an earlier call left behind")
        memory = tensor.memory
        if tensor.example is memory.owner:
            tensor.value = memory.contents
        elif tensor.value is None or tensor.writes != memory.writes:
            if tensor.dtype != memory.owner.dtype:
                self.refuse("changes a tensor in place that is also viewed as another type")
            positions = self._constant(positions_in(tensor.example, memory.owner))
            entries = self._record(aten.reshape.default, [memory.contents, [-1]], memory.owner.reshape(-1))
            tensor.value = self._record(aten.index.Tensor, [entries, [positions]], tensor.example)
        tensor.writes = memory.writes
        assert tensor.value is not None
        return tensor.value

    def _constant(self, tensor: Tensor) -> Value:
        if tensor.layout != torch.strided:
            return Value(tuple(tensor.shape), tensor.dtype, snapshot(tensor))
        numbers = bytes_of(tensor)
        alike = self.constants.setdefault((tensor.shape, tensor.dtype, zlib.crc32(numbers.data)), [])
        for value in alike:
            if value.constant is not None and np.array_equal(bytes_of(value.constant), numbers):
                return value
        alike.append(Value(tuple(tensor.shape), tensor.dtype, snapshot(tensor)))
        return alike[-1]

    def _record(self, op: Any, args: Sequence[Any], example: Tensor) -> Value:
        return self._call(op, args, {}, [example])[0]

    def _call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], examples: Sequence[Any]) -> Any:
        """The results of a call, which is recorded unless an equal one has been."""
        parts = [[*item, "]"] if isinstance(item, list) else item for item in (*args, *kwargs.values())]
        key = op, *kwargs, *(item if isinstance(item, Value) else repr(item) for item in flat(parts))
        if key not in self.calls:
            results = [None if part is None else Value(tuple(part.shape), part.dtype) for part in examples]
            self.calls[key] = Call(str(op), args, kwargs, results, current_line())
        return self.calls[key].results

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, packet = kwargs or {}, op.overloadpacket
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.refuse("may draw random numbers")
        if op._schema.is_mutable:
            return self._mutate(op, args, kwargs)
        varies = packet not in _READ_ONLY_THE_SHAPE and any(map(is_varying, flat([*args, *kwargs.values()])))
        if varies:
            if (result := self._rewritten(packet, args, kwargs)) is not None:
                return result
            self._require_fixed_shapes(op, args, kwargs)
            self._note_failures(packet, args)
        if varies and packet in _CHECKS:
            self._call(op, *mapped(self.value, Tensor, args, kwargs), [])
            return None
        if packet is aten._efficientzerotensor:
            op = aten.zeros.default
        elif packet is aten.lift_fresh:
            op = aten.clone.default
        plain_args, plain_kwargs = mapped(example_of, Tensor, args, kwargs)
        result = op(*plain_args, **plain_kwargs)
        examples = list(flat([result]))
        if not all(part is None or (isinstance(part, Tensor) and part.layout == torch.strided) for part in examples):
            if varies:
                self.refuse("turns a tensor into a Python value, as `if`, `while` and `.item()` do, or makes it sparse")
            return result
        if packet in _UNINITIALISED:
            result.untyped_storage().fill_(0)
        values = self._values(op, args, kwargs, examples) if varies else [None] * len(examples)
        results = [
            part if part is None else self._result(args, part, v) for part, v in zip(examples, values, strict=True)
        ]
        if varies and packet in WITH_FACTORS:
            transposed, place = factorises_transpose(packet, *plain_args, **plain_kwargs), WITH_FACTORS[packet]
            with self:
                results[place : place + 2] = aten.linalg_lu_factor_ex(args[0].mT if transposed else args[0])[:2]
        return type(result)(results) if isinstance(result, list | tuple) else results[0]

    def _values(self, op: Any, args: Any, kwargs: dict[str, Any], examples: list[Any]) -> Any:
        packet = op.overloadpacket
        if packet is aten.as_strided:  # It speaks of memory, which a graph does not have; `value` looks it up.
            return [None]
        if packet in _COPIES or (packet is aten._to_copy and examples[0].dtype == args[0].dtype):
            return [self.value(args[0])]
        if packet is aten._to_copy:
            kwargs = {"dtype": examples[0].dtype}
        elif op in (aten.view.default, aten._unsafe_view.default):
            op = aten.reshape.default
        return self._call(op, *mapped(self.value, Tensor, args, kwargs), examples)

    def _result(self, args: Any, example: Tensor, value: Value | None) -> Tensor:
        source = args[0] if args and isinstance(args[0], Tensor) and args[0].layout == torch.strided else None
        if source is None or example.untyped_storage() is not example_of(source).untyped_storage():
            return self.stand_in(example, value)
        if not isinstance(source, StandIn):
            return self.stand_in(example, None, writable=False)
        return StandIn(self, example, source.memory, value)

    def _rewritten(self, packet: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operation that has a form which a graph can hold, or else None."""
        if packet is aten.equal and self.value(args[0]) is self.value(args[1]):
            return True
        if packet is aten._is_all_true:  # Torch's distributions check their arguments so, and raise if it is not.
            self._note_failures(packet, args)
            with self:
                aten._assert_async.msg(args[0].all(), "ValueError: a distribution's argument or value is out of range")
            return torch.tensor(True)
        if packet in (aten._conj, aten._neg_view):  # These views are lazy, so a copy must stand in for them.
            with self:
                result = args[0].conj_physical() if packet is aten._conj else -args[0]
            forbid_writes(args[0], result)
            return result
        if packet is aten.index_put and len(args[1]) == 1 and is_varying_mask(args[1][0]) and args[2].numel() == 1:
            with self:
                return masked_put(args[0], args[1][0], *args[2:])
        return None

    def _require_fixed_shapes(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if op.overloadpacket in (aten.index, aten.index_put):
            dynamic = any(map(is_varying_mask, args[1]))
        else:
            dynamic = torch.Tag.dynamic_output_shape in op.tags
        if dynamic:
            self.refuse("makes a tensor whose shape depends on numbers, as a mask does (`torch.where` does not)")

    def _note_failures(self, packet: Any, args: Any) -> None:
        indexes = packet in (aten.index, aten.index_select, aten.gather)
        if packet in _FAILURES and (not indexes or any(map(is_varying, flat(args[1:])))):
            self.fallible_lines[line := current_line()] = None
            if line == self.failing_line:
                self.failing_line = None
                raise _FAILURES[packet]("a trial failure")

    def _mutate(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Compute the operation out of place, and write its result to the memory of its target."""
        written = [item.name for item in op._schema.arguments if item.alias_info and item.alias_info.is_write]
        name = {"_index_put_impl_": "index_put"}.get(op.overloadpacket.__name__, op.overloadpacket.__name__)
        name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
        if written not in (["self"], ["out"]) or not hasattr(aten, name) or name in ("set", "resize", "resize_as"):
            self.refuse(f"calls {op}, which works in place")
        target = kwargs["out"] if written == ["out"] else args[0]
        reshapes = torch.Tag.inplace_view in op.tags
        if not isinstance(target, StandIn) or not (reshapes or (target.memory.writable and target.recorder is self)):
            self.refuse("changes a tensor in place that it did not make, or that it has indexed by a tensor")
        result: Any
        with self:
            if name in ("copy", "fill", "zero"):
                result = torch.as_tensor(args[1] if args[1:] else 0, dtype=target.dtype).expand(target.shape)
            else:
                options = {key: item for key, item in kwargs.items() if key != "out"}
                result = getattr(aten, name)(*args[: 4 if name == "index_put" else None], **options).to(target.dtype)
        if reshapes:
            target.example, target.value, target.writes = result.example, result.value, result.writes
            with no_dispatch():
                target.as_strided_(result.shape, result.stride(), result.storage_offset())
        elif result.shape != target.shape:
            self.refuse(f"calls {op}, which resizes a tensor")
        else:
            self._write(target, result)
        return target

    def _write(self, target: StandIn, source: Tensor) -> None:
        memory, owner = target.memory, target.memory.owner
        if memory.contents is not None or is_varying(source):
            if target.dtype != owner.dtype:
                self.refuse("changes a tensor in place that is also viewed as another type")
            value, positions = self.value(source), positions_in(target.example, owner).flatten()
            if torch.equal(positions, torch.arange(owner.numel())):
                contents = value
            else:
                old = self._record(
                    aten.reshape.default, [memory.contents or self._constant(owner), [-1]], owner.flatten()
                )
                new = self._record(aten.reshape.default, [value, [-1]], target.example.flatten())
                contents = self._record(
                    aten.index_put.default, [old, [self._constant(positions)], new], owner.flatten()
                )
            if contents.shape != tuple(owner.shape):
                contents = self._record(aten.reshape.default, [contents, list(owner.shape)], owner)
            memory.contents, memory.writes = contents, memory.writes + 1
            target.value, target.writes = value, memory.writes
        target.example.copy_(example_of(source).clone())


def _trace(function: Function, examples: Sequence[Tensor], recorder: _Recorder) -> Graph:
    inputs = [Value(tuple(example.shape), example.dtype) for example in examples]
    copies = [example.detach().clone(memory_format=torch.contiguous_format) for example in examples]
    arguments = [recorder.stand_in(copy, value, writable=False) for copy, value in zip(copies, inputs, strict=True)]
    try:
        with recorder, ScalarIndices(is_varying, forbid_writes):
            results = function(*arguments)
        outputs = [recorder.value(result) for result in results]
    except Exception as error:
        raise recorder.refusal or Uncapturable(f"capturing it raised {describe(error)}") from error
    finally:
        recorder.active = False
    if recorder.refusal is not None:
        raise recorder.refusal
    return Graph(inputs, list(recorder.calls.values()), outputs).pruned()


def capture(function: Function, examples: Sequence[Tensor], *, catches: bool = True) -> Graph:
    """The graph of `function` for inputs with the shapes and types of `examples`.

    Unless the function is known to have no `except` that `catches` a failed operation, it is tried with failures too.
    """
    with LOCK, plain_torch():
        graph = _trace(function, examples, recorder := _Recorder())
        for line in recorder.fallible_lines if catches else ():
            try:
                _trace(function, examples, _Recorder(failing_line=line))
            except Uncapturable:
                continue
            raise Uncapturable(f"{line} may fail, and the failure is caught by `except`")
    return graph
