"""Matrix products: how their operands are laid out, and their C.

There are two forms. In the first, each row of the result is a sum of rows of B, added in order. In the second, each
entry is a dot product, summed in a fixed number of lanes. So the blocks that suit a processor's registers, and the
runs that share one pass over a constant matrix, do not change a single bit of any result.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .access import Access
from .arrays import Array, assemble, build, literal, permute, reduce, reshape, view
from .functions import C_TYPES

VECTOR_BYTES = 64
"""A cache line, and the widest register."""

RUNS_TOGETHER = 4
"""Runs that share a pass over a constant matrix. Four make the arithmetic, and not the cache, the limit."""

_TWO_COPIES_BYTES = 200_000
"""A matrix up to this size is kept in the layout that suits each product. Two of a larger one leave the cache."""

_ONE_COPY_IN_FIRST_CACHE = range(24_000, 40_001)
"""Bytes of a matrix that fits a first-level cache of 48 KB once, but not twice."""

_SKIPPING_BYTES = 80_000
"""From this size of a matrix, it pays to look for zeros in the vector."""

_LEAST_SHARED = 512
"""Entries of a constant matrix from which sharing it between runs repays the bookkeeping."""

_MOST_SUMS_ABREAST = 12
"""Sums that a product of runs abreast keeps in registers. Each fills one."""

_SPARSE_ROWS = range(128, 8193)
"""Lengths of a vector for which listing its non-zero entries is worth while, and the list fits on the stack."""


class Form(NamedTuple):
    """`padded`: B's rows may be read up to a whole vector. `skips_zeros`: B is finite, so zeros of A add nothing."""

    dots: bool = False
    padded: bool = False
    skips_zeros: bool = False


def _lanes(array: Array) -> int:
    return VECTOR_BYTES // array.dtype.itemsize


def _flipped(array: Array) -> Array:
    return permute(array, (0, 2, 1))


def _padded(array: Array) -> Array:
    """A copy whose rows are filled with zeros up to a whole number of vectors."""
    shape = (*array.shape[:2], math.ceil(array.shape[2] / _lanes(array)) * _lanes(array))
    if (numbers := array.numbers) is not None:
        entries = np.pad(numbers, [(0, 0), (0, 0), (0, shape[2] - array.shape[2])])
        return reshape(build("constant", array.dtype, [entries.size], detail=entries.flatten()), shape)
    strides, rest = Access.whole(shape).strides, (*shape[:2], shape[2] - array.shape[2])
    zeros = Access(rest, strides, array.shape[2]), literal(0, array.dtype, rest)
    return _with_unit_stride(assemble(shape, [zeros, (Access(array.shape, strides), array)]))


def _with_unit_stride(array: Array) -> Array:
    return array if array.access.strides[2] == 1 else build("copy", array.dtype, array.shape, [array])


def _shares_a_copy(b: Array) -> bool:
    """Whether to take dot products with the copy of a constant matrix that the transposed product reads as rows.

    A large matrix gives its rows to the longer vector, which is more often sparse. A small one takes the fewer dot
    products, since each ends in a sum across lanes.
    """
    (k, n), size = b.shape[1:], b.size * b.dtype.itemsize
    if size <= _TWO_COPIES_BYTES and size not in _ONE_COPY_IN_FIRST_CACHE:
        return False
    return b.access.strides[1] == 1 if k == n else (k < n) == (size > _TWO_COPIES_BYTES)


