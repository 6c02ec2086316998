"""The C99 of a program: the types `constants` and `work`, and the functions `begin` and `step`.

All of a run's memory is in its `work`, which has two states: a step reads the current one and writes the other.
"""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from importlib import resources

from . import cost, products, routines
from .access import Access
from .arrays import Array, build
from .branches import guards
from .fusion import GIVEN, Fusion, loops
from .layout import Region, field, parameter
from .loops import LoopCode, Pointer
from .program import Program

_MACROS = """\
#define FOR(i, start, stop, step) for (int64_t i = (start); i < (stop); i += (step))
#if defined(__clang__)
#pragma clang diagnostic ignored "-Wpass-failed"
#define PRAGMA(text) _Pragma(#text)
#define SAFE PRAGMA(clang loop vectorize(assume_safety))
#define EACH(n) PRAGMA(clang loop vectorize_width(n) unroll(disable)) FOR(l, 0, n, 1)
#else
#define SAFE
#define EACH(n) FOR(l, 0, n, 1)
#endif
#if defined(__clang__)
#define APART static __attribute__((noinline, min_vector_width(512)))
#elif defined(__GNUC__)
#define APART static __attribute__((noinline))
#else
#define APART static
#endif
"""
"""EACH runs over the lanes of one vector. Unless it is told their number, Clang takes two to three times as long over a
product on a processor that prefers narrower vectors. The hint lets it reorder a sum across lanes, so EACH holds none.
"""

ABREAST = 8
"""Runs that share the lanes of a vector register, where each alone is too small to fill them."""

_ABREAST_MACROS = f"""\
#define ABREAST {ABREAST}
#define RUNS _Pragma("clang loop vectorize(assume_safety) vectorize_width({ABREAST}) unroll(disable)") \\
    FOR(r, 0, ABREAST, 1)
#define UNROLLED(n) _Pragma("clang loop unroll(full)") FOR(l, 0, n, 1)
"""

HEADER_BYTES = 64
"""`work` starts with the number of its current state, and room for the driver's own notes."""

_STATEMENTS_PER_FUNCTION = 120
"""The compiler's time grows faster than a function's length, so a long program is cut into many."""

_NOW, _NEXT = "w->states[w->turn]", "w->states[!w->turn]"


def preamble(text: str) -> str:
    """What must come before the `text` of a source."""
    return (
        _MACROS
        + _ABREAST_MACROS * ("ABREAST" in text)
        + resources.files(__package__).joinpath("elementary.c").read_text("ascii") * ("wide_" in text)
    )


def _for_each_run(statements: str) -> str:
    return f"FOR(run, 0, count, 1) {{ work *w = runs[run]; {statements} }}"


