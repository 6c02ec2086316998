"""Prior problems with their solutions, on which an algorithm measures such things as the class's curvature."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from .instances import Theta

MOST_FOR_CURVATURE = 32
"""Problems that a curvature is averaged over. More hardly change a preconditioner."""
_MOST_HESSIAN_NUMBERS = 2**23
"""The Hessians that are averaged hold at most so many numbers together, or are just two."""


@dataclass(frozen=True, eq=False)
class Examples:
    """Prior problems, as `Algorithm.calibrate` sees them.

    `start` and `end` have one row for each problem: its x_0, and where the algorithm as it stands stopped.
    `gradients(points)` maps points of shape (problems, k, d) to the gradients there, for the first so many problems.
    `theta` holds the problems, and `solved` tells whose runs met the stopping rule. If the class `has_several_minima`,
    `end` is the best point that a search from many starts found.
    """

    start: Tensor
    end: Tensor
    gradients: Callable[[Tensor], Tensor]
    theta: Theta = field(default_factory=dict)
    solved: Tensor = field(default_factory=lambda: torch.tensor(True))
    has_several_minima: bool = False

    def hessian_products(self, directions: Tensor) -> Tensor:
        """The Hessian at `end` times directions of shape (problems, k, d), from differences of gradients.

        Each problem's products are scaled to the median size, so that none outweighs the others in a mean. Problems
        whose products are not finite are left out.
        """
        start, end = self.start[: len(directions), None], self.end[: len(directions), None]
        size = (end - start).square().mean().sqrt() + 1e-3 * end.square().mean().sqrt()
        h = torch.finfo(end.dtype).eps ** (1 / 4) * (size if size > 0 else 1.0)
        responses = (self.gradients(end + h * directions) - self.gradients(end)) / h
        norms = responses.flatten(1).norm(dim=1)
        usable = norms.isfinite() & (norms > 0)
        if not usable.any():
            return directions
        return responses[usable] * (norms[usable].median() / norms[usable])[:, None, None]

    @cached_property
    def spectrum(self) -> tuple[Tensor, Tensor]:
        """The absolute eigenvalues of the mean Hessian, and its eigenvectors as columns."""
        n, d = self.end.shape
        count = min(n, MOST_FOR_CURVATURE, max(2, _MOST_HESSIAN_NUMBERS // d**2))
        hessian = self.hessian_products(torch.eye(d, dtype=self.end.dtype).expand(count, d, d)).mean(0)
        values, vectors = torch.linalg.eigh((hessian + hessian.T) / 2)
        return values.abs(), vectors
