"""What torch.func's transforms, such as `vmap` and `grad`, have done to a tensor.

The public `torch.func.debug_unwrap` needs torch 2.7, so a private module of torch is asked.
"""

import torch
from torch import Tensor

_WRAPPERS = torch._C._functorch


def is_transformed(x: Tensor) -> bool:
    """Whether x belongs to one of the transforms."""
    return _WRAPPERS.is_functorch_wrapped_tensor(x)


def mapped_count(x: Tensor) -> int:
    """How many tensors x stands for: more than one inside `torch.vmap`."""
    whole = x
    while is_transformed(whole):
        whole = _WRAPPERS.get_unwrapped(whole)
    return whole.numel() // max(x.numel(), 1)
