"""Torch's products, solves and factorisations, in terms of a few routines."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..graph import aten
from .primitives import eliminate, orthogonalise, permutation, upper_factor
from .reductions import first_true


def _added(multiply: Any, x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return alpha * multiply(a, b) if beta == 0 else beta * x + alpha * multiply(a, b)


def sparse_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, where one of the two is a sparse constant."""
    if a.layout == torch.strided:
        return sparse_product(b.t(), a.t()).t()
    entries = a.to_sparse_coo().coalesce()
    (rows, columns), weights = entries.indices(), entries.values().reshape(-1, *[1] * (b.dim() - 1))
    return b.new_zeros(a.shape[0], *b.shape[1:]).index_add(0, rows, weights * b[columns])


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype).expand(*like.shape[:-2], -1, -1)


def _info(bad_pivots: Tensor) -> Tensor:
    """LAPACK's report: 0, or the number of the first bad pivot."""
    return torch.where(bad_pivots.any(-1), first_true(bad_pivots) + 1, 0)


def _require(holds: Tensor, message: str) -> None:
    aten._assert_async.msg(holds.all(), f"LinAlgError: {message}")


def _check_errors(info: Tensor, name: str, is_matrix: bool = True) -> list[Tensor]:
    _require(info == 0, f"{name}: the matrix is {'not positive definite' if 'cholesky' in name else 'singular'}")
    return []


def _checked(name: str, check_errors: bool, *results: Tensor) -> Sequence[Tensor]:
    if check_errors:
        _check_errors(results[-1], name)
    return results


def _cholesky(a: Tensor, upper: bool = False, check_errors: bool = False) -> Sequence[Tensor]:
    factor = upper_factor(a if upper else a.mT)
    info = _info(~(factor.diagonal(0, -2, -1) > 0))
    return _checked("linalg.cholesky", check_errors, factor if upper else factor.mT, info)


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    factor = factor if upper else factor.mT
    return torch.linalg.solve_triangular(factor, torch.linalg.solve_triangular(factor.mT, b, upper=False), upper=True)


def _lu(a: Tensor, pivot: bool = True, check_errors: bool = False) -> Any:
    if a.shape[-1] != a.shape[-2] or not pivot:
        return NotImplemented
    factors, pivots = eliminate(a).split(a.shape[-1], -2)
    info = _info(factors.diagonal(0, -2, -1) == 0)
    return _checked("linalg.lu_factor", check_errors, factors, pivots.squeeze(-2).int(), info)


