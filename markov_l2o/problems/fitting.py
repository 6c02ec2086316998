"""Fitting one model to many curves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..interface import instances, penalties, stop
from ..interface.instances import Theta
from ..interface.least_squares import LeastSquares, Poisson, robust_terms
from ..interface.problem import Problem
from ..utils.isolation import seeded
from ..utils.labels import is_labelled

T_MAX = 1000
"""Fits take a few steps, but the hardest of NIST's take hundreds."""


def _is_ragged(curves: Any) -> bool:
    is_list = isinstance(curves, list | tuple) or getattr(curves, "dtype", None) == np.dtype(object)
    return is_list and np.ndim(next(iter(curves), 0)) == 1 and len({len(curve) for curve in curves}) > 1


def _padded(curves: Any, what: str, points: int | None = None) -> NDArray[Any]:
    """An array with the points along its last axis. Masked entries, and the ends of short curves, are NaN."""
    if _is_ragged(curves):
        parts = [_padded(curve, what) for curve in curves]
        curves = np.stack([_padded(part, what, points or max(map(len, parts))) for part in parts])
    array = instances.as_array(curves, what)
    if array.dtype.kind not in "fiubc" or not array.ndim:
        raise ValueError(f"{what} must hold curves of numbers, with their points along the last axis")
    if points is not None and array.shape[-1] > points:
        raise ValueError(
            f"{what} has {array.shape[-1]:,} points along its last axis, but the problem was made for at most "
            f"{points:,}; put the points last, or make the problem from curves that are padded with NaN"
        )
    array, short = array.astype(np.result_type(array, np.float64), copy=False), (points or 0) - array.shape[-1]
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, short)], constant_values=np.nan) if short > 0 else array


@dataclass(frozen=True, eq=False)
class Curves:
    """How users' curves become θ. `shared` holds those of x and sigma that are the same for all curves."""

    points: int
    shared: dict[str, Any]
    is_complex: bool
    model: Callable[[Any, Any], Tensor]

    def __call__(self, given: Mapping[str, Any]) -> dict[str, Any]:
        theta = dict(given.items())
        for key in theta.keys() & self.shared.keys():
            ours, theirs = self.shared[key], theta.pop(key)
            if not isinstance(ours, Tensor) or _is_ragged(theirs) or not _agree(ours.numpy(), theirs):
                raise ValueError(f"this problem has one {key} for all curves; to vary it, give curve_fit one for each")
        for key in theta.keys() & {"y", "x", "sigma"}:
            if is_labelled(theta[key]) and theta[key].shape[-1] == self.points and not self.is_complex:
                continue  # Labels are matched later.
            is_short = key == "y" and not _is_ragged(theta[key]) and np.shape(theta[key])[-1:] < (self.points,)
            if is_short and "x" in self.shared and np.ndim(theta[key]) > 1:
                raise ValueError(
                    f"y has {np.shape(theta[key])[-1]} points along its last axis, but x has {self.points}"
                )
            theta[key] = _padded(theta[key], key, self.points)
        if self.is_complex and "y" in theta and "y_imaginary" not in theta:
            y = np.where(np.isnan(theta["y"]), np.nan, theta["y"])
            theta |= {"y": y.real, "y_imaginary": y.imag}
        return theta


def _agree(ours: NDArray[Any], theirs: Any) -> bool:
    theirs = np.asarray(theirs)
    return theirs.shape[theirs.ndim - ours.ndim :] == ours.shape and bool(np.allclose(theirs, ours, 1e-6, 0))


def _shared(value: Any, what: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _shared(part, what) for key, part in value.items()}
    return instances.as_tensor(value, what).double()


def _loss(curves: Curves, parameters: int, **options: Any) -> LeastSquares:
    def entry(theta: Theta, key: str) -> Any:
        return curves.shared[key] if key in curves.shared else theta.get(key)

    def present(theta: Theta) -> Tensor:
        parts = [theta[key] for key in ("y", "x", "sigma") if key not in curves.shared and key in theta]
        return ~sum(parts[1:], parts[0]).isnan()

    def count(theta: Theta) -> Tensor:
        return present(theta).sum() * (1 + curves.is_complex)

    def residuals(p: Any, theta: Theta) -> Tensor:
        x, sigma, y, there = entry(theta, "x"), entry(theta, "sigma"), theta["y"], present(theta)
        if "x" not in curves.shared:  # The model must be defined in the gaps too.
            x = torch.where(there, x, x.nan_to_num(-torch.inf).max())
        if curves.is_complex:
            y = torch.complex(y, theta["y_imaginary"])
        curve = curves.model(x, p)
        if curve.shape != y.shape or (curve.is_complex() and not curves.is_complex):
            kind = "complex " * curve.is_complex()
            raise ValueError(f"the model gives a {kind}curve of shape {tuple(curve.shape)}, but y has {len(y)} points")
        r = curve - y if sigma is None else (curve - y) * (1 / sigma.nan_to_num(1.0))
        gap = torch.where(count(theta) >= parameters, 0.0, torch.nan)  # A curve with too few points fails at once.
        return torch.where(there, r, gap.to(r.dtype))

    return LeastSquares(residuals, count=count, **options)


