"""Code that a graph cannot hold as torch runs it, in forms that it can."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .graph import aten

WITH_FACTORS = {aten._linalg_det: 1, aten._linalg_slogdet: 2, aten._linalg_solve_ex: 1}
"""Operations that also hand an LU factorisation to autograd, with its place among their results."""


def factorises_transpose(packet: Any, matrix: Tensor, *others: Any, **options: Any) -> bool:
    """Whether that factorisation is of the transpose. Torch decides by the matrix's strides, which no graph keeps."""
    probe = torch.empty_like(matrix) if matrix.is_contiguous() else torch.empty_like(matrix.mT.contiguous()).mT
    probe.copy_(torch.ones(matrix.shape[-2:]).triu())
    return bool(packet(probe, *others, **options)[WITH_FACTORS[packet]].tril(-1).any())


def masked_put(target: Tensor, mask: Tensor, number: Tensor, accumulate: bool = False) -> Tensor:
    """`target[mask] = number`, without counting the mask's entries."""
    mask, number = mask.reshape(mask.shape + (1,) * (target.dim() - mask.dim())), number.reshape(())
    return torch.where(mask, target + number if accumulate else number, target)


class ScalarIndices(TorchFunctionMode):
    """Inside this mode, `weights[t]` does not turn the tensor t into a Python number, if t `varies`.

    The result is a copy where torch gives a view, so `note_copy` is told of both.
    """

    def __init__(self, varies: Callable[[Tensor], bool], note_copy: Callable[..., None] = lambda *_: None) -> None:
        super().__init__()
        self._varies, self._note_copy = varies, note_copy

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (Tensor.__getitem__, Tensor.__setitem__):
            return func(*args, **(kwargs or {}))
        x, index, *value = args
        parts = list(index) if isinstance(index, tuple) else [index]
        place = next((i for i, part in enumerate(parts) if self._is_varying_scalar(part)), None)
        if place is None:
            return func(*args)
        from_the_end = any(part is Ellipsis for part in parts[:place])
        axis = x.dim() - _axes(parts[place:]) if from_the_end else _axes(parts[:place])
        where = (*[slice(None)] * axis, parts[place].long()[None])
        slab, parts[place] = x[where], 0
        result = self.__torch_function__(func, types, (slab, tuple(parts), *value))
        if value:
            x[where] = slab
        else:
            self._note_copy(x, slab)
        return result

    def _is_varying_scalar(self, part: Any) -> bool:
        whole = isinstance(part, Tensor) and part.dtype in (torch.int64, torch.int32)
        return whole and part.dim() == 0 and self._varies(part)


def _axes(parts: list[Any]) -> int:
    """The axes of a tensor that these parts of an index use up."""

    def used(part: Any) -> int:
        if part is None or part is Ellipsis or isinstance(part, int | slice):
            return int(type(part) in (int, slice))
        return index.dim() if (index := torch.as_tensor(part)).dtype == torch.bool else 1

    return sum(map(used, parts))
