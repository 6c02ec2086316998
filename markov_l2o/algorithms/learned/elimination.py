"""Eliminating x and the equalities from a class of quadratic programs, once for all its instances.

With the Hessian H, the equalities E·x = e and the other rows A, both x and the equalities' multipliers are linear in
the gradient, in e and in the multipliers y of A. What is left is a quadratic in y alone.
"""

import torch
from torch import Tensor

from ...interface.algorithm import Alpha
from ...interface.examples import Examples
from ...interface.oracle import Oracle
from ...interface.problem import Problem
from ...utils import trees
from ...utils.precision import Promote
from ..bases import DENSE_LIMIT

_MOST_ROWS = 4 * DENSE_LIMIT
"""The matrix of the quadratic in y is dense, and takes half a gigabyte for so many."""
_MATRICES_COMPARED, _HESSIANS_COMPARED, _SAME = 64, 8, 1e-9
"""So many examples must share A, and H to this relative error. An instance that does not is not solved wrongly, since
the stopping rule checks its own data. It fails, and the certificate counts it."""
_RANK = 1e-12
"""Directions whose singular values are below this share of the largest count as absent."""


def _shared_hessian(problem: Problem, examples: Examples) -> Tensor | None:
    """H, if the loss is quadratic and the examples all have the same one."""
    n, count = problem.dimension, min(len(examples.start), _HESSIANS_COMPARED)
    # A quadratic has the same differences at any length, and long ones round less.
    start = examples.start[:count, None]
    length = 2 ** (1e3 * (1 + start.abs().max() + examples.end.abs().median())).log2().ceil()
    here, moves = examples.gradients(start), (examples.end - examples.start)[:count, None].clamp(-length, length)
    hessian = ((examples.gradients(start[:1] + length * torch.eye(n)) - here[:1])[0] / length).double()
    probes = torch.cat([moves, length * torch.randn_like(moves), torch.randn_like(moves)], 1)
    error = examples.gradients(start + probes) - here - probes @ hessian.to(probes.dtype)
    size = here.norm(dim=2) + probes.norm(dim=2) * hessian.norm()
    is_same = (error.norm(dim=2) <= max(_SAME, 1e2 * torch.finfo(problem.dtype).eps) * size).all()
    return hessian if is_same else None


def reduction(problem: Problem, examples: Examples) -> Alpha:
    """The linear maps from the gradient, the equalities and the multipliers of the other rows to x and the dual.

    There are none unless the examples share one Hessian, which is positive definite along the equalities, and one A.
    """
    with Promote(problem.dtype):
        count = min(len(examples.start), _MATRICES_COMPARED)
        systems = [Oracle(problem, trees.take(examples.theta, i)).constraints for i in range(count)]
    matrix, is_shared = systems[0].matrix.double(), all(torch.equal(s.matrix, systems[0].matrix) for s in systems)
    if problem.dimension > DENSE_LIMIT or len(matrix) > _MOST_ROWS or not is_shared:
        return {}
    if (hessian := _shared_hessian(problem, examples)) is None:
        return {}
    return _maps(hessian, matrix, torch.stack([system.lower == system.upper for system in systems]).all(0))


def _maps(hessian: Tensor, matrix: Tensor, is_equality: Tensor) -> Alpha:
    n = len(hessian)
    equal, other = matrix[is_equality], matrix[~is_equality]
    lengths = equal.norm(dim=1).where(equal.any(1), 1.0)
    left, values, right = torch.linalg.svd(equal / lengths[:, None])
    rank = int((values > _RANK * values[:1].sum()).sum())
    lift, free = right[:rank].T / values[:rank] @ left[:, :rank].T / lengths, right[rank:].T  # E⁺, and E's null space.
    hessian = (hessian + hessian.T) / 2
    unit = (free.T @ hessian @ free).diagonal().rsqrt().nan_to_num(0, 0, 0)
    curvatures, directions = torch.linalg.eigh((free * unit).T @ hessian @ (free * unit))
    if (curvatures <= 1e2 * _RANK).any():
        return {}
    root = free * unit @ directions * curvatures.rsqrt()
    # x and the equalities' multipliers respond to a force f on x, and to the equalities' residual.
    response = -root @ root.T
    force = torch.cat([response, -(torch.eye(n) + response @ hessian) @ lift], 1)
    shift = (lift + response @ hessian @ lift).T
    coupling = other @ root
    scale = coupling.norm(dim=1)
    scale = 1 / scale.where(scale > 1e2 * _RANK * other.norm(dim=1) * root.norm(), 1.0)
    coupling = torch.nn.functional.pad(coupling * scale[:, None], (0, 0, 0, 1))  # The last row fills empty places.
    unmet = torch.diag(1 / lengths**2) @ (torch.eye(len(equal)) - equal @ lift) if rank < len(equal) else None
    return {
        "equalities": is_equality.nonzero()[:, 0],
        "others": (~is_equality).nonzero()[:, 0],
        "row_scale": scale,
        "from_gradient": force,
        "from_equalities": torch.cat([shift, -shift @ hessian @ lift], 1),
        "from_multipliers": scale[:, None] * other @ force,
        "coupling": coupling @ coupling.T,
    } | ({} if unmet is None else {"unmet": unmet.T})
