"""From a graph of torch operations to arrays.

An operation is lowered directly if it can be. Otherwise it is rewritten in simpler torch operations, by one of our
decompositions or else by one of torch's, and those are captured and lowered in turn.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table

from ..capture import Uncapturable, capture
from ..graph import Call, Graph, Value, aten, flat, mapped
from . import arrays, indexing, linear_algebra, reductions, windows
from .access import Access
from .arrays import BOOL, INDEX, Array, DType, Unsupported, apply, broadcast, cast, permute, reshape, where
from .entrywise import ARITHMETIC
from .functions import C_TYPES
from .products import product
from .routines import routine

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in C_TYPES}
_DECOMPOSITIONS = (
    indexing.DECOMPOSITIONS | reductions.DECOMPOSITIONS | linear_algebra.DECOMPOSITIONS | windows.DECOMPOSITIONS
)
_DEEPEST = 12
"""Decompositions nest about five deep. One that goes on is going round in a circle."""


class Check(NamedTuple):
    """A run fails with `message` unless `holds`."""

    holds: Array
    message: str


def numpy_type(dtype: torch.dtype) -> DType:
    """The same type in NumPy, if there is C for it."""
    if dtype not in _DTYPES:
        raise Unsupported(f"tensors of type {dtype}")
    return _DTYPES[dtype]


def _dummy(array: Array) -> Tensor:
    """A tensor of this shape and type, whose memory is never touched."""
    return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))


def _place(view: Tensor) -> Access:
    return Access.of(view.shape, view.stride(), int(view.storage_offset()))


def _scatter_to_view(op: Any, base: Array, values: Array, *args: Any) -> Array:
    place = _place(op(_dummy(base), *args))
    return arrays.assemble(base.shape, [(Access.whole(base.shape), base), (place, cast(values, base.dtype))])


def _joined(result: Value, parts: Sequence[Array], dim: int = 0, stacked: bool = False) -> Array:
    whole, pieces, start = torch.empty(result.shape, dtype=torch.bool), [], 0
    for part in (part for part in parts if part.size):
        place = _place(whole.narrow(dim, start, 1 if stacked else part.shape[dim]))
        pieces.append((place, reshape(cast(part, numpy_type(result.dtype)), place.shape)))
        start += place.shape[dim]
    return arrays.assemble(result.shape, pieces)


def _reduced(name: str, result: Value, x: Array, dim: Any = None, keepdim: bool = False, **_: Any) -> Array:
    axes = range(len(x.shape)) if dim in (None, []) or not x.shape else [axis % len(x.shape) for axis in flat([dim])]
    return arrays.reduce(name, cast(x, numpy_type(result.dtype)), axes)


def _along(dim: int, x: Array, function: Callable[[Array], Sequence[Array]]) -> list[Array]:
    """Apply a function of rows along another axis."""
    x = x if x.shape else reshape(x, [1])
    order = list(range(len(x.shape)))
    order[dim], order[-1] = order[-1], order[dim]
    return [permute(part, order) for part in function(permute(x, order))]


def _cumulative(name: str, result: Value, x: Array, dim: int, **_: Any) -> list[Array]:
    x = cast(x, numpy_type(result.dtype))
    return _along(dim, x, lambda rows: [routine("cumulative", rows.dtype, rows.shape, [rows], name)])


def _sort(_: Value, x: Array, dim: int = -1, descending: bool = False, stable: bool = True) -> list[Array]:
    def sort(rows: Array) -> list[Array]:
        order = routine("argsort", INDEX, rows.shape, [rows], int(descending))
        starts = np.arange(math.prod(rows.shape[:-1])).reshape(*rows.shape[:-1], 1) * rows.shape[-1]
        return [arrays.take(rows, order + arrays.constant(starts)), order]

    return _along(dim, x, sort)


def _substitution(
    result: Value, a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    batch = result.shape[:-2]
    order = [*range(len(batch)), *((len(batch), len(batch) + 1) if left else (len(batch) + 1, len(batch)))]
    a, b = (permute(broadcast(part, batch + part.shape[-2:]), order) for part in (a, b))
    return permute(routine("substitution", b.dtype, b.shape, [a, b], (upper == left) + 2 * unitriangular), order)


def _product(_: Value, a: Array, b: Array) -> Array:
    columns = b.shape if len(b.shape) > 1 else (*b.shape, 1)
    return product(reshape(a, (1, 1, *a.shape)[-3:]), reshape(b, (1, *columns)[-3:]))


def _routine(name: str, result: Value, x: Array, detail: int = 0) -> Array:
    return routine(name, numpy_type(result.dtype), result.shape, [x], detail)


def _compare(name: str, _: Value, x: Array, y: Any) -> Array:
    dtype = numpy_type(torch.result_type(_dummy(x), _dummy(y) if isinstance(y, Array) else y))
    return apply(name, cast(x, dtype), cast(y, dtype))


def _where(result: Value, condition: Array, yes: Any, no: Any) -> Array:
    return where(cast(condition, BOOL), cast(yes, numpy_type(result.dtype)), cast(no, numpy_type(result.dtype)))


def _arithmetic(function: Callable[..., Any], result: Value, *args: Any, **options: Any) -> Any:
    dtype = numpy_type(result.dtype)
    return function(*(arg if arg is None else cast(arg, dtype) for arg in args), **options)


_REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum", "any": "maximum", "all": "minimum"}
_ROUTINES = {
    "permutation": "permutation",
    "orthogonalise": "orthogonalise",
    "upper_factor": "cholesky",
    "eliminate": "lu",
    "simplex_level": "simplex_level",
}

_DIRECT: dict[str, Callable[..., Any]] = {
    **{name: partial(_arithmetic, function) for name, function in ARITHMETIC.items()},
    **{name: partial(_compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: partial(_reduced, function) for name, function in _REDUCTIONS.items()},
    **{name: partial(_routine, target) for name, target in _ROUTINES.items()},
    **dict.fromkeys(("mm", "mv", "bmm", "dot", "vdot"), _product),
    **dict.fromkeys(("reshape", "convert_element_type"), lambda _, x, *__: x),
    "isnan": lambda _, x: apply("ne", x, x),
    "signbit": lambda _, x: apply("lt", apply("copysign", 1, x), 0),
    "where": _where,
    "masked_fill": lambda result, x, mask, value: _where(result, mask, value, x),
    "cat": _joined,
    "stack": partial(_joined, stacked=True),
    "slice_scatter": lambda _, *args: _scatter_to_view(aten.slice, *args),
    "select_scatter": lambda _, *args: _scatter_to_view(aten.select, *args),
    "diagonal_scatter": lambda _, *args: _scatter_to_view(aten.diagonal, *args),
    "cumsum": partial(_cumulative, "add"),
    "cumprod": partial(_cumulative, "mul"),
    "markov_l2o.running_maximum": partial(_cumulative, "maximum"),
    "sort": _sort,
    "linalg_solve_triangular": _substitution,
    "markov_l2o.gather": lambda _, *args: arrays.take(*args),
    "markov_l2o.scatter": lambda _, *args: arrays.put(*args),
}
"""Each gets the `Value` of the first result and then the operation's arguments. Shapes and types are set afterwards."""


