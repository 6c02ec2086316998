"""The C text of types, numbers and entrywise functions. NaN and infinity behave as in torch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

DType = np.dtype[Any]

C_TYPES: dict[DType, str] = {
    np.dtype(np.float64): "double",
    np.dtype(np.int64): "int64_t",
    np.dtype(np.float32): "float",
    np.dtype(np.int32): "int32_t",
    np.dtype(np.uint8): "uint8_t",
    np.dtype(np.bool_): "uint8_t",
}

LIBM = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "sin", "cos", "tan", "asin", "acos", "atan",
    "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "floor", "ceil", "trunc",
)  # fmt: skip
"""Functions of one number that have the same name in torch and in C."""

WIDE = ("exp", "expm1", "log", "log1p", "tanh")
"""Those that elementary.c also has, as wide_NAME."""

_ANY = {
    "where": "{0} ? {1} : {2}",
    "eq": "{0} == {1}", "ne": "{0} != {1}",
    "lt": "{0} < {1}", "le": "{0} <= {1}", "gt": "{0} > {1}", "ge": "{0} >= {1}",
    "maximum": "{0} > {1} ? {0} : {1}",
    "minimum": "{0} < {1} ? {0} : {1}",
    "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}",
}  # fmt: skip

FORMULAS = {
    "f": _ANY
    | {name: name + "{f}({0})" for name in (*LIBM, "rint", "lgamma")}
    | {f"wide_{name}": f"({{type}})wide_{name}({{0}})" for name in WIDE}
    | {name: name + "{f}({0}, {1})" for name in ("pow", "atan2", "hypot", "fmod", "copysign")}
    | {
        "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}", "neg": "-{0}",
        "abs": "fabs{f}({0})",
        "maximum": "(({0} > {1}) | ({0} != {0})) ? {0} : {1}",
        "minimum": "(({0} < {1}) | ({0} != {0})) ? {0} : {1}",
    },
    # Whole numbers wrap around, which C promises only for unsigned ones.
    "i": _ANY | {
        "add": "({type})((uint64_t){0} + (uint64_t){1})",
        "sub": "({type})((uint64_t){0} - (uint64_t){1})",
        "mul": "({type})((uint64_t){0} * (uint64_t){1})",
        "neg": "({type})(0 - (uint64_t){0})",
        "abs": "{0} < 0 ? ({type})(0 - (uint64_t){0}) : {0}",
        "div": "{1} == 0 ? 0 : {1} == -1 ? ({type})(0 - (uint64_t){0}) : {0} / {1}",
        "fmod": "{1} == 0 || {1} == -1 ? 0 : {0} % {1}",
    },
    "u": _ANY | {"add": "({type})({0} + {1})", "sub": "({type})({0} - {1})", "mul": "({type})({0} * {1})"},
    "b": _ANY | {"add": "{0} | {1}", "mul": "{0} & {1}", "maximum": "{0} | {1}", "minimum": "{0} & {1}"},
}  # fmt: skip
"""By NumPy's letter for the kind of the operands."""


def formula(name: str, operands: Sequence[str], source: DType, result: DType) -> str:
    """The expression for a function of operands, which are names or numbers, of the type `source`."""
    if name != "cast":
        return FORMULAS[source.kind][name].format(*operands, f="f" * (source.itemsize == 4), type=C_TYPES[result])
    (operand,) = operands
    if result.kind == "b":
        return f"{operand} != 0"
    if source.kind == "f" and result.kind != "f":  # Converting NaN or a huge number is undefined in C.
        return f"({C_TYPES[result]})(fabs({operand}) < 9223372036854775808.0 ? (int64_t){operand} : INT64_MIN)"
    return f"({C_TYPES[result]}){operand}"


def number(value: Any, dtype: DType) -> str:
    """A C constant with exactly this value."""
    if dtype.kind != "f":
        return "INT64_MIN" if value == -(2**63) else f"({int(value)})" if value < 0 else str(int(value))
    if not math.isfinite(value):
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"
    text = f"{float(value)!r}" if dtype.itemsize == 8 else f"{np.format_float_scientific(np.float32(value), trim='0')}f"
    return f"({text})" if text.startswith("-") else text
