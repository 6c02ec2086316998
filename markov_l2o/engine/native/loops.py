"""The C of one fused loop."""

import math
from collections.abc import Collection, Sequence

from .access import Access, merged_axes
from .arrays import Array, neutral
from .functions import C_TYPES, WIDE, formula, number
from .fusion import Loop

Pointer = tuple[Array, int]
"""An array in memory, and an offset into it."""

_LANES = (32, 8)
"""A long sum is split into the first number of partial sums and then the second, so that it can use vectors."""


class LoopCode:
    """`lines` use the pointers `o` (the output) and `p0`, `p1`, …, whose targets are `output` and `inputs`.

    They speak of no place in memory, so that equal loops anywhere in a program share one function. With
    `abreast`, each entry that is no constant is a row with one number for each run, and every statement acts on rows.
    """

    def __init__(self, loop: Loop, in_memory: Collection[Array], abreast: bool = False) -> None:
        self._run, self._for_runs = ("[r]", "RUNS ") if abreast else ("", "")
        self._in_memory, self._target = in_memory, loop.target
        self._names: dict[tuple[Array, Access], str] = {}
        self._statements: list[str] = []
        self._strides: list[tuple[int, ...]] = []
        self.inputs: list[Pointer] = []
        target, whole = loop.target, Access.whole(loop.shape)
        values = [self._value(source, whole) for source in loop.sources]
        place = target.detail[loop.part] if target.op == "assemble" else whole
        self.output: Pointer = target, place.offset
        if target.op == "reduce":
            self.lines = self._reduction(loop.shape, *values)
        elif len(values) == 2:
            position, value = values
            value = self._combined(f"o[{position}]{self._run}", value) if target.detail else value
            self.lines = self._nest(loop.shape, place, f"o[{position}]{self._run} = {value};")
        else:
            self.lines = self._nest(loop.shape, place, f"o[@o]{self._run} = {values[0]};")

    def _of_run(self, array: Array) -> str:
        return "" if array.op == "constant" else self._run

    def _pointer(self, array: Array, offset: int) -> str:
        if (array, offset) not in self.inputs:
            self.inputs.append((array, offset))
        return f"p{self.inputs.index((array, offset))}"

    def _value(self, array: Array, access: Access) -> str:
        """A name or number for the entry at the loop's current place. Each operation rounds, in its own statement."""
        if array.op == "literal":
            return number(array.detail, array.dtype)
        if (array, access) in self._names:
            return self._names[array, access]
        if array in self._in_memory:
            text = f"{self._pointer(array, access.offset)}[@{len(self._strides)};]{self._of_run(array)}"
            self._strides.append(access.strides)
        elif array.op == "view":
            return self._value(array.operands[0], access.through(array.detail))  # type: ignore[arg-type]
        elif array.op == "take":
            positions, table = array.operands
            text = f"{self._pointer(table, 0)}[{self._value(positions, access)}]{self._of_run(table)}"
        else:
            operands = [self._value(operand, access) for operand in array.operands]
            wide = array.detail in WIDE and array.size >= _LANES[-1]
            text = formula("wide_" * wide + array.detail, operands, array.operands[-1].dtype, array.dtype)
        name = self._names[array, access] = f"t{len(self._names)}"
        self._statements.append(f"const {C_TYPES[array.dtype]} {name} = {text};")
        return name

    def _combined(self, first: str, second: str) -> str:
        return formula(self._target.detail, [first, second], self._target.dtype, self._target.dtype)

    def _body(self, counters: Sequence[str], strides: Sequence[Sequence[int]], last: str) -> str:
        text = " ".join([*self._statements, last])
        for load, steps in enumerate(strides):
            text = text.replace(f"@{load};", _index(counters, steps))
        return f"{self._for_runs}{{ {text} }}"

    def _nest(self, shape: tuple[int, ...], place: Access, last: str) -> list[str]:
        sizes, (written, *read) = merged_axes(shape, [place.strides, *self._strides])
        counters = [f"i{axis}" for axis in range(len(sizes))]
        heads = [f"FOR({counter}, 0, {size}, 1)" for counter, size in zip(counters, sizes, strict=True)]
        return [" ".join([*heads, self._body(counters, read, last.replace("@o", _index(counters, written)))])]

    def _reduction(self, shape: tuple[int, ...], value: str) -> list[str]:
        """The order of the terms follows from the shape alone."""
        (outer, count, inner), dtype = shape, self._target.dtype
        kind, start = C_TYPES[dtype], number(neutral(self._target.detail, dtype).detail, dtype)

        run, runs, each = self._run, self._for_runs, "UNROLLED" if self._run else "EACH"

        def add_to(total: str, term: str = "k") -> str:
            total += run
            return self._body(["i", term, "j"], self._strides, f"{total} = {self._combined(total, value)};")

        if inner > 1:
            return [
                f"FOR(i, 0, {outer * inner}, 1) {runs}o[i]{run} = {start};",
                f"FOR(i, 0, {outer}, 1) FOR(k, 0, {count}, 1) FOR(j, 0, {inner}, 1) {add_to(f'o[i * {inner} + j]')}",
            ]
        widths = [lanes for lanes in _LANES if count >= lanes * (4 if lanes == _LANES[0] else 1)] + [1]
        lines = [
            f"FOR(i, 0, {outer}, 1) {{",
            f"{kind} s[{widths[0]}]{'[ABREAST]' * bool(run)};",
            f"{each}({widths[0]}) {runs}s[l]{run} = {start};",
        ]
        done = 0
        for lanes, fewer in zip(widths, [*widths[1:], 1], strict=True):
            if (stop := count - (count - done) % lanes) > done:
                lines.append(f"FOR(k, {done}, {stop}, {lanes}) {each}({lanes}) {add_to('s[l]', '(k + l)')}")
            halves = (lanes >> i for i in range(1, 1 + int(math.log2(lanes // fewer))))
            lines += [
                f"{each}({half}) {runs}s[l]{run} = {self._combined(f's[l]{run}', f's[l + {half}]{run}')};"
                for half in halves
            ]
            done = stop
        return [*lines, f"{runs}o[i]{run} = s[0]{run};", "}"]


def _index(counters: Sequence[str], strides: Sequence[int]) -> str:
    terms = [
        name if stride == 1 else f"{name} * {stride}" for name, stride in zip(counters, strides, strict=True) if stride
    ]
    return " + ".join(terms) or "0"
