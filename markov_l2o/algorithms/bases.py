"""Bases in which a learned preconditioner is diagonal, and the curvature that prior problems show in each."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar

import numpy as np
import scipy.fft
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..interface.algorithm import Alpha
from ..interface.examples import MOST_FOR_CURVATURE, Examples
from ..interface.problem import Problem
from ..utils.errors import MistakeError
from .scales import coordinate_scales

DENSE_LIMIT = 2000
"""The largest dimension for a dense preconditioner. Its memory grows as d², and the time to fit it as d³."""

_MOST_PROBE_NUMBERS = 2**22
"""Measuring a curvature holds about ten arrays of this size."""
_MOST_EXAMPLE_NUMBERS = 2**17
"""Large problems average over their own many coordinates, and so need fewer examples."""
_PROBES = 4, 4, 4, 16
"""Random directions in each round of balancing. The early rounds need only be rough."""
_LEAST_CURVATURE, _FLAT = 1e4, 1e-8
"""Relative to the greatest curvature: the least that is kept, in units of rounding, and what counts as none."""


def require_dense(problem: Problem) -> None:
    """Raise if the problem is too large for a d × d matrix."""
    if (d := problem.dimension) > DENSE_LIMIT:
        raise MistakeError(
            f"a dense {d:,} × {d:,} matrix ({8e-9 * d * d:,.2f} GB each) is above the limit of {DENSE_LIMIT:,} "
            "dimensions; use a Diagonal() or Cosine() basis, or let ml.learn choose"
        )


@dataclass(frozen=True)
class Basis(ABC):
    """An orthonormal basis. Its entries of α are `curvature`, one number for each direction, and `calibrated`.

    A `scaled` one is orthonormal after each coordinate has been divided by its natural scale, the entry `scale`.
    """

    scaled: bool = False

    tensors: ClassVar[tuple[str, ...]] = ()
    """The entries of α that `rotated` and `unrotated` read."""

    def fits(self, problem: Problem) -> bool:
        """Whether x has a shape and a size that this basis can take."""
        return True

    @abstractmethod
    def rotated(self, alpha: Alpha, problem: Problem, vector: Tensor) -> Tensor:
        """The coordinates of a scaled `vector`, along its last axis."""

    @abstractmethod
    def unrotated(self, alpha: Alpha, problem: Problem, coefficients: Tensor) -> Tensor:
        """The inverse of `rotated`."""

    def coefficients(self, alpha: Alpha, problem: Problem, gradient: Tensor) -> Tensor:
        """The coordinates of a gradient."""
        return self.rotated(alpha, problem, gradient * alpha["scale"] if "scale" in alpha else gradient)

    def vector(self, alpha: Alpha, problem: Problem, coefficients: Tensor) -> Tensor:
        """The move with these coordinates. It is the transpose of `coefficients`."""
        move = self.unrotated(alpha, problem, coefficients)
        return move * alpha["scale"] if "scale" in alpha else move

    def uncalibrated(self, problem: Problem) -> Alpha:
        """The basis's entries of α before any problem has been seen."""
        return {"curvature": torch.ones(problem.dimension), "calibrated": torch.tensor(False)}

    def calibrate(self, problem: Problem, examples: Examples) -> Alpha:
        """The same entries, measured on prior problems."""
        if not self.scaled:
            return self._curvature(problem, examples)
        scale = coordinate_scales(problem, examples)
        start, end = examples.start / scale, examples.end / scale
        scaled = replace(examples, start=start, end=end, gradients=lambda u: scale * examples.gradients(scale * u))
        return self._curvature(problem, scaled) | {"scale": scale}

    def _curvature(self, problem: Problem, examples: Examples) -> Alpha:
        """The scaling that gives each row of the Hessian the same length (Ruiz, 2001), estimated from random signs."""
        count = min(len(examples.end), MOST_FOR_CURVATURE, max(4, _MOST_EXAMPLE_NUMBERS // problem.dimension))
        curvature = examples.end.new_ones(problem.dimension)
        for probes in _PROBES:
            probes = min(probes, max(4, _MOST_PROBE_NUMBERS // (count * problem.dimension)))
            signs = torch.randint(2, (count, probes, problem.dimension)) * 2 - 1
            directions = self.unrotated({}, problem, signs * curvature.rsqrt())
            size = directions.square().mean().sqrt()
            responses = size * self.rotated({}, problem, examples.hessian_products(directions / size))
            curvature = _entries(responses.square().mean(1).sqrt().mean(0) * curvature.sqrt())["curvature"]
        return _entries(curvature)


def _entries(curvature: Tensor) -> Alpha:
    floor = _LEAST_CURVATURE * torch.finfo(curvature.dtype).eps * curvature.max()
    return {"curvature": curvature.clamp_min(floor), "calibrated": torch.tensor(True)}


class Diagonal(Basis):
    """A preconditioner with one scale for each coordinate. It is the cheapest, at d operations a product."""

    def rotated(self, alpha: Alpha, problem: Problem, vector: Tensor) -> Tensor:
        return vector

    def unrotated(self, alpha: Alpha, problem: Problem, coefficients: Tensor) -> Tensor:
        return coefficients


class Cosine(Basis):
    """Cosines along the last one or two axes of x, which suit signals and images."""

    def fits(self, problem: Problem) -> bool:
        shape = problem.shapes
        return not isinstance(shape, dict) and len(shape) > 0 and 8 <= min(shape[-2:]) <= max(shape[-2:]) <= 4096

    def rotated(self, alpha: Alpha, problem: Problem, vector: Tensor) -> Tensor:
        return self._transform(problem, vector, inverse=False)

    def unrotated(self, alpha: Alpha, problem: Problem, coefficients: Tensor) -> Tensor:
        return self._transform(problem, coefficients, inverse=True)

    def _transform(self, problem: Problem, flat: Tensor, inverse: bool) -> Tensor:
        if not self.fits(problem):
            raise MistakeError("the cosine basis needs a start that is one tensor, with sides between 8 and 4,096")
        image = problem.unflatten(flat)
        for _ in range(axes := min(len(problem.shapes), 2)):
            matrix = torch.from_numpy(_cosines(image.shape[-1])).to(flat.dtype)
            image = image @ (matrix.T if inverse else matrix)
            image = image.mT if axes == 2 else image
        return image.reshape(flat.shape)


@lru_cache(maxsize=4)
def _cosines(size: int) -> NDArray[np.float64]:
    return scipy.fft.dct(np.eye(size), norm="ortho")


class Dense(Basis):
    """A preconditioner along the eigenvectors of the class's mean Hessian, which are the entry `basis` of α.

    It suits coupled coordinates, at d² operations a product, up to 2,000 dimensions.
    """

    tensors = ("basis",)

    def fits(self, problem: Problem) -> bool:
        return problem.dimension <= DENSE_LIMIT

    def rotated(self, alpha: Alpha, problem: Problem, vector: Tensor) -> Tensor:
        return vector @ alpha["basis"]

    def unrotated(self, alpha: Alpha, problem: Problem, coefficients: Tensor) -> Tensor:
        return coefficients @ alpha["basis"].T

    def uncalibrated(self, problem: Problem) -> Alpha:
        require_dense(problem)
        return super().uncalibrated(problem) | {"basis": torch.eye(problem.dimension)}

    def _curvature(self, problem: Problem, examples: Examples) -> Alpha:
        values, vectors = examples.spectrum
        return _entries(values) | {"basis": vectors.contiguous()}


@dataclass(frozen=True)
class LowRank(Basis):
    """A preconditioner along the `rank` most curved eigenvectors of the mean Hessian, and nearly diagonal in the rest.

    The basis is the product of their Householder reflections, I − V·Wᵀ (Bischof and Van Loan, 1987), whose factors are
    the entries `reflectors` and `reflected` of α. So a product takes 2·rank·d operations, and not d² as with `Dense`.
    """

    rank: int = 16

    tensors = ("reflectors", "reflected")

    def fits(self, problem: Problem) -> bool:
        return self.rank < problem.dimension <= DENSE_LIMIT

    def rotated(self, alpha: Alpha, problem: Problem, vector: Tensor) -> Tensor:
        return vector - (vector @ alpha["reflectors"]) @ alpha["reflected"].T

    def unrotated(self, alpha: Alpha, problem: Problem, coefficients: Tensor) -> Tensor:
        return coefficients - (coefficients @ alpha["reflected"]) @ alpha["reflectors"].T

    def uncalibrated(self, problem: Problem) -> Alpha:
        require_dense(problem)
        shape = problem.dimension, min(self.rank, problem.dimension)
        return super().uncalibrated(problem) | {"reflectors": torch.zeros(shape), "reflected": torch.zeros(shape)}

    def _curvature(self, problem: Problem, examples: Examples) -> Alpha:
        values, vectors = examples.spectrum
        packed, lengths = torch.geqrf(vectors[:, values.argsort(descending=True)[: self.rank]])
        v = packed.tril(-1) + torch.eye(*packed.shape, dtype=packed.dtype)
        overlaps = torch.eye(len(lengths), dtype=v.dtype) + lengths[:, None] * (v.T @ v).triu(1)
        w = v @ torch.linalg.solve(overlaps, lengths.diag()).T
        factors = {"reflectors": v.contiguous(), "reflected": w.contiguous()}
        return _entries(values @ self.rotated(factors, problem, vectors.T).square()) | factors


def without_flat_directions(entries: Alpha) -> Alpha:
    """A calibration less the directions of a dense basis that have no curvature, and so need no products."""
    if "basis" not in entries:
        return entries
    curved = entries["curvature"] > _FLAT * entries["curvature"].max()
    return entries | {"curvature": entries["curvature"][curved], "basis": entries["basis"][:, curved]}
