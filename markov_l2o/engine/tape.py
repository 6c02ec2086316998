"""Replaying a graph for a whole batch in torch.

`vmap` costs far more than the arithmetic of a small batch. A tape records the plain operations that it issues for one
size of batch, drops the repeated, constant and unused ones, and replays the rest. Only functions that read no numbers,
such as graphs, are given to it, so a tape is the same program for all inputs.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.isolation import LOCK
from .capture import Function, Mode

_PRODUCTS = {"mm", "bmm", "mv", "addmm", "baddbmm"}
_POINTWISE = {"abs", "add", "div", "lerp", "maximum", "minimum", "mul", "neg", "pow", "sign", "sqrt", "sub", "where"}
_FACTORIES = {"ones_like", "zeros_like", "full_like", "new_ones", "new_zeros", "new_full"}


class Operation(NamedTuple):
    """One recorded call. `inputs` and `outputs` are the tensors among its arguments and in its result."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any
    inputs: list[Tensor]
    outputs: list[Tensor]


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    parts = (part for value in values for part in (value if isinstance(value, list | tuple) else (value,)))
    return [part for part in parts if isinstance(part, Tensor)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


class _TapeRecorder(Mode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        self.operations.append(
            Operation(op, args, kwargs, result, _tensors([*args, *kwargs.values()]), _tensors([result]))
        )
        return result


class Batched:
    """`function` mapped over the first axis of its inputs, from a tape for each size of batch."""

    def __init__(self, function: Function) -> None:
        self._mapped = torch.vmap(function)
        self._tapes: dict[int, Function] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        inputs, size = tuple(tensor.contiguous() for tensor in inputs), len(inputs[0])
        if size not in self._tapes:
            with LOCK:
                self._tapes[size] = record(self._mapped, inputs) or self._mapped
        with torch.inference_mode():
            return self._tapes[size](*inputs)


def record(function: Function, inputs: Sequence[Tensor]) -> Function | None:
    """A tape of `function`, unless it draws random numbers, reads a number or changes an input."""
    # Inputs that happen to share memory in this call need not do so in the next, and so each gets its own.
    inputs = [torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor) for tensor in inputs]
    with _TapeRecorder() as recorder:
        outputs = function(*inputs)
    return _Compiler(recorder.operations, inputs).tape(outputs)


class _Line(NamedTuple):
    operation: Operation
    target: str
    arguments: list[str]
    reads: list[str]
    writes: list[str]
    needed: bool


class _Compiler:
    """Writes a recording as Python source. Variables are named v0, v1, …, and everything constant c0, c1, …."""

    def __init__(self, operations: list[Operation], inputs: Sequence[Tensor]) -> None:
        self.counter = itertools.count()
        self.constants: dict[str, Any] = {}
        self.constant_names: dict[Any, str] = {}
        self.variables = {id(tensor): f"v{next(self.counter)}" for tensor in inputs}
        self.parameters = list(self.variables.values())
        self.views: dict[Any, str] = {}
        self.roots: dict[str, str] = {}
        self.buffers: dict[str, Any] = {}
        self.lines: list[_Line] = []
        self.calls: dict[str, list[str]] = {}
        self.mutated = {_storage(t) for o in operations if o.op._schema.is_mutable for t in o.outputs or o.inputs}
        made = {_storage(t) for o in operations if not (o.op.is_view or o.op._schema.is_mutable) for t in o.outputs}
        self.tapeable = self.mutated <= made
        for operation in operations:
            self._add(operation)

    def _name(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            return "[" + ", ".join(map(self._name, value)) + "]"
        if value is None or type(value) in (int, bool):
            return repr(value)
        if id(value) in self.variables:
            return self.variables[id(value)]
        key = _view(value) if isinstance(value, Tensor) else repr(value) if type(value) is float else id(value)
        name = self.constant_names.setdefault(key, f"c{len(self.constant_names)}")
        self.constants[name] = value
        return name

    def _add(self, operation: Operation) -> None:
        op, args, kwargs, result, inputs, outputs = operation
        reads = [self.variables[id(t)] for t in inputs if id(t) in self.variables]
        pure = not any(_storage(t) in self.mutated for t in inputs + outputs)
        if torch.Tag.nondeterministic_seeded in op.tags or (reads and result is not None and not outputs):
            self.tapeable = False  # It draws random numbers, or hands a value to Python, which may branch on it.
        if pure and (not reads or op.overloadpacket.__name__ in _FACTORIES):
            return
        if pure and len(reads) == 1 and isinstance(result, Tensor) and (twin := self._twin(operation, reads[0])):
            self.variables[id(result)] = twin
            return
        arguments = [*map(self._name, args), *(f"{key}={self._name(value)}" for key, value in kwargs.items())]
        call = f"{self._name(op._op)}({', '.join(arguments)})"
        if not pure or call not in self.calls:
            writes = self.calls[call] = [f"v{next(self.counter)}" for _ in outputs]
            names = iter(writes)
            many = isinstance(result, list | tuple)
            target = (
                "".join(f"{'_' if part is None else next(names)}, " for part in result) if many else next(names, "_")
            )
            self.lines.append(_Line(operation, target, arguments, reads, writes, not pure or not outputs))
            name = op.overloadpacket.__name__
            if pure and name in _POINTWISE | _PRODUCTS:
                self.buffers[writes[0]] = _view(result)[1:]
            elif reads and (_is_view(op) or not pure):
                self.roots |= dict.fromkeys(writes, self.roots.get(reads[0], reads[0]))
        self.variables.update(zip(map(id, outputs), self.calls[call], strict=True))

    def _twin(self, operation: Operation, name: str) -> str | None:
        """A variable that already holds the result of an operation on the one variable `name`."""
        op, args, _, result, inputs, _ = operation
        variable = next(t for t in inputs if id(t) in self.variables)
        if _is_view(op):  # vmap reshapes back and forth around products.
            self.views.setdefault(_view(variable), name)
            return self.views.get(_view(result))
        if op.overloadpacket in (torch.ops.aten.pow, torch.ops.aten.mul) and _view(result)[1:] == _view(variable)[1:]:
            other = args[1] if args[0] is variable else args[0] if op.overloadpacket is torch.ops.aten.mul else 0
            factor = torch.as_tensor(other, dtype=torch.float64)
            return name if factor.is_cpu and (factor == 1).all() else None  # Autograd's x¹ and 1·x.
        return None

    def _source(self, line: _Line, needed: set[Any]) -> str:
        """The line as code. A pointwise result overwrites an input that nothing needs any more, which saves traffic."""
        op, name = line.operation.op, line.operation.op.overloadpacket.__name__
        if name in _POINTWISE and line.writes[0] in self.buffers:
            viewed = {self.roots[v] for v in line.reads if v in self.roots}
            for spare in (v for v in line.reads if v not in needed and v not in viewed):
                if self.buffers.get(spare) == self.buffers[line.writes[0]]:
                    function = self._name(getattr(torch, name))
                    return f"{line.target} = {function}({', '.join(line.arguments)}, out={spare})"
        return f"{line.target} = {self._name(op._op)}({', '.join(line.arguments)})"

    def tape(self, outputs: Sequence[Tensor]) -> Function | None:
        if not self.tapeable:
            return None
        body = [f"return {self._name(list(outputs))}"]
        live = {self.variables.get(id(tensor)) for tensor in outputs}
        needed = {self.roots.get(v, v) for v in live if v}
        for line in reversed(self.lines):
            if line.needed or live.intersection(line.writes):
                # Freeing each temporary at its last use lets the next operation reuse memory that is still in cache.
                body += [f"del {name}" for name in set(line.reads) - live]
                body.append(self._source(line, needed))
                live.update(line.reads)
                needed.update(self.roots.get(v, v) for v in line.reads)
        exec("\n    ".join([f"def replay({', '.join(self.parameters)}):", *reversed(body)]), self.constants)
        return self.constants.pop("replay")


def _is_view(op: Any) -> bool:
    return op.is_view or op is torch.ops.aten._unsafe_view.default


def _view(tensor: Tensor) -> tuple[Any, ...]:
    """Tensors with equal views are the same numbers in the same memory."""
    if tensor.layout != torch.strided:
        return (id(tensor),)
    flags = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return _storage(tensor), tensor.shape, tensor.stride(), tensor.storage_offset(), flags
