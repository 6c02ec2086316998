"""Instances and solutions as tables, with a row for each instance."""

import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

MAX_BYTES = 2 * 10**9
"""Beyond it, an .npy file is the better form."""

_SEPARATORS, _LINES_LOOKED_AT = ("\t", ";", ",", "|"), 50
_MISSING = {"", "na", "nan", "n/a", "#n/a", "null", "none"}
_NUMBER = r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?|[-+]?inf(?:inity)?"
_GROUPED = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
"""A number such as 1,234, whose mark could separate thousands."""


class Sheet(NamedTuple):
    """The entries of θ, and the text of the other columns."""

    theta: dict[str, NDArray[Any]]
    carried: pd.DataFrame


def _is_number(text: str) -> bool:
    return re.fullmatch(_NUMBER, text.strip().lower()) is not None


def _cells(path: Path) -> pd.DataFrame:
    """All the cells as text, indexed by their row in the file, without a title and without blank rows and columns."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is above the limit of {MAX_BYTES / 1e9:g} GB for a table; save it as .npy")
    try:
        text = path.read_text("utf-8-sig")
        lines = list(itertools.islice(filter(str.strip, io.StringIO(text)), _LINES_LOOKED_AT))
        widths = {mark: Counter(map(len, csv.reader(lines, delimiter=mark))) for mark in _SEPARATORS}
        # Decimal commas split a line too, so a comma is the separator only if no semicolon or tab is.
        mark = next((mark for mark in _SEPARATORS if 2 * widths[mark][1] < len(lines)), ",")
        width = max((line.count(mark) for line in io.StringIO(text)), default=0) + 1
        options: Any = {"header": None, "names": range(width), "dtype": str, "na_filter": False}
        cells = pd.read_csv(io.StringIO(text), sep=mark, skip_blank_lines=False, **options).fillna("")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path} cannot be read as a table ({error})") from error
    filled = cells.apply(lambda column: column.str.strip() != "")
    counts = filled.sum(axis=1).to_numpy()
    if not counts.any():
        raise ValueError(f"{path} is empty")
    is_body = np.maximum.accumulate(2 * counts > counts.max()) & (counts > 0)
    cells.index += 1
    return cells.loc[is_body, filled[is_body].any().to_numpy()]


def _numbers(cells: pd.DataFrame, path: Path) -> NDArray[np.float64]:
    text = pd.Series(cells.to_numpy().ravel()).str.strip().str.lower().str.replace("\N{MINUS SIGN}", "-")

    def refuse(bad: Any, cause: str) -> ValueError:
        row, column = divmod(int(np.argmax(bad)), cells.shape[1])
        return ValueError(
            f"{path}, row {cells.index[row]}, column {cells.columns[column]!r}: {cells.iat[row, column]!r} {cause}"
        )

    missing = text.isin(_MISSING)
    if (bad := ~missing & ~text.str.fullmatch(_NUMBER)).any():
        raise refuse(bad, "is not a plain number; remove any unit or thousands separator, or name the column with --id")
    commas, points = text.str.contains(",", regex=False), text.str.contains(".", regex=False)
    if commas.any() and points.any():
        raise refuse(
            commas, "has a comma, but other numbers have a point; use one decimal mark, and none for thousands"
        )
    if commas.any() and text[commas].str.fullmatch(_GROUPED).all():
        raise refuse(
            commas, "is ambiguous, since its comma may separate thousands; save the numbers with a decimal point"
        )
    values = text.mask(missing, "nan").str.replace(",", ".", regex=False).to_numpy(dtype=object).astype(np.float64)
    return values.reshape(cells.shape)


def _columns_of(key: str, size: int, names: Sequence[str]) -> list[str] | None:
    """The column of that name, or those that add a number to it, such as y0, y_1 or y[2], in their numbers' order."""
    pattern = re.compile(rf"{re.escape(key)}(?:[ _.\[]?(\d+)\]?)?", re.IGNORECASE)
    places = {name: int(match[1] or -1) for name in names if (match := pattern.fullmatch(name))}
    if size == 1 and key in places:
        return [key]
    return sorted(places, key=places.__getitem__) if len(places) == size else None


def _points(size: int, cells: pd.DataFrame, free: list[str]) -> list[str] | None:
    """The columns of the one entry that is left: all that are free, all numeric ones, or all with names of one kind."""
    first = cells[free].head(_LINES_LOOKED_AT).map(str.strip)
    numeric = [name for name in free if all(_is_number(cell) or cell.lower() in _MISSING for cell in first[name])]
    kinds = {name: "0" if _is_number(name) else re.sub(r"[-+]?[\d.,]+", "0", name) for name in free}
    alike = [[name for name in free if kinds[name] == kind] for kind in set(kinds.values()) if "0" in kind]
    fitting = [names for names in alike if len(names) == size]
    if len(fitting) == 1:
        return fitting[0]
    # A run of like names that is one short shows a missing column, which a numeric identifier must not fill.
    is_short = any(size / 2 < len(names) < size for names in alike)
    return numeric if len(numeric) == size and not is_short else None


