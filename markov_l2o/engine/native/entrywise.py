"""Torch's entrywise operations as arrays. Each function gets its tensors already cast to the type of its result."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .arrays import Array, apply, cast, literal, where
from .functions import LIBM

_WHOLE_POWERS = range(-2, 9)
"""Exponents that are worth multiplying out."""


def _scaled(array: Array, factor: Any) -> Array:
    return array if factor == 1 else array * factor


def _is_nan(x: Array) -> Array:
    return apply("ne", x, x)


def _sign(x: Array) -> Array:
    return cast(apply("gt", x, 0), x.dtype) - cast(apply("lt", x, 0), x.dtype)


def _power(x: Array, exponent: Array) -> Array:
    known: Any = exponent.detail if exponent.op == "literal" and exponent.shape in ((), x.shape) else None
    if known in (0.5, -0.5):
        return apply("sqrt", x) if known > 0 else apply("div", 1, apply("sqrt", x))
    if known in _WHOLE_POWERS and (known >= 0 or x.dtype.kind == "f"):
        result = literal(1, x.dtype, x.shape)
        for _ in range(abs(int(known))):
            result = result * x
        return result if known >= 0 else apply("div", 1, result)
    return apply("pow", x, exponent)


def _wraps(x: Array, y: Array) -> tuple[Array, Array]:
    """C's remainder, and whether its sign is not the divisor's."""
    rest = apply("fmod", x, y)
    return rest, apply("and", apply("ne", rest, 0), apply("ne", apply("lt", rest, 0), apply("lt", y, 0)))


def _remainder(x: Array, y: Array) -> Array:
    rest, wraps = _wraps(x, y)
    return where(wraps, rest + y, rest)


def _divide(x: Array, y: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode != "floor":
        return apply("trunc", x / y) if rounding_mode and x.dtype.kind == "f" else x / y
    rest, wraps = _wraps(x, y)
    quotient = (x - rest) / y - cast(wraps, x.dtype)
    return where(apply("eq", y, 0), x / y, apply("rint", quotient)) if x.dtype.kind == "f" else quotient


def _clamp(x: Array, min: Array | None = None, max: Array | None = None) -> Array:
    x = x if min is None else apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


def _lerp(start: Array, end: Array, weight: Array) -> Array:
    if weight.op == "literal" and weight.shape == ():
        near_start = literal(abs(weight.detail) < 0.5, np.dtype(bool))
    else:
        near_start = apply("lt", apply("abs", weight), 0.5)
    return where(near_start, start, end) + where(near_start, weight, weight - 1) * (end - start)


def _nan_to_num(x: Array, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Array:
    if x.dtype.kind != "f":
        return x
    largest = float(np.finfo(x.dtype).max)
    result = where(apply("eq", x, math.inf), largest if posinf is None else posinf, x)
    result = where(apply("eq", x, -math.inf), -largest if neginf is None else neginf, result)
    return where(_is_nan(x), nan or 0, result)


def _softplus(x: Array, beta: Any = 1, threshold: Any = 20) -> Array:
    return where(apply("gt", x * beta, threshold), x, apply("log1p", apply("exp", x * beta)) / beta)


def _softplus_backward(gradient: Array, x: Array, beta: Array, threshold: Array) -> Array:
    grown = apply("exp", x * beta)
    return where(apply("gt", x * beta, threshold), gradient, gradient * grown / (grown + 1))


def _log_sigmoid(x: Array) -> tuple[Array, Array]:
    small = apply("exp", -apply("abs", x))
    return apply("minimum", x, 0) - apply("log1p", small), small


def _log_sigmoid_backward(gradient: Array, x: Array, small: Array) -> Array:
    return gradient * (where(apply("lt", x, 0), 1, small) / (small + 1))


def _logaddexp(x: Array, y: Array) -> Array:
    usual = apply("maximum", x, y) + apply("log1p", apply("exp", -apply("abs", x - y)))
    return where(apply("and", apply("eq", x, y), apply("eq", apply("abs", x), math.inf)), x, usual)


def _xlogy(x: Array, y: Array) -> Array:
    return where(_is_nan(y), y, where(apply("eq", x, 0), 0, x * apply("log", y)))


def _digamma(x: Array) -> Array:
    """Reflect to x > 0, move up by the recurrence, and use the asymptotic series, then exact to 1e-16."""
    z = where(apply("lt", x, 0), apply("sub", 1, x), x)
    result = where(apply("lt", x, 0), apply("div", -math.pi, apply("tan", (x - apply("rint", x)) * math.pi)), 0)
    result = where(apply("and", apply("lt", x, 0), apply("eq", x, apply("rint", x))), math.nan, result)
    for shift in range(10):
        result = result - apply("div", 1, z + shift)
    z, series = z + 10, literal(0, x.dtype)
    for coefficient in (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12):
        series = (series + coefficient) / (z * z)
    return result + apply("log", z) - apply("div", 0.5, z) - series


def _rounding(name: str, x: Array) -> Array:
    return apply(name, x) if x.dtype.kind == "f" else x


def _round(x: Array, decimals: int = 0) -> Array:
    return _rounding("rint", x * 10.0**decimals) / 10.0**decimals


ARITHMETIC: dict[str, Callable[..., Any]] = {
    name: partial(apply, name)
    for name in (*LIBM, "mul", "neg", "abs", "maximum", "minimum", "atan2", "hypot", "fmod", "copysign", "lgamma")
} | {
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": _remainder,
    "reciprocal": lambda x: apply("div", 1, x),
    "rsqrt": lambda x: apply("div", 1, apply("sqrt", x)),
    "pow": _power,
    "sign": _sign,
    "sgn": _sign,
    "floor": partial(_rounding, "floor"),
    "ceil": partial(_rounding, "ceil"),
    "trunc": partial(_rounding, "trunc"),
    "round": _round,
    "fmax": lambda x, y: where(apply("or", apply("gt", x, y), _is_nan(y)), x, y),
    "fmin": lambda x, y: where(apply("or", apply("lt", x, y), _is_nan(y)), x, y),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "lerp": _lerp,
    "addcmul": lambda x, y, z, value=1: x + _scaled(y, value) * z,
    "addcdiv": lambda x, y, z, value=1: x + _scaled(y, value) / z,
    "nan_to_num": _nan_to_num,
    "relu": lambda x: apply("maximum", x, 0),
    "threshold_backward": lambda gradient, x, threshold: where(apply("le", x, threshold), 0, gradient),
    "sigmoid": lambda x: apply("div", 1, apply("exp", -x) + 1),
    "sigmoid_backward": lambda gradient, y: gradient * apply("sub", 1, y) * y,
    "tanh_backward": lambda gradient, y: gradient * apply("sub", 1, y * y),
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "log_sigmoid_forward": _log_sigmoid,
    "log_sigmoid_backward": _log_sigmoid_backward,
    "logaddexp": _logaddexp,
    "xlogy": _xlogy,
    "digamma": _digamma,
    "softshrink_backward": lambda gradient, x, width: where(apply("le", apply("abs", x), width), 0, gradient),
    "bitwise_not": lambda x: apply("xor", x, -1),
    "logical_not": lambda x: apply("xor", x, True),
    "_to_copy": lambda x, dtype: x,
}
ARITHMETIC |= {
    f"{kind}_{name}": partial(apply, name) for kind in ("bitwise", "logical") for name in ("and", "or", "xor")
}
