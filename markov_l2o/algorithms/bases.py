"""Bases in which a learned preconditioner is diagonal, and the curvature that prior problems show in each."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import scipy.fft
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..interface.algorithm import Alpha, Examples
from ..interface.problem import Problem
from ..utils.errors import MistakeError
from .scales import coordinate_scales

DENSE_LIMIT = 2000
"""The largest dimension for a dense preconditioner. Its memory grows as d², and the time to fit it as d³."""

_MOST_EXAMPLES = 32
_MOST_PROBE_NUMBERS = 2**22
"""Measuring a curvature holds about ten arrays of this size."""


def require_dense(problem: Problem) -> None:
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

    def fits(self, problem: Problem) -> bool:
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
        return {"curvature": torch.ones(problem.dimension), "calibrated": torch.tensor(False)}

    def calibrate(self, problem: Problem, examples: Examples) -> Alpha:
        if not self.scaled:
            return self._curvature(problem, examples)
        scale = coordinate_scales(problem, examples)
        start, end = examples.start / scale, examples.end / scale
        scaled = replace(examples, start=start, end=end, gradients=lambda u: scale * examples.gradients(scale * u))
        return self._curvature(problem, scaled) | {"scale": scale}

    def _curvature(self, problem: Problem, examples: Examples) -> Alpha:
        """The scaling that gives each row of the Hessian the same length (Ruiz, 2001), estimated from random signs."""
        count = min(len(examples.end), _MOST_EXAMPLES, max(4, 2**17 // problem.dimension))
        curvature = examples.end.new_ones(problem.dimension)
        for probes in (4, 4, 4, 16):
            probes = min(probes, max(4, _MOST_PROBE_NUMBERS // (count * problem.dimension)))
            signs = torch.randint(2, (count, probes, problem.dimension)) * 2 - 1
            directions = self.unrotated({}, problem, signs * curvature.rsqrt())
            size = directions.square().mean().sqrt()
            responses = size * self.rotated({}, problem, _responses(examples, directions / size))
            curvature = _entries(responses.square().mean(1).sqrt().mean(0) * curvature.sqrt())["curvature"]
        return _entries(curvature)


def _responses(examples: Examples, directions: Tensor) -> Tensor:
    """Hessian times directions near each problem's solution, from differences of gradients, on a common scale."""
    start, end = examples.start[: len(directions), None], examples.end[: len(directions), None]
    size = (end - start).square().mean().sqrt() + 1e-3 * end.square().mean().sqrt()
    h = torch.finfo(end.dtype).eps ** (1 / 4) * (size if size > 0 else 1.0)
    responses = (examples.gradients(end + h * directions) - examples.gradients(end)) / h
    norms = responses.flatten(1).norm(dim=1)
    usable = norms.isfinite() & (norms > 0)
    if not usable.any():
        return directions
    return responses[usable] * (norms[usable].median() / norms[usable])[:, None, None]


def _entries(curvature: Tensor) -> Alpha:
    floor = 1e4 * torch.finfo(curvature.dtype).eps * curvature.max()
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
        values, vectors = _spectrum(problem, examples)
        return _entries(values) | {"basis": vectors.contiguous()}


@dataclass(frozen=True)
class LowRank(Basis):
    """A preconditioner along the `rank` most curved eigenvectors of the mean Hessian, and nearly diagonal in the rest.

    The basis is the product of their Householder reflections, I − V·Wᵀ (Bischof and Van Loan, 1987), whose factors are
    the entries `reflectors` and `reflected` of α. So a product takes 2·rank·d operations, and not d² as with `Dense`.
    """

    rank: int = 16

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
        values, vectors = _spectrum(problem, examples)
        packed, lengths = torch.geqrf(vectors[:, values.argsort(descending=True)[: self.rank]])
        v = packed.tril(-1) + torch.eye(*packed.shape, dtype=packed.dtype)
        overlaps = torch.eye(len(lengths), dtype=v.dtype) + lengths[:, None] * (v.T @ v).triu(1)
        w = v @ torch.linalg.solve(overlaps, lengths.diag()).T
        factors = {"reflectors": v.contiguous(), "reflected": w.contiguous()}
        return _entries(values @ self.rotated(factors, problem, vectors.T).square()) | factors


def _spectrum(problem: Problem, examples: Examples) -> tuple[Tensor, Tensor]:
    """The absolute eigenvalues and the eigenvectors of the mean Hessian."""
    d = problem.dimension
    count = min(len(examples.end), _MOST_EXAMPLES, max(2, 2**23 // d**2))
    hessian = _responses(examples, torch.eye(d, dtype=problem.dtype).expand(count, d, d)).mean(0)
    values, vectors = torch.linalg.eigh((hessian + hessian.T) / 2)
    return values.abs(), vectors


def without_flat_directions(entries: Alpha) -> Alpha:
    """A calibration less the directions of a dense basis that have no curvature, and so need no products."""
    if "basis" not in entries:
        return entries
    curved = entries["curvature"] > 1e-8 * entries["curvature"].max()
    return entries | {"curvature": entries["curvature"][curved], "basis": entries["basis"][:, curved]}
