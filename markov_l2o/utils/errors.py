"""Turning a failure in users' code into a message that names its line."""

import functools
import itertools
import linecache
import numbers
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

_LIBRARIES = (str(Path(__file__).parents[1]), *(sysconfig.get_path(name) for name in ("stdlib", "purelib")), "<frozen")
_ENGINE = str(Path(__file__).parents[1] / "engine")
_REPLAY = str(Path(_ENGINE, "graph.py"))
_PLUMBING = (_ENGINE, str(Path(__file__).with_name("precision.py")), str(Path(sysconfig.get_path("purelib"), "torch")))


class MistakeError(ValueError):
    """A mistake in a problem or an algorithm, whose message already names the cause and the mend."""


def describe(error: BaseException) -> str:
    """One line with the error and the innermost line of users' code that led to it."""
    lines = str(error).strip().splitlines()
    message = f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_LIBRARIES)]
    if not frames:
        return message
    return f"{message} ({_place(frames[-1].filename, frames[-1].lineno or 0)})"


@functools.lru_cache(maxsize=1024)
def _place(filename: str, number: int) -> str:
    return f"{Path(filename).name}, line {number}: {linecache.getline(filename, number).strip()}".removesuffix(": ")


def current_line() -> str:
    """The innermost line that is running in users' code, or else in the catalogue, inside the current capture."""
    frame: FrameType | None = sys._getframe(1)
    fallback = None
    while frame is not None and not (frame.f_code.co_filename.startswith(_ENGINE) and frame.f_code.co_name == "_trace"):
        filename = frame.f_code.co_filename
        if filename == _REPLAY and "call" in frame.f_locals:
            return frame.f_locals["call"].line
        if not filename.startswith(_LIBRARIES):
            return f"`{_place(filename, frame.f_lineno)}`"
        if fallback is None and not filename.startswith(_PLUMBING):
            fallback = filename, frame.f_lineno
        frame = frame.f_back
    return f"`{_place(*fallback)}`" if fallback else "the step"


def caller_level() -> int:
    """The `stacklevel` at which a warning points to users' code."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return 1 + len(list(itertools.takewhile(lambda file: file.startswith(_LIBRARIES), files)))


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
