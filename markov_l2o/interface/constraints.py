"""Linear constraints, and the checks of what an algorithm claims about them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import scipy.sparse
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..utils import trees
from ..utils.errors import MistakeError
from .instances import Theta, as_tensor

EXACT = 1e-9
"""A proof must be exact for a matrix whose rows differ from A's by at most this share of their largest entries."""

NEARBY, FAR = 1e3, 1e12
"""For A itself, a proof of infeasibility must exclude all points up to `NEARBY` times the size of the last iterate.
Along a ray, the loss must still fall at the distance `FAR`."""


class System(NamedTuple):
    """lower ≤ matrix·x ≤ upper, for one instance and a flat x."""

    matrix: Tensor
    lower: Tensor
    upper: Tensor


@dataclass(frozen=True, eq=False)
class Linear:
    """The constraints lower ≤ matrix·x ≤ upper of a class of problems, as `linear` makes them."""

    matrix: Any
    lower: Any
    upper: Any

    def at(self, theta: Theta, size: int, dtype: torch.dtype) -> System:
        """The constraints of one instance, on an x with `size` entries."""

        def value(given: Any) -> Tensor:
            if isinstance(given, str) and given not in theta:
                raise MistakeError(f"the constraints read θ[{given!r}], but θ has the keys {list(theta)}")
            numbers = theta[given] if isinstance(given, str) else given(theta) if callable(given) else given
            return trees.real(numbers, "a part of the constraints").to(dtype)

        matrix, lower, upper = value(self.matrix), value(self.lower), value(self.upper)
        matrix = matrix * torch.eye(size, dtype=dtype) if not matrix.dim() else torch.atleast_2d(matrix)
        if matrix.dim() > 2 or matrix.shape[1] != size or not {lower.numel(), upper.numel()} <= {1, len(matrix)}:
            shapes = ", ".join(str(tuple(part.shape)) for part in (matrix, lower, upper))
            raise MistakeError(
                f"A must have a column for each of the {size} entries of x, and each limit one number or one for "
                f"each row of A, but their shapes are {shapes}"
            )
        return System(matrix, lower.reshape(-1).expand(len(matrix)), upper.reshape(-1).expand(len(matrix)))


Part = ArrayLike | Tensor | str | Callable[[Theta], Any]
"""A or a limit: numbers, the key of θ that holds them, or a function of θ."""


def linear(A: Part, lower: Part = -math.inf, upper: Part = math.inf) -> Linear:
    """The constraints lower ≤ A·x ≤ upper, where x is flattened.

    Each of the three is a number, an array, a key of θ or a function of θ. A number for A stands for that multiple of
    the identity. Equal limits make an equality, and an infinite limit leaves that side open.
    """

    def kept(given: Any, name: str) -> Any:
        if isinstance(given, str) or callable(given):
            return given
        if isinstance(given, Tensor) and given.layout != torch.strided:
            given = given.to_dense()
        return as_tensor(given.toarray() if scipy.sparse.issparse(given) else given, name).double()

    return Linear(kept(A, "A"), kept(lower, "lower"), kept(upper, "upper"))


def kkt_residual(system: System, gradient: Tensor, x: Tensor, dual: Tensor) -> Tensor:
    """The largest entry of ∇f + Aᵀy, and of Ax − Π(Ax + y), where Π projects onto the limits.

    The second is at least a row's violation. It is small only if y has the right sign and vanishes on slack rows.
    """
    values = system.matrix @ x
    primal = torch.minimum(torch.maximum(dual, system.lower - values), system.upper - values)
    return torch.maximum(primal.abs().max(), (gradient + dual @ system.matrix).abs().max())


def signed(system: System, weights: Tensor) -> Tensor:
    """The weights on the rows, less those that lean on an open side."""
    return torch.where(torch.where(weights > 0, system.upper, system.lower).abs() < math.inf, weights, 0.0)


def proves_infeasible(system: System, x: Tensor, weights: Tensor, tolerance: float) -> Tensor:
    """Farkas' lemma: if Aᵀv = 0 and Σ vᵢ·(upper or lower, by vᵢ's sign) < 0, no x meets the constraints.

    The sum must be low enough to exclude points that miss each row by the `tolerance`, too.
    """
    v = signed(system, weights)
    support = (v * torch.where(v > 0, system.upper, system.lower).nan_to_num(0, 0, 0)).sum()
    gap, left = -support - tolerance * v.abs().sum(), (v @ system.matrix).abs()
    is_exact = left.max() <= EXACT * (v.abs() * system.matrix.abs().amax(1)).max()
    return is_exact & (gap > NEARBY * (1 + x.abs().max()) * left.sum())


def proves_unbounded(
    system: System, gradient: Callable[[Tensor], Tensor], x: Tensor, ray: Tensor, tolerance: float
) -> Tensor:
    """Whether x is feasible, no row ends the ray from it, and the loss falls along the ray both here and far away."""
    ray, sizes = (ray / ray.abs().max()).nan_to_num(0), system.matrix.abs().amax(1)
    values, along = system.matrix @ x, system.matrix @ ray
    slack = tolerance + EXACT * sizes * x.abs().max()
    is_feasible = ((values >= system.lower - slack) & (values <= system.upper + slack)).all()
    is_open = (signed(system, along).abs() <= EXACT * sizes).all()
    slope, far_slope = gradient(x) @ ray, gradient(x + FAR * ray) @ ray
    return is_feasible & is_open & (slope < -tolerance * ray.abs().sum()) & (far_slope < slope / 2)
