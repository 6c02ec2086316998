"""What has been done to a tensor: writes in place, and torch.func's transforms such as `vmap` and `grad`.

Torch's private names are asked, since the public `torch.func.debug_unwrap` needs torch 2.7.
"""

import torch
from torch import Tensor

_WRAPPERS = torch._C._functorch


def write_count(x: Tensor) -> int:
    """It rises with each write in place. Torch does not count those to a tensor of `inference_mode`."""
    return 0 if x.is_inference() else x._version


def is_transformed(x: Tensor) -> bool:
    """Whether x belongs to one of the transforms."""
    return _WRAPPERS.is_functorch_wrapped_tensor(x)


def mapped_count(x: Tensor) -> int:
    """How many tensors x stands for: more than one inside `torch.vmap`."""
    whole = x
    while is_transformed(whole):
        whole = _WRAPPERS.get_unwrapped(whole)
    return whole.numel() // max(x.numel(), 1)
