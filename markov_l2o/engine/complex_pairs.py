"""Rewriting a graph that computes with complex numbers as one on their real and imaginary parts, which has C."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .capture import Uncapturable, capture
from .graph import Call, Graph, Value, flat

_WHOLE_POWERS = range(1, 9)
"""Exponents that are worth multiplying out."""


class Pair(NamedTuple):
    """A complex tensor or number."""

    real: Any
    imag: Any


def _pair(z: Any) -> Pair:
    if isinstance(z, Pair):
        return z
    return Pair(z, torch.zeros_like(z)) if isinstance(z, Tensor) else Pair(z.real, z.imag)


def _times(a: Any, b: Any, product: Callable[[Any, Any], Any] = lambda u, v: u * v) -> Pair:
    if isinstance(b, Tensor | int | float):
        return Pair(product(a.real, b), product(a.imag, b))
    if isinstance(a, Tensor):
        return Pair(product(a, b.real), product(a, b.imag))
    return Pair(product(a.real, b.real) - product(a.imag, b.imag), product(a.real, b.imag) + product(a.imag, b.real))


def _sum(a: Any, b: Any, alpha: Any = 1) -> Pair:
    a, b = _pair(a), _pair(b)
    b = b if alpha == 1 else _times(b, alpha)
    return Pair(*torch.broadcast_tensors(*map(torch.as_tensor, (a.real + b.real, a.imag + b.imag))))


def _reciprocal(z: Any) -> Any:
    if not isinstance(z, Pair):
        return 1 / z
    size = z.real * z.real + z.imag * z.imag
    return Pair(z.real / size, -z.imag / size)


def _polar(size: Tensor, angle: Tensor) -> Pair:
    return Pair(size * angle.cos(), size * angle.sin())


def _exp(z: Pair) -> Pair:
    return _polar(z.real.exp(), z.imag)


def _log(z: Pair) -> Pair:
    return Pair(z.real.hypot(z.imag).log(), z.imag.atan2(z.real))


def _power(z: Any, exponent: Any) -> Pair:
    if isinstance(exponent, int | float) and exponent in _WHOLE_POWERS:
        return z if exponent == 1 else _times(_power(z, exponent - 1), z)
    z = _pair(z if isinstance(z, Pair | Tensor) else torch.tensor(z, dtype=torch.complex128))
    z = Pair(z.real.real, z.real.imag) if z.real.is_complex() else z
    if isinstance(exponent, int | float) and exponent > 1:  # At 0 it is flat, but the logarithm's slope is infinite.
        is_zero = (z.real == 0) & (z.imag == 0)
        power = _exp(_times(_log(Pair(z.real.where(~is_zero, 1.0), z.imag)), exponent))
        return Pair(*(part.where(~is_zero, 0.0) for part in power))
    return _exp(_times(_log(z), exponent))


def _sinh(z: Pair) -> Pair:
    return Pair(z.real.sinh() * z.imag.cos(), z.real.cosh() * z.imag.sin())


def _cosh(z: Pair) -> Pair:
    return Pair(z.real.cosh() * z.imag.cos(), z.real.sinh() * z.imag.sin())


def _tanh(z: Pair) -> Pair:
    a, b = z.real.tanh(), z.imag.tan()
    return _times(Pair(a, b), _reciprocal(Pair(torch.ones_like(a), a * b)))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": _sum,
    "sub": lambda a, b, alpha=1: _sum(a, b, -alpha),
    "rsub": lambda a, b, alpha=1: _sum(b, a, -alpha),
    "mul": _times,
    "div": lambda a, b: _times(a, _reciprocal(b)),
    **{name: partial(_times, product=torch.matmul) for name in ("mm", "mv", "bmm", "dot")},
    "reciprocal": _reciprocal,
    "exp": _exp,
    "log": _log,
    "pow": _power,
    "sqrt": lambda z: _polar(z.real.hypot(z.imag).sqrt(), z.imag.atan2(z.real) / 2),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda z: _times(_sinh(_times(z, 1j)), -1j),
    "cos": lambda z: _cosh(_times(z, 1j)),
    "abs": lambda z: z.real.hypot(z.imag),
    "angle": lambda z: z.imag.atan2(z.real),
    "polar": _polar,
    "complex": lambda real, imag: Pair(*torch.broadcast_tensors(real, imag)),
    **dict.fromkeys(("conj_physical", "_conj_physical"), lambda z: Pair(z.real, -z.imag)),
    "view_as_real": lambda z: torch.stack(list(z), -1),
    "view_as_complex": lambda parts: Pair(*parts.unbind(-1)),
    "_to_copy": lambda z, dtype: _pair(z) if dtype.is_complex else z.real,
}
_LINEAR = {"neg", "sum", "mean", "cumsum", "cat", "stack", "where", "index", "index_select", "flip", "roll", "repeat"}
"""These, and all views, act on the two parts alike."""


def _on_each_part(call: Call, known: Callable[[Value], Any]) -> Any:
    def part(which: int, value: Value) -> Any:
        return _pair(known(value))[which] if value.dtype.is_complex or value.dtype.is_floating_point else known(value)

    results = [call.op(*args, **kwargs) for args, kwargs in (call.arguments(partial(part, i)) for i in range(2))]
    return [Pair(*parts) for parts in zip(*(flat([result]) for result in results), strict=True)]


def _replayed(graph: Graph, *inputs: Tensor) -> Sequence[Tensor]:
    known: dict[Value, Any] = dict(zip(graph.inputs, inputs, strict=True))

    def look_up(value: Value) -> Any:
        if (constant := value.constant) is None:
            return known[value]
        return Pair(constant.real.clone(), constant.imag.clone()) if constant.is_complex() else constant

    for call in graph.calls:
        name, results = call.operation, [value for value in call.results if value]
        if not any(value.dtype.is_complex for value in (*call.operands, *results)):
            operands = list(dict.fromkeys(call.operands))
            found = Graph(operands, [call], results)(*map(look_up, operands))
        elif name in _FORMULAS:
            args, kwargs = call.arguments(look_up)
            found = [_FORMULAS[name](*args, **kwargs)]
        elif name in _LINEAR or call.op.is_view:
            found = _on_each_part(call, look_up)
        else:
            raise NotImplementedError(call.name)
        for value, result in zip(results, found, strict=True):
            real = value.dtype.to_real() if value.dtype.is_complex else value.dtype
            known[value] = Pair(*(part.to(real) for part in result)) if value.dtype.is_complex else result.to(real)
    return [look_up(value) for value in graph.outputs]


def on_real_parts(graph: Graph, examples: Sequence[Tensor]) -> Graph:
    """The same function of real inputs. The graph is returned as it is if it is real, or uses what has no formula."""
    if not any(value and value.dtype.is_complex for call in graph.calls for value in call.results):
        return graph
    try:
        return capture(partial(_replayed, graph), examples, catches=False)
    except Uncapturable:
        return graph