class Source:
    """`registers` is the number of vectors that a product may hold. With `together`, `step` takes several runs.

    With `abreast`, one `work` holds `ABREAST` runs. Each does the very arithmetic that it would do alone.
    """

    def __init__(self, program: Program, registers: int, together: bool, abreast: bool = False) -> None:
        self.program, self._registers, self.abreast = program, registers, abreast
        self.constants, self.state, self.scratch = Region(), *(Region(ABREAST if abreast else 1) for _ in range(2))
        self._homes: dict[Array, tuple[str, Array]] = {}
        self._functions: dict[str, str] = {}
        results = self._results()
        self._guards = {} if abreast else guards(results)
        # A skipped array holds stale numbers, which must never be used as places to read from.
        self._fusion = Fusion(results, (array for array in self._guards if array.op == "take"))
        closing = self._closing()
        once, once_closing, stepping, step_closing = (
            [array for array in self._fusion.stored if (array.varies, array in closing) == kind]
            for kind in itertools.product((False, True), repeat=2)
        )
        self._allocate([*once, *once_closing], [*stepping, *step_closing])
        self.shared = {
            array for array in stepping if together and products.is_shared(array) and array not in self._guards
        }
        self.work_bytes = HEADER_BYTES + 2 * self.state.bytes + self.scratch.bytes
        usual = [array for array in stepping if not self._guards.get(array, (None, False))[1]]
        self.seconds = [cost.seconds(self._fusion, part) for part in (once, usual)]
        """The modelled time of a run's start, and of one step while no flag is set."""
        begin, step = self._calls(once), self._step(stepping)
        if closing:
            begin += f" if ({self._has_ended(_NOW)}) {{ {self._calls(once_closing)} }}"
            step += "\n" + _for_each_run(f"if ({self._has_ended(_NEXT)}) {{ {self._calls(step_closing)} }}")
        self.text = "\n".join(
            [
                f"typedef struct {{ {self.constants.declaration()} }} constants;",
                f"typedef struct {{ {self.state.declaration()} }} state;",
                f"typedef struct {{ int64_t turn, notes[7]; state states[2]; {self.scratch.declaration()} }} work;",
                *(f"APART void {name}{code}" for code, name in self._functions.items()),
                f"static void begin(const constants *c, work *w) {{ {begin} }}",
                f"static void step(const constants *c, work *const *runs, int64_t count) {{\n{step}\n}}",
            ]
        )

    def _results(self) -> list[Array]:
        """The arrays that fill the state, at the start and after a step."""
        for number, slot in enumerate(self.program.slots):
            self.state.add(slot.current)
            self._homes[slot.current] = _NOW, slot.current
            first = build("result", slot.first.dtype, slot.first.shape, [slot.first], number)
            following = slot.following
            if following.access == Access.whole(following.shape) and following.size == following.base.size:
                following = following.base
            if not following.varies or following.op in GIVEN or following in self._homes:
                following = Array("result", following.dtype, following.shape, (following,), number, varies=True)
            self._homes |= {first: (_NOW, slot.current), following: (_NEXT, slot.current)}
        return [array for array in self._homes if array.op != "state" and array.size]

    def _closing(self) -> set[Array]:
        """The arrays that only the last values of the `last_only` slots need, in the same call as those are made."""
        last = {self.program.slots[number].current for number in self.program.last_only}
        needed = {array for array, (_, slot) in self._homes.items() if slot not in last}
        closing = set()
        for array in reversed(self._fusion.stored):
            if array not in needed:
                closing.add(array)
            needed.update(read for read in self._fusion.reads[array] if array in needed or read.varies != array.varies)
        return closing

    def _has_ended(self, state: str) -> str:
        """Of runs abreast, the driver's second note has a bit for each that was still going."""
        slot = self.program.slots[0].current
        status = f"{state}.{field(slot.dtype)}[{self.state.places[slot]}]"
        return (
            " | ".join(f"(w->notes[1] >> {r} & {status}[{r}] != 0)" for r in range(ABREAST)) if self.abreast else status
        )

    @property
    def can_go_abreast(self) -> bool:
        stored = self._fusion.stored
        return not any(a.op in routines.NAMES or (a.op == "product" and a.detail.dots) for a in stored)

    def _calls(self, arrays: Sequence[Array]) -> str:
        return " ".join(f"{name}(c, w);" for name in self._parts(arrays))

    def _allocate(self, once: Sequence[Array], stepping: Sequence[Array]) -> None:
        """Temporaries share memory. Inputs, and what the start computes for the steps, keep theirs."""
        reads = self._fusion.reads
        last_reader = {read: array for array in (*once, *stepping) for read in reads[array]}
        for array in (*self.program.inputs, *self.program.noise):
            self.scratch.add(array)
        for array in (*once, *stepping):
            if array not in self._homes:
                self.scratch.add(array)
            for read in reads[array]:
                if read.op == "constant" and read not in self.constants.places:
                    self.constants.add(read)
                temporary = read.op not in GIVEN and read not in self._homes and read.varies == array.varies
                if temporary and last_reader[read] is array:
                    self.scratch.release(read)

    def entry(self, array: Array, offset: int = 0) -> str:
        """One entry of an array in memory, for the run `w`."""
        if array in self._homes:
            region, slot = self._homes[array]
            return f"{region}.{field(array.dtype)}[{self.state.places[slot] + offset}]"
        region, places = ("c", self.constants.places) if array.op == "constant" else ("w", self.scratch.places)
        return f"{region}->{field(array.dtype)}[{places[array] + offset}]"

    def _function(self, code: str) -> str:
        return self._functions.setdefault(code, f"f{len(self._functions)}")

    def _call(self, code: str, pointers: Iterable[Pointer]) -> str:
        return f"{self._function(code)}({', '.join('&' + self.entry(*pointer) for pointer in pointers)});"

    def _pointers(self, array: Array) -> list[Pointer]:
        return [(array, 0), *((operand.base, operand.access.offset) for operand in array.operands)]

    def _statements(self, array: Array) -> list[str]:
        if array.op == "product" and self.abreast:
            named = zip("oab", self._pointers(array), strict=True)
            head = ", ".join(parameter(name, part, True) for name, (part, _) in named)
            return [self._call(f"({head}) {{\n{products.body_abreast(array)}\n}}", self._pointers(array))]
        if array.op == "product":
            return [self._call(products.source(array, self._registers), self._pointers(array))]
        if array.op in routines.NAMES:
            return [self._call(routines.source(array), self._pointers(array))]
        statements = []
        for loop in loops(array):
            code = LoopCode(loop, self._fusion.reads[array], self.abreast)
            text = "\n".join(code.lines)
            pointers = {"o": code.output} | {f"p{i}": pointer for i, pointer in enumerate(code.inputs)}
            if math.prod(loop.shape) == 1:  # A call would cost more than the arithmetic.
                statements.append(self._inline(text, pointers))
                continue
            parameters = (parameter(name, part, self.abreast) for name, (part, _) in pointers.items())
            statements.append(self._call(f"({', '.join(parameters)}) {{\n{text}\n}}", pointers.values()))
        return statements

    def _inline(self, text: str, pointers: dict[str, Pointer]) -> str:
        return re.sub(r"\b(o|p\d+)\[", lambda match: f"(&{self.entry(*pointers[match[1]])})[", text)

    def _guarded(self, array: Array, statement: str) -> str:
        if array not in self._guards:
            return statement
        flag, value = self._guards[array]
        return f"if ({'!' * (not value)}{self.entry(flag)}) {{ {statement} }}"

    def _parts(self, arrays: Sequence[Array]) -> list[str]:
        """The names of functions of `c` and `w` that compute these arrays."""
        statements = [self._guarded(array, statement) for array in arrays for statement in self._statements(array)]
        parts = (
            statements[i : i + _STATEMENTS_PER_FUNCTION] for i in range(0, len(statements), _STATEMENTS_PER_FUNCTION)
        )
        head = "(const constants *restrict c, work *restrict w) {\n(void)c;\n"
        return [self._function(head + "\n".join(part) + "\n}") for part in parts]

    def _step(self, arrays: Sequence[Array]) -> str:
        """Each run takes its turn up to the next shared product, which all then do together."""
        lines: list[str] = []
        waiting: list[Array] = []

        def flush() -> None:
            lines.extend(_for_each_run(f"{name}(c, w);") for name in self._parts(waiting))
            waiting.clear()

        for array in arrays:
            if array not in self.shared:
                waiting.append(array)
                continue
            flush()
            *own, matrix = ("&" + self.entry(*pointer) for pointer in self._pointers(array))
            runs = range(products.RUNS_TOGETHER)
            arguments = [pointer.replace("w->", f"runs[{run}]->") for run in runs for pointer in own]
            name = self._function(products.source(array, self._registers, len(runs)))
            alone = _for_each_run(*self._statements(array))
            lines.append(f"if (count == {len(runs)}) {name}({', '.join(arguments)}, {matrix}); else {alone}")
        flush()
        return "\n".join(lines)
