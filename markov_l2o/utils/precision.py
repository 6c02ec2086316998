"""Letting users' code mix precisions and devices."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")

_TOWARDS_THE_HOST = {getattr(torch.Tensor, name) for name in ("cpu", "to", "detach", "numpy", "tolist", "__array__")}
"""These leave a tensor on the device where they put it, so that `x.cpu().numpy()` works. Any other moves it back."""


class Promote(TorchFunctionMode):
    """Inside this mode, tensors that code closes over or creates act as if they had the run's dtype and device."""

    def __init__(self, dtype: torch.dtype, device: torch.device = CPU) -> None:
        super().__init__()
        self.dtype, self.device = dtype, device

    def _convert(self, value: Any, device: torch.device | None) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._convert(part, device) for part in value)
        if not isinstance(value, torch.Tensor):
            return value
        value = value.clone() if value.is_inference() else value  # Autograd cannot save one.
        return value.to(device=device, dtype=self.dtype if value.is_floating_point() else None)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        device = None if func in _TOWARDS_THE_HOST else self.device
        options = {name: self._convert(value, device) for name, value in (kwargs or {}).items()}
        return self._convert(func(*self._convert(args, device), **options), device)
