"""Tensors that stand in for a function's values while it is captured.

A stand-in has no memory of its own, so its numbers can be reached only through torch's dispatcher.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .graph import Value, mapped


class Recorder(Protocol):
    """What a stand-in needs of the capture that made it."""

    active: bool

    def refuse(self, reason: str) -> NoReturn: ...


@dataclass(eq=False)
class Memory:
    """What a tensor and its views share. `contents` is the value of `owner`, or None while that is constant."""

    owner: Tensor
    contents: Value | None
    writable: bool
    writes: int = 0


class StandIn(Tensor):
    """`example` holds the numbers of this one call. `value` is valid until there is another write to `memory`."""

    example: Tensor
    memory: Memory
    value: Value | None
    writes: int
    recorder: Recorder

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, recorder: Recorder, example: Tensor, memory: Memory, value: Value | None) -> Any:
        self = Tensor._make_wrapper_subclass(
            cls, example.shape, example.stride(), example.storage_offset(), dtype=example.dtype, device=example.device
        )
        self.recorder, self.example, self.memory = recorder, example, memory
        self.value, self.writes = value, memory.writes
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """A stand-in that outlived its capture, in a cache, acts as its example."""
        args, kwargs = mapped(example_of, Tensor, args, kwargs or {})
        return op(*args, **kwargs)

    def _read(self, how: Callable[[Tensor], Any]) -> Any:
        if self.memory.contents is not None and self.recorder.active:
            self.recorder.refuse("hands a tensor's numbers to NumPy or Python")
        with _disable_current_modes():
            return how(self.example)

    def numpy(self, *, force: bool = False) -> Any:
        return self._read(Tensor.numpy)

    def tolist(self) -> Any:
        return self._read(Tensor.tolist)

    def data_ptr(self) -> int:
        return self._read(Tensor.data_ptr)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<a tensor of shape {tuple(self.shape)}, being captured>" if is_varying(self) else self._read(repr)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read(lambda example: example.__reduce_ex__(protocol))

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, _: Tensor) -> None:
        self.recorder.refuse("assigns to a tensor's .data")


def example_of(tensor: Tensor) -> Tensor:
    """The numbers that the tensor has in the call that is being captured."""
    return tensor.example if isinstance(tensor, StandIn) else tensor


def is_varying(tensor: Tensor) -> bool:
    """Whether it depends on an input of the captured function."""
    return isinstance(tensor, StandIn) and tensor.memory.contents is not None


def snapshot(tensor: Tensor) -> Tensor:
    """A copy that stores no broadcast axis more than once."""
    if tensor.layout != torch.strided:
        return tensor.detach().clone()
    compact = tensor.detach()[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
    return compact.resolve_conj().clone().expand(tensor.shape)


def bytes_of(tensor: Tensor) -> NDArray[np.uint8]:
    """The tensor's numbers, by which equal constants are found."""
    numbers = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    return np.ascontiguousarray(numbers).reshape(-1).view(np.uint8)


def positions_in(tensor: Tensor, owner: Tensor) -> Tensor:
    """For each entry of the view `tensor`, its place in `owner.flatten()`."""
    table = torch.zeros(owner.untyped_storage().nbytes() // owner.itemsize, dtype=torch.int64)
    table.as_strided(owner.shape, owner.stride(), owner.storage_offset()).copy_(
        torch.arange(owner.numel()).reshape(owner.shape)
    )
    return table.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def forbid_writes(*tensors: Tensor) -> None:
    """For a copy that stands in for a view, and its source. A write to one would not reach the other."""
    for tensor in tensors:
        if isinstance(tensor, StandIn):
            tensor.memory.writable = False


def is_varying_mask(index: Any) -> bool:
    """Whether this index selects a number of entries that depends on an input."""
    return is_varying(index) and index.dtype in (torch.bool, torch.uint8)