def _lu_solve(factors: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return _lu_solve(factors, pivots, b.mT, adjoint=not adjoint).mT
    solve = torch.linalg.solve_triangular
    b = b.expand(*torch.broadcast_shapes(factors.shape[:-2], b.shape[:-2]), -1, -1)
    order = permutation(pivots)[..., None].expand_as(b)
    if adjoint:
        unordered = solve(factors.mT, solve(factors.mT, b, upper=False), upper=True, unitriangular=True)
        return torch.zeros_like(b).scatter(-2, order, unordered)
    return solve(factors, solve(factors, b.gather(-2, order), upper=False, unitriangular=True), upper=True)


def _solve(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> Sequence[Tensor]:
    factors, pivots, info = _lu(a)
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    solution = _lu_solve(factors, pivots, b[..., None] if is_vector else b, left)
    return _checked("linalg.solve", check_errors, solution, factors, pivots, info)


def _inverse(a: Tensor, check_errors: bool = False) -> Sequence[Tensor]:
    factors, pivots, info = _lu(a)
    return _checked("linalg.inv", check_errors, _lu_solve(factors, pivots, _identity(a)), info)


def _determinant(a: Tensor, logarithm: bool) -> Sequence[Tensor]:
    factors, pivots, _ = _lu(a)
    signs = torch.where(pivots == torch.arange(1, a.shape[-1] + 1), 1, -1)
    diagonal = factors.diagonal(0, -2, -1) * signs
    values = [diagonal.sign().prod(-1), diagonal.abs().log().sum(-1)] if logarithm else [diagonal.prod(-1)]
    return *values, factors, pivots


def _qr(a: Tensor, mode: str = "reduced") -> Sequence[Tensor]:
    """Householder's reflections, with LAPACK's signs."""
    (m, n), q = a.shape[-2:], _identity(a.mT)
    for k in range(min(m - 1, n)):
        head, below = a[..., k : k + 1, k : k + 1], torch.where(torch.arange(m)[:, None] > k, a[..., k : k + 1], 0)
        tail = below.square().sum(-2, keepdim=True)
        diagonal = -(head.square() + tail).sqrt().copysign(head)
        normal = torch.where(tail == 0, 0, below / (head - diagonal) + (torch.arange(m)[:, None] == k))
        scaled = torch.where(tail == 0, 0, normal * (diagonal - head) / diagonal)
        a, q = a - scaled @ (normal.mT @ a), q - (q @ normal) @ scaled.mT
    rank = m if mode == "complete" else min(m, n)
    return q[..., :rank], a[..., :rank, :].triu()


def _rotated(a: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """An orthogonal matrix V such that the rows of V·a are orthogonal, and those rows times a power of two."""
    _require(a.isfinite(), f"{name}: the matrix holds NaN or infinity")
    scale = a.abs().amax((-2, -1), keepdim=True).clamp_min(torch.finfo(a.dtype).tiny).log2().floor().exp2()
    rows = orthogonalise(torch.cat([a / scale, _identity(a.mT)], -1), a.shape[-1])
    return rows[..., a.shape[-1] :], rows[..., : a.shape[-1]]


def _eigh(a: Tensor, uplo: str = "L", compute_v: bool = True) -> Sequence[Tensor]:
    """After a shift that makes the matrix positive definite, its singular vectors are its eigenvectors."""
    a = a if uplo == "L" else a.mT
    a = a.tril() + a.tril(-1).mT
    shift = 1.5 * a.abs().sum(-1, keepdim=True).amax(-2, keepdim=True)
    vectors = _rotated(a + shift * _identity(a), "linalg.eigh")[0]
    values, order = ((vectors @ a) * vectors).sum(-1).sort()
    return values, vectors.gather(-2, order[..., None].expand_as(a)).mT


def _svd(a: Tensor, full_matrices: bool = False, compute_uv: bool = True, driver: None = None) -> Sequence[Tensor]:
    if a.shape[-2] > a.shape[-1]:
        left, values, right = _svd(a.mT, full_matrices, compute_uv)
        return right.mT, values, left.mT
    left, rows = _rotated(a, "linalg.svd")
    order = rows.norm(dim=-1).argsort(descending=True)[..., None]
    left, rows = left.gather(-2, order.expand_as(left)), rows.gather(-2, order.expand_as(rows))
    right, triangle = _qr(rows.mT, "complete" if full_matrices else "reduced")  # This completes a basis at any rank.
    left = left * torch.where(triangle.diagonal(0, -2, -1) < 0, -1, 1)[..., None]
    values = (left @ a).norm(dim=-1).sort(descending=True).values
    return left.mT, values, right.mT


def _unpacked(factors: Tensor, pivots: Tensor, *_: bool) -> Any:
    if factors.shape[-1] != factors.shape[-2]:
        return NotImplemented
    exchange = permutation(pivots)[..., None, :] == torch.arange(factors.shape[-1])[:, None]
    return exchange, factors.tril(-1) + _identity(factors), factors.triu()


def _plu(a: Tensor, pivot: bool = True) -> Any:
    return NotImplemented if (found := _lu(a, pivot)) is NotImplemented else _unpacked(*found[:2])


def _triangular_solve(b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False) -> Any:
    solution = torch.linalg.solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unit)
    return solution, a.expand(*solution.shape[:-2], -1, -1)


def _pseudoinverse(a: Tensor, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False) -> Any:
    if hermitian or (atol is not None and rtol is None):
        return NotImplemented
    left, values, right = _svd(a)
    relative = torch.finfo(a.dtype).eps * max(a.shape[-2:]) if rtol is None else rtol[..., None]
    cutoff = (relative * values[..., :1]).clamp_min(0 if atol is None else atol[..., None])
    return right.mT @ (torch.where(values > cutoff, 1 / values, 0)[..., None] * left.mT)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "addmm": partial(_added, torch.mm),
    "addmv": partial(_added, torch.mv),
    "baddbmm": partial(_added, torch.bmm),
    "addr": partial(_added, torch.outer),
    "_sparse_addmm": partial(_added, torch.mm),
    "_linalg_check_errors": _check_errors,
    "linalg_cholesky_ex": _cholesky,
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": lambda factor, upper=False: _cholesky_solve(_identity(factor), factor, upper),
    "linalg_lu_factor_ex": _lu,
    "linalg_lu_solve": _lu_solve,
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": _inverse,
    "_linalg_det": partial(_determinant, logarithm=False),
    "_linalg_slogdet": partial(_determinant, logarithm=True),
    "linalg_qr": _qr,
    "_linalg_eigh": _eigh,
    "_linalg_svd": _svd,
    "lu_unpack": _unpacked,
    "linalg_lu": _plu,
    "triangular_solve": _triangular_solve,
    "linalg_pinv": _pseudoinverse,
}