def _ends_in_a_note(cells: pd.DataFrame) -> bool:
    """Whether the last row has text in its first cell alone, where no other row is so bare.

    Where others are, the file has instances with no data, such as the voxels outside a mask.
    """
    is_bare = (cells.iloc[:, 1:] == "").all(axis=1).to_numpy()
    return cells.shape[1] > 1 and is_bare[-1] and not is_bare[:-1].any() and not _is_number(cells.iat[-1, 0])


def _ends_in_totals(values: NDArray[Any]) -> bool:
    """Three rows that add up to a fourth, in three columns, do not do so by chance."""
    with np.errstate(invalid="ignore"):
        sums = np.nansum(values[:-1], axis=0)
    return bool(len(values) > 3 and np.count_nonzero(sums) >= 3 and np.allclose(values[-1], sums, 1e-6, 0))


def _named(cells: pd.DataFrame, path: Path, sizes: Sequence[int], x: Sequence[float] | None) -> pd.DataFrame:
    """The rows of data, under the header's names. A first row of numbers is a header only if it counts, or is `x`."""
    head = [cell.strip() for cell in cells.iloc[0]]
    numbers = [float(cell.replace(",", ".")) for cell in head if _is_number(cell)]
    headers = [
        header
        for header in (range(len(numbers)), range(1, len(numbers) + 1), x)
        if header and len(header) == len(numbers) > 1
    ]
    is_axis = any(np.allclose(numbers, header, 1e-3, 0) for header in headers)
    if is_axis or 2 * len(numbers) < sum(cell.lower() not in _MISSING for cell in head):
        return cells.iloc[1:].set_axis([name or f"column {i}" for i, name in enumerate(head, 1)], axis=1)
    if [len(head)] == sizes:
        return cells.set_axis([f"column {i}" for i in range(1, len(head) + 1)], axis=1)
    raise ValueError(f"{path}, row {cells.index[0]}, holds numbers where the columns' names should be; add a header")


def read(path: Path, shapes: Mapping[str, Sequence[int]], ids: Collection[str], x: Sequence[float] | None) -> Sheet:
    """The entries of θ with these `shapes`. `ids` names columns that are not data, and `x` is a curve's abscissa."""
    cells, sizes = _cells(path), {key: math.prod(shape) for key, shape in shapes.items()}
    cells = _named(cells, path, list(sizes.values()), x)
    names = list(cells.columns)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{path} has more than one column {repeated[0]!r}; rename or drop the duplicates")
    if unknown := [name for name in ids if name not in names]:
        raise ValueError(f"{path} has no column {unknown[0]!r}; its columns are {names[:12]}")
    if cells.empty:
        raise ValueError(f"{path} has a header, but no rows")

    free = [name for name in names if name not in ids]
    found = {key: _columns_of(key, size, free) for key, size in sizes.items()}
    free = [name for name in free if not any(name in (columns or ()) for columns in found.values())]
    left = [key for key in found if found[key] is None]
    if len(left) == 1 and sizes[left[0]] > 1:
        found[left[0]] = _points(sizes[left[0]], cells, free)
    for key in (key for key in found if found[key] is None):
        raise ValueError(
            f"{path} needs {sizes[key]} column(s) for θ[{key!r}], and it is not clear which of {free[:6]}… they are; "
            f"name them {key}_0, {key}_1 and so on, or name each of the others with --id"
        )
    used = [name for columns in found.values() for name in columns or ()]
    values = _numbers(cells[used], path)
    if _ends_in_a_note(cells):
        raise ValueError(
            f"{path}, row {cells.index[-1]}, holds nothing but {cells.iat[-1, 0]!r}, which may be a note and no "
            "instance; delete that row, or write NA in its empty cells"
        )
    if _ends_in_totals(values):
        raise ValueError(f"{path}, row {cells.index[-1]}, holds the sums of the rows above it; delete that row")
    parts = np.split(values, np.cumsum(list(sizes.values()))[:-1], axis=1)
    theta = {key: part.reshape(len(cells), *shapes[key]) for key, part in zip(sizes, parts, strict=True)}
    return Sheet(theta, cells.drop(columns=used).reset_index(drop=True))


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) and not _is_number(cell) else cell


def write(path: Path, fields: Mapping[str, NDArray[Any]], carried: pd.DataFrame | None) -> None:
    """`fields` have a row for each instance. A carried column keeps its name, and a field that has it too gives way."""
    carried = pd.DataFrame() if carried is None else carried.map(_as_text).rename(columns=_as_text)
    columns = {}
    for name, values in fields.items():
        for i, column in enumerate(values.reshape(len(values), -1).T):
            label = _as_text(name if values.ndim == 1 else f"{name}_{i}")
            columns[f"solution.{label}" if label in carried else label] = column
    pd.concat([carried, pd.DataFrame(columns)], axis=1).to_csv(path, index=False, quoting=csv.QUOTE_NONNUMERIC)
