"""C for the operations that are no simple loop: running sums, sorting and small factorisations.

Each takes contiguous operands `a` and `b` and writes `o`, for one row or matrix of a batch.
"""

import math
from collections.abc import Sequence
from string import Template
from typing import Any

from .access import Shape
from .arrays import Array, DType, build
from .functions import C_TYPES, formula

_SWEEPS = 60
"""Jacobi's method converges quadratically, in under 15 sweeps. The limit ends it on NaN."""

_BODIES = {
    "cumulative": """
        $type total = a[0];
        o[0] = total;
        FOR(i, 1, $n, 1) { const $type next = a[i]; o[i] = total = $combined; }""",
    # Heapsort of the places. NaN is the largest number, and equal entries keep their order.
    "argsort": """
        #define LESS(p, q) (a[p] < a[q] || ($is_float && isnan((double)a[q]) && !isnan((double)a[p])))
        #define BEFORE(p, q) (LESS(p, q) ? !$detail : LESS(q, p) ? $detail : p < q)
        FOR(i, 0, $n, 1) o[i] = i;
        for (int64_t start = $n / 2, end = $n; end > 1;) {
            int64_t held, root, child;
            if (start > 0) { held = o[--start]; } else { held = o[--end]; o[end] = o[0]; }
            for (root = start; (child = 2 * root + 1) < end; root = child) {
                if (child + 1 < end && BEFORE(o[child], o[child + 1])) child++;
                if (!BEFORE(held, o[child])) break;
                o[root] = o[child];
            }
            o[root] = held;
        }
        #undef BEFORE
        #undef LESS""",
    # Michelot's method: average the entries above the level, until no more drop out.
    "simplex_level": """
        $type level = -INFINITY;
        for (int64_t count = $n + 1, kept = $n; kept && kept < count;) {
            $type sums[8] = {0}, total = -1;
            count = level == -INFINITY ? $n + 1 : kept, kept = 0;
            FOR(i, 0, $n - $n % 8, 8) EACH(8) sums[l] += a[i + l] > level ? a[i + l] : 0;
            FOR(i, $n - $n % 8, $n, 1) total += a[i] > level ? a[i] : 0;
            FOR(i, 0, $n, 1) kept += a[i] > level;
            FOR(l, 0, 8, 1) total += sums[l];
            if (!(total / kept > level)) break;
            level = total / kept;
        }
        o[0] = level;""",
    # The upper factor U with UᵀU = A, from A's upper triangle. A pivot that is not positive ends it, and stays.
    "cholesky": """
        FOR(i, 0, $n, 1) FOR(j, 0, $n, 1) o[i * $n + j] = j >= i ? a[i * $n + j] : 0;
        FOR(k, 0, $n, 1) {
            if (!(o[k * $n + k] > 0)) break;
            const $type root = o[k * $n + k] = sqrt$f(o[k * $n + k]);
            FOR(j, k + 1, $n, 1) o[k * $n + j] /= root;
            FOR(i, k + 1, $n, 1) {
                const $type factor = o[k * $n + i];
                if (factor != 0) SAFE FOR(j, i, $n, 1) o[i * $n + j] -= factor * o[k * $n + j];
            }
        }""",
    # Gaussian elimination with partial pivoting. An extra last row holds the pivots, counted from 1 as in LAPACK.
    "lu": """
        FOR(i, 0, $n * $n, 1) o[i] = a[i];
        FOR(k, 0, $n, 1) {
            int64_t pivot = k;
            FOR(i, k + 1, $n, 1) if (fabs$f(o[i * $n + k]) > fabs$f(o[pivot * $n + k])) pivot = i;
            o[$n * $n + k] = ($type)(pivot + 1);
            if (pivot != k) SAFE FOR(j, 0, $n, 1) {
                const $type held = o[k * $n + j];
                o[k * $n + j] = o[pivot * $n + j];
                o[pivot * $n + j] = held;
            }
            if (o[k * $n + k] != 0) FOR(i, k + 1, $n, 1) {
                const $type factor = o[i * $n + k] /= o[k * $n + k];
                SAFE FOR(j, k + 1, $n, 1) o[i * $n + j] -= factor * o[k * $n + j];
            }
        }""",
    # The order of the rows after the exchanges that the pivots name.
    "permutation": """
        FOR(i, 0, $n, 1) o[i] = i;
        FOR(i, 0, $n, 1) if (a[i] >= 1 && a[i] <= $n) {
            const int64_t held = o[i];
            o[i] = o[a[i] - 1];
            o[a[i] - 1] = held;
        }""",
    # X with AX = B for a triangular A. `detail` is 1 if A is upper, plus 2 if its diagonal counts as ones.
    "substitution": """
        FOR(turn, 0, $n, 1) {
            const int64_t i = ($detail & 1) ? $n - 1 - turn : turn;
            $type single[1], *row = $columns == 1 ? single : o + i * $columns;
            FOR(j, 0, $columns, 1) row[j] = b[i * $columns + j];
            FOR(earlier, 0, turn, 1) { /* The newest unknown comes last, so that rows can overlap in time. */
                const int64_t k = ($detail & 1) ? $n - 1 - earlier : earlier;
                SAFE FOR(j, 0, $columns, 1) row[j] -= a[i * $n + k] * o[k * $columns + j];
            }
            FOR(j, 0, $columns, 1) o[i * $columns + j] = ($detail & 2) ? row[j] : row[j] / a[i * $n + i];
        }""",
    # One-sided Jacobi: rotate pairs of rows until their first `detail` entries are orthogonal. The rest go along.
    "orthogonalise": """
        FOR(i, 0, $rows * $n, 1) o[i] = a[i];
        for (int sweep = 0, rotated = 1; rotated && sweep < $sweeps; sweep++) {
            rotated = 0;
            FOR(p, 0, $rows, 1) FOR(q, p + 1, $rows, 1) {
                $type *u = o + p * $n, *v = o + q * $n, uu = 0, vv = 0, uv = 0;
                FOR(j, 0, $detail, 1) { uu += u[j] * u[j]; vv += v[j] * v[j]; uv += u[j] * v[j]; }
                if (!(fabs$f(uv) > $rounding * sqrt$f(uu) * sqrt$f(vv))) continue;
                const $type ratio = (vv - uu) / (2 * uv);
                const $type tangent = copysign$f(1, ratio) / (fabs$f(ratio) + hypot$f(1, ratio));
                const $type cosine = 1 / hypot$f(1, tangent), sine = cosine * tangent;
                SAFE FOR(j, 0, $n, 1) {
                    const $type held = u[j];
                    u[j] = cosine * held - sine * v[j];
                    v[j] = sine * held + cosine * v[j];
                }
                rotated = 1;
            }
        }""",
}