def product(a: Array, b: Array) -> Array:
    """The products of two batches of matrices, of shapes (batch, m, k) and (batch, k, n)."""
    (batch, m, k), n = a.shape, b.shape[2]
    if k <= 1 or m * n <= 1 or a.dtype.kind != "f" or not batch:
        terms = reshape(a, (batch, m, 1, k)) * reshape(_flipped(b), (batch, 1, n, k))
        return reduce("add", terms, [3])
    if n < min(m, _lanes(a)):
        return _flipped(product(_flipped(b), _flipped(a)))
    numbers, large = b.numbers, k * n * b.dtype.itemsize > _TWO_COPIES_BYTES
    if numbers is not None and m == 1 and _shares_a_copy(b):
        form, a, b = Form(dots=True), _padded(a), _flipped(_padded(_flipped(b)))
    elif numbers is not None:
        skips_zeros = k * n * b.dtype.itemsize > _SKIPPING_BYTES and m == 1 and bool(np.isfinite(numbers).all())
        form, b = Form(padded=True, skips_zeros=skips_zeros), _padded(b)
        b = view(b, (batch, k, n), Access.whole(b.shape).strides)
    elif b.access.strides[1] == 1 and m == 1 and k >= _lanes(a) and (b.varies or large):
        form, a = Form(dots=True), _with_unit_stride(a)
    else:
        form, b = Form(), _with_unit_stride(b)
    return build("product", a.dtype, (batch, m, n), [a, b], form)


def is_shared(array: Array) -> bool:
    """Whether this is a product in which several runs gain by reading the matrix together."""
    if array.op != "product" or not array.varies or array.shape[:2] != (1, 1):
        return False
    return array.operands[1].base.op == "constant" and array.operands[1].size >= _LEAST_SHARED


def _blocks(total: int, most: int) -> Iterator[tuple[int, int, int]]:
    """Cut range(total) into nearly equal blocks of at most `most`: (start, stop, size) for each stretch of one size."""
    count = math.ceil(total / most)
    size, longer = divmod(total, count)
    middle = longer * (size + 1)
    yield from (part for part in ((0, middle, size + 1), (middle, total, size)) if part[0] < part[1])


