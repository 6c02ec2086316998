"""The limited memory of BFGS, in compact form (Byrd, Nocedal and Schnabel, 1994)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

LARGE_DIMENSION = 1024
"""Above it, a long memory no longer fits the cache, and costs more time than its steps save."""


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Along the last axis. In a batch, this is faster than `@`."""
    return (a * b).sum(-1)


class Secants(NamedTuple):
    """Steps s and changes of the gradient y, oldest first. `inverse` inverts the upper triangle of S·Yᵀ."""

    s: Tensor
    y: Tensor
    sy: Tensor
    inverse: Tensor

    @classmethod
    def empty(cls, size: int, x: Tensor) -> "Secants":
        pairs = x.new_zeros(size, len(x))
        return cls(pairs, pairs, x.new_zeros(size), x.new_zeros(size, size))

    def pushed(self, s: Tensor, y: Tensor, usable: Tensor) -> "Secants":
        """Drop the oldest pair and add a finite new one, which has no effect unless it is `usable`."""
        sy = dot(s, y)
        weight, kept = torch.where(usable, 1 / sy, 0.0), self.inverse[1:, 1:]
        column = torch.cat([-weight * dot(kept, y @ self.s[1:].T), weight[None]])
        inverse = torch.cat([torch.nn.functional.pad(kept, (0, 0, 0, 1)), column[:, None]], 1)
        s, y, sy = (torch.cat([old[1:], new[None]]) for old, new in ((self.s, s), (self.y, y), (self.sy, sy)))
        return Secants(s, y, sy, inverse)

    def solve(self, gradient: Tensor, initial: Callable[[Tensor], Tensor]) -> Tensor:
        """H·gradient, where H is the matrix that `initial` multiplies by, after a BFGS update by each pair."""
        a = dot(self.inverse, gradient @ self.s.T)
        r = initial(gradient - a @ self.y)
        return r + dot(self.inverse.T, self.sy * a - r @ self.y.T) @ self.s
