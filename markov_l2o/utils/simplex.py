"""The one step of projecting onto a simplex that takes a search. It is an operation of its own, with C of its own."""

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("markov_l2o", "FRAGMENT")


def _by_sorting(x: Tensor) -> Tensor:
    means = (x.sort(descending=True).values.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1, device=x.device)
    return means.amax(-1, keepdim=True)


_LIBRARY.impl(_LIBRARY.define("simplex_level(Tensor x) -> Tensor"), _by_sorting, "CompositeExplicitAutograd")
torch.library.register_vmap(
    "markov_l2o::simplex_level", lambda _, axes, x: (torch.ops.markov_l2o.simplex_level(x.movedim(axes[0], 0)), 0)
)


def level(x: Tensor) -> Tensor:
    """The t at which Σ max(xᵢ − t, 0) = 1, along the last axis.

    Where a gradient is wanted, t is worked out again from the entries that the search found to be above it.
    """
    found = torch.ops.markov_l2o.simplex_level(x.detach())
    if not x.requires_grad:
        return found
    inside = x > found
    return (x.where(inside, 0.0).sum(-1, keepdim=True) - 1) / inside.to(x.dtype).sum(-1, keepdim=True)