NAMES = _BODIES.keys()
_ON_ROWS = {"cumulative", "argsort", "permutation", "simplex_level"}


def routine(name: str, dtype: DType, shape: Shape, operands: Sequence[Array], detail: Any = 0) -> Array:
    """The array that one of the routines computes."""
    contiguous = [build("copy", x.dtype, x.shape, [x]) if x.op == "view" else x for x in operands]
    return build(name, dtype, shape, contiguous, detail)


def source(array: Array) -> str:
    """The parameters and body of a C function."""
    first, axes = array.operands[0], 1 if array.op in _ON_ROWS else 2
    single = first.dtype.itemsize == 4
    body = Template(_BODIES[array.op]).substitute(
        type=C_TYPES[first.dtype],
        f="f" * single,
        is_float=int(first.dtype.kind == "f"),
        rounding="2e-7f" if single else "4e-16",
        n=first.shape[-1],
        rows=first.shape[-axes],
        columns=array.shape[-1],
        detail=array.detail,
        sweeps=_SWEEPS,
        combined=formula(array.detail, ["total", "next"], array.dtype, array.dtype) if array.op == "cumulative" else "",
    )
    parts = dict(zip("oab", [array, *array.operands], strict=False))
    parameters = [f"{'const ' * (name != 'o')}{C_TYPES[part.dtype]} *restrict {name}" for name, part in parts.items()]
    moves = [f"{name} += {math.prod(part.shape[-axes:])}" for name, part in parts.items()]
    loop = f"for (int64_t h = 0; h < {math.prod(array.shape[:-axes])}; h++, {', '.join(moves)})"
    return f"({', '.join(parameters)}) {{\n{loop} {{{body}\n}}\n}}"


def operations(array: Array) -> int:
    """A rough count of a routine's arithmetic."""
    n = array.operands[0].shape[-1]
    per_entry = {"cumulative": 2, "permutation": 2, "argsort": 8 * n.bit_length(), "orthogonalise": 20 * n}
    if array.op == "simplex_level":
        return 8 * array.operands[0].size
    return array.size * per_entry.get(array.op, 4 + n // 6)