def source(array: Array, registers: int, runs: int = 1) -> str:
    """The parameters and body of a C function for the product, in one run or in several that share B."""
    (a, b), (batch, m, n), kind = array.operands, array.shape, C_TYPES[array.dtype]
    pointers = [f"{kind} *restrict o{run}, const {kind} *restrict a{run}" for run in range(runs)]
    (a_batch, a_row, _), b_batch = a.access.strides, b.access.strides[0]
    lines = []
    for start, stop, size in _blocks(m, min(RUNS_TOGETHER, registers // 2)):
        rows = [
            (f"(o{run} + h * {m * n} + (i + {row}) * {n})", f"(a{run} + h * {a_batch} + (i + {row}) * {a_row})")
            for run in range(runs)
            for row in range(size)
        ]
        body = (_dots if array.detail.dots else _rows)(array, rows, f"(b + h * {b_batch})", registers // len(rows) or 1)
        lines += [f"FOR(h, 0, {batch}, 1) FOR(i, {start}, {stop}, {size}) {{", *body, "}"]
    return f"({', '.join(pointers)}, const {kind} *restrict b) {{\n" + "\n".join(lines) + "\n}"


def _rows(array: Array, rows: Sequence[tuple[str, str]], b: str, most: int) -> list[str]:
    (a, matrix), n, kind, form = array.operands, array.shape[2], C_TYPES[array.dtype], array.detail
    lanes = _lanes(array) if form.padded else min(_lanes(array), 2 ** (n.bit_length() - 1))
    count, step, row_stride = a.shape[2], a.access.strides[2], matrix.access.strides[1]
    lines, loop = [], f"FOR(k, 0, {count}, 1) {{"
    if form.skips_zeros and len(rows) == 1 and count in _SPARSE_ROWS:
        lines += [
            f"uint16_t used[{count}]; int64_t count = 0;",
            f"FOR(k, 0, {count}, 1) {{ used[count] = (uint16_t)k; count += {rows[0][1]}[k * {step}] != 0; }}",
        ]
        loop = "FOR(u, 0, count, 1) { const int64_t k = used[u];"
    *stretches, (start, stop, size) = _blocks(math.ceil(n / lanes), most)
    stretches += [(start, stop - size, size), (stop - size, stop, size)] if n % lanes else [(start, stop, size)]
    for start, stop, size in (stretch for stretch in stretches if stretch[0] < stretch[1]):
        # The last vector of a row is cut short if B is padded. Otherwise it overlaps the one before.
        excess = [max((stop - size + v + 1) * lanes - n, 0) for v in range(size)]
        places = [f"j + {v * lanes - (0 if form.padded else excess[v])} + l" for v in range(size)]
        widths = [lanes - (excess[v] if form.padded else 0) for v in range(size)]
        sums = [(r, v) for v in range(size) for r in range(len(rows))]
        lines += [
            f"FOR(j, {start * lanes}, {stop * lanes}, {size * lanes}) {{",
            f"{kind} " + ", ".join(f"s{r}_{v}[{lanes}] = {{0}}" for r, v in sums) + ";",
            loop,
            f"const {kind} *row = {b} + k * {row_stride};",
            *(f"const {kind} x{r} = {row}[k * {step}];" for r, (_, row) in enumerate(rows)),
            *(f"EACH({lanes}) s{r}_{v}[l] += x{r} * row[{places[v]}];" for r, v in sums),
            "}",
            *(f"EACH({widths[v]}) {rows[r][0]}[{places[v]}] = s{r}_{v}[l];" for r, v in sums),
            "}",
        ]
    return lines


def _dots(array: Array, rows: Sequence[tuple[str, str]], b: str, most: int) -> list[str]:
    (a, matrix), n, kind, lanes = array.operands, array.shape[2], C_TYPES[array.dtype], _lanes(array)
    count, column_stride = a.shape[2], matrix.access.strides[2]
    whole, lines = count - count % lanes, []
    # One run waits for the cache, which is quickest at a single stream. Several wait for arithmetic.
    for start, stop, size in _blocks(n, min(most, len(rows))):
        sums = [(r, c) for c in range(size) for r in range(len(rows))]
        terms = {(r, c): f"{rows[r][1]}[k + l] * column[{c * column_stride} + k + l]" for r, c in sums}
        lines += [
            f"FOR(j, {start}, {stop}, {size}) {{",
            f"const {kind} *column = {b} + j * {column_stride};",
            f"{kind} " + ", ".join(f"s{r}_{c}[{lanes}] = {{0}}" for r, c in sums) + ";",
            f"FOR(k, 0, {whole}, {lanes}) {{",
            *(f"EACH({lanes}) s{r}_{c}[l] += {terms[r, c]};" for r, c in sums),
            "}",
        ]
        for r, c in sums:
            halves = (lanes >> i for i in range(1, lanes.bit_length()))
            lines += [f"EACH({half}) s{r}_{c}[l] += s{r}_{c}[l + {half}];" for half in halves]
            if whole < count:
                lines.append(f"FOR(k, {whole}, {count}, 1) EACH(1) s{r}_{c}[0] += {terms[r, c]};")
            lines.append(f"{rows[r][0]}[j + {c}] = s{r}_{c}[0];")
        lines.append("}")
    return lines


def body_abreast(array: Array) -> str:
    """The first form for runs abreast, with the same terms in the same order."""
    (a, b), (batch, m, n) = array.operands, array.shape
    width = max(size for size in range(1, _MOST_SUMS_ABREAST + 1) if n % size == 0)

    def entry(name: str, part: Array, *counters: str) -> str:
        place = " + ".join(map("{} * {}".format, counters, part.access.strides))
        return f"{name}[{place}]" + "[r]" * (part.base.op != "constant")

    term = f"{entry('a', a, 'h', 'i', 'k')} * {entry('b', b, 'h', 'k', '(j + l)')}"
    return (
        f"FOR(h, 0, {batch}, 1) FOR(i, 0, {m}, 1) FOR(j, 0, {n}, {width}) {{\n"
        f"{C_TYPES[array.dtype]} s[{width}][ABREAST] = {{0}};\n"
        f"FOR(k, 0, {a.shape[2]}, 1) RUNS UNROLLED({width}) s[l][r] += {term};\n"
        f"UNROLLED({width}) RUNS o[(h * {m} + i) * {n} + j + l][r] = s[l][r]; }}"
    )