class Lowering:
    """The arrays of a graph's `outputs`, and the `checks` that its runs must pass."""

    def __init__(self, graph: Graph, inputs: Sequence[Array]) -> None:
        self.checks: list[Check] = []
        self.outputs = self._graph(graph, inputs, [])

    def _graph(self, graph: Graph, inputs: Sequence[Array], outer: list[Call]) -> list[Array]:
        known = dict(zip(graph.inputs, inputs, strict=True))

        def look_up(value: Value) -> Any:
            if value not in known:
                assert value.constant is not None
                if value.constant.layout != torch.strided:
                    return value.constant
                numpy_type(value.dtype)
                known[value] = arrays.constant(value.constant.numpy())
            return known[value]

        for call in graph.calls:
            try:
                results = self._call(call, *call.arguments(look_up), [*outer, call])
                for value, result in zip(call.results, flat([results]), strict=False):
                    if value is not None:
                        result = result if all(value.shape) else arrays.literal(0, BOOL, value.shape)  # Not asked for.
                        assert result.size == math.prod(value.shape), call
                        known[value] = reshape(cast(result, numpy_type(value.dtype)), value.shape)
            except (Unsupported, TypeError, AssertionError) as error:  # The last two mean a form that is not known.
                what = str(error) if isinstance(error, Unsupported) else f"{call.name} in this form"
                raise Unsupported(what if outer else f"{call.line} uses {what}, for which there is no C") from error
        return [look_up(value) for value in graph.outputs]

    def _call(self, call: Call, args: list[Any], options: dict[str, Any], stack: list[Call]) -> Any:
        namespace, name, _ = call.name.split(".")
        if namespace not in ("aten", "prims", "markov_l2o"):
            raise Unsupported(call.name)
        if name == "_assert_async":
            message = args[1] if args[1:] else "RuntimeError: an assertion failed"
            self.checks.append(Check(reshape(cast(args[0], BOOL), ()), f"{message} ({stack[0].line.strip('`')})"))
            return []
        if any(isinstance(arg, Tensor) for arg in args):
            sparse = linear_algebra.sparse_product if name in ("mm", "mv") else _DECOMPOSITIONS.get(name)
            return self._decomposed(sparse, args, options, stack)
        direct = _DIRECT.get(f"{namespace}.{name}", _DIRECT.get(name))
        if direct is None and (call.op.is_view or name.startswith("unsafe_split")):
            views = flat([call.op(_dummy(args[0]), *args[1:], **options)])
            if name == "view":  # It reads the same bytes as another type.
                raise Unsupported(call.name)
            return [arrays.view(args[0], *_place(view)) for view in views]
        if direct is None:
            function = _DECOMPOSITIONS.get(name) if namespace == "aten" or name == "var" else None
            return self._decomposed(function or decomposition_table.get(call.op), args, options, stack)
        results = direct(call.results[0], *args, **options)
        if name in ("div", "floor_divide", "remainder", "fmod") and results.dtype.kind != "f":
            nonzero = cast(cast(args[1], results.dtype), BOOL)
            holds = arrays.reduce("minimum", nonzero, range(len(nonzero.shape)))
            self.checks.append(Check(holds, f"RuntimeError: ZeroDivisionError ({stack[0].line.strip('`')})"))
        return results

    def _decomposed(self, function: Any, args: list[Any], options: dict[str, Any], stack: list[Call]) -> list[Array]:
        if function is None or len(stack) > _DEEPEST:
            raise Unsupported(stack[-1].name)
        operands = list(dict.fromkeys(item for item in flat([*args, *options.values()]) if isinstance(item, Array)))
        # A decomposition may look at a constant index, and what it computes from one is constant again.
        inputs = [
            array for array in operands if array.dtype.kind == "f" or array.numbers is None or array is operands[0]
        ]

        def rewritten(*tensors: Tensor) -> list[Tensor]:
            given = dict(zip(inputs, tensors, strict=True))

            def tensor(array: Array) -> Tensor:
                return given[array] if array in given else torch.from_numpy(np.array(array.numbers))

            tensor_args, tensor_options = mapped(tensor, Array, args, options)
            results = function(*tensor_args, **tensor_options)
            if results is NotImplemented:
                raise Unsupported
            return [torch.zeros(()) if result is None else result for result in flat([results])]

        try:
            graph = capture(rewritten, [_dummy(array).zero_() for array in inputs], catches=False)
        except Uncapturable as error:
            raise Unsupported(stack[-1].name) from error
        return self._graph(graph, inputs, stack)
