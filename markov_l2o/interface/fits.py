"""What the linearised residuals say about a fit: how far its minimum is, and how well it is determined."""

from typing import Any

import torch
from torch import Tensor

from ..utils.symmetric import Factorised

_RIDGE = 500
"""Units of rounding that are added to the diagonal of JᵀJ, relatively, so that dependent columns do no harm."""

_ROUNDING = 500
"""Residuals are known only to so many units of rounding in the parameters' contributions to them."""

_UNDETERMINED = 100
"""A parameter is not determined if the ridge holds its variance down to within this factor."""


def free_part(oracle: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient and JᵀJ, with zeros for the parameters that a bound holds, and which parameters are free."""
    matrix, gradient = oracle.gauss_newton(x), oracle.gradient(x)
    if oracle.problem.penalty is None:
        return gradient, matrix, torch.ones_like(x, dtype=torch.bool)
    free = (oracle.subgradient(x) != 0) | (gradient == 0)
    return gradient * free, matrix * (free[:, None] & free), free


def size_of_terms(matrix: Tensor, x: Tensor) -> Tensor:
    """Σ (‖Jᵢ‖·xᵢ)²: the squared size of the numbers whose differences the residuals are."""
    return (matrix.diagonal() * x * x).sum()


def _ridge(matrix: Tensor) -> Tensor:
    diagonal = matrix.diagonal()
    return torch.where(diagonal > 0, _RIDGE * torch.finfo(matrix.dtype).eps * diagonal, 1.0)


def _degrees_of_freedom(oracle: Any, x: Tensor) -> Tensor:
    count = oracle.problem.squares.count
    return x.new_zeros(()) + (oracle.problem.residual_count if count is None else count(oracle.theta)) - len(x)


def distance(oracle: Any, x: Tensor, tolerance: float) -> Tensor:
    """The length of the Gauss-Newton step in standard errors, which no change of units affects.

    It is Bates and Watts' relative offset (Technometrics 23, 1981): the part of the residuals that the Jacobian can
    explain, over their scatter. Unlike the gradient, it stays large on a plateau, where a column of the Jacobian is
    tiny but still points along the residuals. A column that has vanished altogether makes it infinite, unless the
    residuals have too, or a parameter is at a bound, such as an amplitude of zero.
    """
    gradient, matrix, free = free_part(oracle, x)
    explained = Factorised(matrix, _ridge(matrix)).inverse_form(gradient)
    rounding = (_ROUNDING * torch.finfo(x.dtype).eps) ** 2 * size_of_terms(oracle.gauss_newton(x), x)
    scatter = 2 * oracle.loss(x) / _degrees_of_freedom(oracle, x).clamp_min(1)
    is_blind = (matrix.diagonal() < torch.finfo(x.dtype).tiny).any() & free.all() & (scatter > rounding)
    ratio = torch.where(explained == 0, 0.0, explained / (scatter + rounding / tolerance**2))
    return torch.where(is_blind, torch.inf, ratio.sqrt())


def covariance(oracle: Any, x: Tensor) -> Tensor:
    """(JᵀJ)⁻¹ times the residuals' variance, as in SciPy's `curve_fit`. It is infinite for undetermined parameters."""
    squares = oracle.problem.squares
    matrix = oracle.information(x) if squares.terms.is_robust else oracle.gauss_newton(x)
    inverse = Factorised(matrix, ridge := _ridge(matrix)).solve(torch.eye(len(x), dtype=x.dtype))
    determined = inverse.diagonal() * ridge * _UNDETERMINED < 1
    if not squares.absolute_sigma:
        spare = _degrees_of_freedom(oracle, x)
        inverse, determined = inverse * (2 * oracle.loss(x) / spare), determined & (spare > 0)
    return torch.where(determined[:, None] & determined, inverse, torch.inf)