def curve_fit(
    model: Callable[[Any, Any], Tensor],
    x: Any,
    y: Any,
    start: Any,
    bounds: tuple[Any, Any] | None = None,
    sigma: Any = None,
    *,
    absolute_sigma: bool = False,
    loss: str = "linear",
    f_scale: float = 1.0,
    name: str = "curve-fit",
) -> Problem:
    """The problem of fitting `model(x, p)`, written in torch for one curve, to each of the curves `y`.

    x: the same for all curves, in any shape that the model takes; or shaped like y, with one for each curve.
    y: points along the last axis and curves along all the others, a list of curves of any lengths, or a Pyro program
        that returns one curve. It may be complex. NaN and masked entries are missing points. Curves with no point at
        all are left out of learning. A program whose x or sigma varies returns a dict with these keys and "y".
    start: the parameters p, as an array or a dict.
    bounds: (lower, upper), each a number, an array, or a dict of the parameters that have such a bound.
    sigma: the deviation of each point: one number, one for each point, or shaped like y.
    absolute_sigma, loss, f_scale: as in SciPy's `curve_fit`. `loss="poisson"` fits counts by maximum likelihood.

    `solver.solve({"y": y})` then fits any array of curves, given with "x" and "sigma" if each curve has its own.
    """
    program = y if callable(y) else None
    if program is not None:
        with seeded(0):
            given = dict(drawn) if isinstance(drawn := program(), Mapping) else {"y": drawn}
    else:
        given = {"y": y}
    first = _padded(given["y"], "y")
    shared: dict[str, Any] = {}
    for key, value in (("x", x), ("sigma", sigma)):
        if key not in given and (_is_ragged(value) or (first.ndim > 1 and _shape(value) == first.shape)):
            given[key] = value
        elif key not in given and (key == "x" or value is not None):
            shared[key] = None if value is None else _shared(value, key)
    if "sigma" in shared and (shared["sigma"].shape not in ((), first.shape[-1:]) or (shared["sigma"] <= 0).any()):
        raise ValueError("sigma must be positive, and be one number, one for each point, or shaped like y")
    has_points = isinstance(shared.get("x"), Tensor) and shared["x"].dim() == 1 and _is_ragged(given["y"])
    curves = Curves(len(shared["x"]) if has_points else first.shape[-1], shared, np.iscomplexobj(first), model)

    if loss == "poisson" and (sigma is not None or "sigma" in given or curves.is_complex):
        raise ValueError("Poisson counts are real and have their own variance; leave out sigma")
    terms = Poisson("y") if loss == "poisson" else robust_terms(loss, f_scale)
    size = sum(np.size(part) if not isinstance(part, Tensor) else part.numel() for part in _parts(start))
    if bounds is not None and (isinstance(bounds, Mapping) or len(bounds) != 2):
        raise ValueError('bounds must be a pair (lower, upper), as in ({"rate": 0}, {"rate": 5})')
    return Problem(
        _recorded(curves(given), first.ndim) if program is None else _drawn(program, curves),
        _loss(curves, size, terms=terms, absolute_sigma=absolute_sigma or loss == "poisson"),
        start=start,
        stop=stop.fit_within(),
        t_max=T_MAX,
        penalty=None if bounds is None else penalties.box(*bounds),
        missing=("y", "y_imaginary", "x", "sigma"),
        prepare=curves,
        name=name,
    )


def _shape(value: Any) -> tuple[int, ...]:
    return () if isinstance(value, Mapping) else tuple(np.shape(value))


def _parts(start: Any) -> list[Any]:
    return list(start.values()) if isinstance(start, Mapping) else [start]


def _recorded(theta: dict[str, Any], axes: int) -> dict[str, Any]:
    """A row for each curve that has any point."""
    if axes != 2:
        theta = {key: np.asarray(value).reshape(-1, np.shape(value)[-1]) for key, value in theta.items()}
    kept = ~np.isnan(instances.as_array(theta["y"], "y")).all(-1)
    if not kept.any():
        raise ValueError("y holds no curve with any point")
    return theta if kept.all() else {key: value[kept] for key, value in theta.items()}


def _drawn(program: Callable[[], Any], curves: Curves) -> Callable[[], Theta]:
    def theta() -> Theta:
        drawn = dict(result) if isinstance(result := program(), Mapping) else {"y": result}
        y = torch.as_tensor(drawn["y"])
        return drawn | ({"y": y.real, "y_imaginary": y.imag} if curves.is_complex else {"y": y.double()})

    return theta
