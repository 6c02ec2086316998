"""Turning a failure in users' code into a message that names its line."""

import numbers
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_LIBRARIES = (str(Path(__file__).parent), *(sysconfig.get_path(name) for name in ("stdlib", "purelib")), "<frozen")


class MistakeError(ValueError):
    """A mistake in a problem or an algorithm, whose message already names the cause and the mend."""


def describe(error: BaseException) -> str:
    """One line with the error and the innermost line of users' code that led to it."""
    lines = str(error).strip().splitlines()
    message = f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_LIBRARIES)]
    if not frames:
        return message
    return f"{message} ({Path(frames[-1].filename).name}, line {frames[-1].lineno}: {frames[-1].line})"


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Report any failure inside the block as a mistake in `what`."""
    try:
        yield
    except MistakeError:
        raise
    except Exception as error:
        raise MistakeError(f"{what} failed with {describe(error)}") from error


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    """`value` as an int, after checking its range."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} = {int(value):,} is above the limit of {most:,}; use a smaller {name}")
    return int(value)
