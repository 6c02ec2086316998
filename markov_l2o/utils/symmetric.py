"""Solving with a symmetric matrix that is positive semi-definite, in a way that never raises."""

import torch
from torch import Tensor

_UNROLLED = 8
"""Up to this size the factorisation is written out entry by entry, which compiles to far quicker code."""


class Factorised:
    """L·D·Lᵀ = matrix + diag(ridge). A matrix that is not positive definite gives NaN or infinity."""

    def __init__(self, matrix: Tensor, ridge: Tensor) -> None:
        self._size = n = len(ridge)
        if n > _UNROLLED:
            factor, info = torch.linalg.cholesky_ex(matrix + ridge.diag_embed())
            self._factor = torch.where(info == 0, factor, torch.nan)
            return
        rows = [list(row.unbind()) for row in matrix.unbind()]
        self._lower: dict[tuple[int, int], Tensor] = {}
        self._reciprocals: list[Tensor] = []
        for k in range(n):
            pivot = rows[k][k] + ridge[k]
            self._reciprocals.append(1 / pivot.clamp_min(0))
            for i in range(k + 1, n):
                self._lower[i, k] = rows[i][k] * self._reciprocals[k]
                for j in range(k + 1, i + 1):
                    rows[i][j] = rows[i][j] - self._lower[i, k] * rows[j][k]

    def _forward(self, b: Tensor) -> list[Tensor]:
        parts = list(b.unbind())
        for (i, k), entry in self._lower.items():
            parts[i] = parts[i] - entry * parts[k]
        return parts

    def solve(self, b: Tensor) -> Tensor:
        """For a vector, or for each column of a matrix."""
        if self._size > _UNROLLED:
            return torch.cholesky_solve(b.reshape(self._size, -1), self._factor).reshape(b.shape)
        parts = [part * reciprocal for part, reciprocal in zip(self._forward(b), self._reciprocals, strict=True)]
        for (i, k), entry in reversed(self._lower.items()):
            parts[k] = parts[k] - entry * parts[i]
        return torch.stack(parts)

    def inverse_form(self, b: Tensor) -> Tensor:
        """bᵀ·inverse·b."""
        if self._size > _UNROLLED:
            return torch.linalg.solve_triangular(self._factor, b[:, None], upper=False).square().sum()
        terms = [part * part * reciprocal for part, reciprocal in zip(self._forward(b), self._reciprocals, strict=True)]
        return sum(terms[1:], terms[0])
