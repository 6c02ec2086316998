"""Certificates, as users see and keep them."""

import copy
import decimal
import html
import json
import math
import sys
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, TextIO

_LABELS = {
    "problem": "Problem class",
    "algorithm": "Algorithm",
    "start": "Start",
    "stop": "Stopping rule",
    "t_max": "Step limit",
    "precision": "Precision",
    "engine": "Engine",
    "n_prior": "Prior problems",
    "effort": "Effort",
    "kl": "KL(ρ‖π)",
    "log_density_ratio": "ln(dρ/dπ)(α)",
    "seed": "Seed",
}


_SPELLED = {
    "τ": "tau", "δ": "delta", "ρ": "rho", "π": "pi", "α": "alpha", "θ": "theta", "γ": "gamma", "λ": "lambda",
    "‖": "||", "µ": "u", "×": "x",
}  # fmt: skip


def printable(text: str, stream: TextIO | None = None) -> str:
    """`text` in the letters that standard output can encode, which on a Windows pipe are those of cp1252."""
    encoding = getattr(stream or sys.stdout, "encoding", None) or "utf-8"
    letters = (letter if letter.encode(encoding, "ignore") else _SPELLED.get(letter, letter) for letter in text)
    return "".join(letters).encode(encoding, "backslashreplace").decode(encoding)


def outwards(value: float, upper: bool, digits: int = 4) -> str:
    """`value` to so many digits, rounded so that the printed claim is no stronger than the computed one."""
    context = decimal.Context(digits, decimal.ROUND_CEILING if upper else decimal.ROUND_FLOOR)
    return f"{float(context.create_decimal(repr(float(value)))):.12g}"


def percent(share: float) -> str:
    """A lower bound on a share, rounded down."""
    return outwards(float(decimal.Decimal(repr(float(share))) * 100), upper=False) + "%"


@dataclass(frozen=True)
class Claim:
    """One certified statement. `bound` is an upper bound, except for shares of problems and for speed-ups.

    `empirical` is what the certification runs showed, and `delta` is this claim's part of the certificate's δ.
    """

    bound: float
    empirical: float
    delta: float
    method: str
    statement: str
    observed: str
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Certificate(Mapping[str, Claim]):
    """Claims, by name, that all hold with probability at least 1 − delta over the n certification problems.

    Print it for the claims in words, or read one as in `certificate["solved"].bound`. `method` names the kind of
    bound, `about` tells what was certified, and `notes` holds any warnings.
    """

    claims: dict[str, Claim]
    delta: float
    n: int
    method: str
    about: dict[str, Any]
    notes: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> Claim:
        return self.claims[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.claims)

    def __len__(self) -> int:
        return len(self.claims)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, in which an infinite number is None."""
        claims = {name: asdict(claim) for name, claim in self.items()}
        head = {"delta": self.delta, "n": self.n, "method": self.method, "claims": claims}
        return _replace(head | self.about | {"notes": list(self.notes)}, math.inf, None)

    def to_json(self) -> str:
        """`to_dict()` as JSON text."""
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Certificate":
        """The certificate that `to_dict()` gave."""
        about = copy.deepcopy(data)
        claims = {name: Claim(**_replace(claim, None, math.inf)) for name, claim in about.pop("claims").items()}
        delta, n, method, notes = (about.pop(key) for key in ("delta", "n", "method", "notes"))
        return cls(claims, delta, n, method, about, tuple(notes))

    def _headline(self) -> str:
        confidence = f"{(1 - decimal.Decimal(repr(self.delta))).scaleb(2).normalize():f}%"
        return (
            f"With {confidence} confidence, all of the following hold together for new problems drawn from the same "
            f"distribution as the {self.n:,} that were tested. Nothing is promised for any other kind of problem."
        )

    def _facts(self) -> list[tuple[str, str]]:
        facts = [(label, self.about[key]) for key, label in _LABELS.items() if key in self.about]
        facts += [(f"Stage {number}", _stage(stage)) for number, stage in enumerate(self.about.get("stages", ()), 1)]
        split = ", ".join(f"{claim.delta:.3g} for {name}" for name, claim in self.items())
        facts += [("Method", self.method), ("δ", f"{self.delta:g}: {split}")]
        return [(label, f"{value:.4g}" if isinstance(value, float) else str(value)) for label, value in facts]

    def __repr__(self) -> str:
        return printable(self.text())

    def text(self) -> str:
        """The certificate in words. Printing it spells out the symbols that standard output cannot encode."""

        def wrap(text: str, first: str = "") -> str:
            return textwrap.fill(text, 100, initial_indent=first, subsequent_indent=" " * len(first))

        claims = [
            f"{wrap(c.statement, '  * ')}\n{wrap(f'Seen in the tests: {c.observed}.', '    ')}" for c in self.values()
        ]
        facts = [wrap(value, f"  {label:<16}") for label, value in self._facts()]
        return "\n".join(
            [wrap(self._headline()), "", *claims, "", *facts, *(wrap(note, "\n  ! ") for note in self.notes)]
        )

    def _repr_html_(self) -> str:
        def table(rows: list[tuple[str, str]]) -> str:
            cell = '<td style="text-align:left">{}</td>'
            lines = ("".join(cell.format(html.escape(text)) for text in row) for row in rows)
            return (
                '<table class="tex2jax_ignore mathjax_ignore">'
                + "".join(f"<tr>{line}</tr>" for line in lines)
                + "</table>"
            )

        claims = [("Certified", "Seen in the tests"), *((c.statement, c.observed) for c in self.values())]
        notes = "".join(f"<p><b>{html.escape(note)}</b></p>" for note in self.notes)
        return f"<p>{self._headline()}</p>{table(claims)}{table(self._facts())}{notes}"


def _stage(stage: dict[str, Any]) -> str:
    """What one stage of learning gained and paid, as observed and not as certified."""
    paid = stage["paid"]
    price = "no δ" if "nats" not in paid else f"{paid['nats']:.2g} nats, which add {paid['steps']:.2g} to the bound"
    return (
        f"{stage['stage']} gained {stage['gained']:.3g} steps ({stage['steps_before']:.4g} to "
        f"{stage['steps_after']:.4g}), and paid {price}"
    )


def _replace(data: Any, old: Any, new: Any) -> Any:
    if isinstance(data, dict):
        return {key: _replace(value, old, new) for key, value in data.items()}
    if isinstance(data, list):
        return [_replace(value, old, new) for value in data]
    return new if data == old else data
