"""Compiling C with the Clang that comes in the `ziglang` package, and keeping the results for each user.

An entry of the cache is a folder named for the source, the compiler and the processor. It holds a library named for
its own contents, which appears in one step. So concurrent builds cannot mix, and a damaged file is never loaded.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import platformdirs

from ...utils.files import replacing
from .arrays import Unsupported
from .functions import FORMULAS

_MOST_ENTRIES = 2000
"""About 100 MB. Beyond it, the entries that were used longest ago are removed."""

_MOST_SECONDS = 300
"""Builds take seconds. One that takes this long is given up, and the run goes to torch with a warning."""

_LONG_SOURCE = 400_000
"""Characters of C from which a lighter optimisation keeps the build to seconds."""

_READY: set[int] = set()
_UNDER_WAY: dict[str, threading.Thread] = {}

_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")

# Products may use fused multiply-adds. Nothing else can, since it has one operation in a statement.
_FLAGS = ["-march=native", "-fPIC", "-g0", "-ffp-contract=on", "-fno-math-errno", "-fno-trapping-math", "-w"]
_FLAGS += ["-fno-sanitize=all", "-fno-stack-protector", "-fno-builtin-memcpy", "-fno-builtin-memmove"]
_FLAGS += ["-Xclang", "-mprefer-vector-width=512"]
# On Linux, the interpreter's own libm serves. Linking one would have Zig spend seconds on building its stubs.
_FLAGS += ["-shared", "-nostdlib" if sys.platform == "linux" else "-lm"]


def _declarations() -> str:
    """What the code needs of the standard headers, which a library that links nothing is not given."""
    calls = {text for text in FORMULAS["f"].values() if "{f}(" in text}
    lines = [
        f"{kind} {text.format(kind, kind, f=f)};"
        for text in sorted(calls)
        for kind, f in (("double", ""), ("float", "f"))
    ]
    lines += [f"typedef __{name.upper()}_TYPE__ {name}_t;" for name in ("int64", "int32", "uint64", "uint16", "uint8")]
    macros = {
        "INT64_MIN": "(-__INT64_MAX__ - 1)",
        "INFINITY": "__builtin_inff()",
        "NAN": '__builtin_nanf("")',
        "isnan": "__builtin_isnan",
        "EXPORT": "__declspec(dllexport)" if sys.platform == "win32" else "",
    }
    return "\n".join([*lines, *(f"#define {name} {text}" for name, text in macros.items()), ""])


def _zig(*arguments: str | Path, cache: str | None = None) -> str:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise Unsupported("the compiler is missing (`pip install ziglang` brings it)")
    places = {"ZIG_LOCAL_CACHE_DIR": cache, "ZIG_GLOBAL_CACHE_DIR": cache} if cache else {}
    try:
        return subprocess.run(
            [Path(package.origin).with_name("zig"), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            text=True,
            timeout=_MOST_SECONDS,
            env=os.environ | places,
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        cause = str(getattr(error, "stderr", None) or error).strip()
        raise Unsupported(f"the compiler failed ({cause[:500]})") from error


@functools.cache
def _target() -> str:
    """The compiler's version and this processor's features. Machines that share a home folder may differ in them."""
    return _zig("clang", "-march=native", "-E", "-dM", "-x", "c", "-")


def registers() -> int:
    """How many 64-byte vectors a product can keep in registers, with some to spare for its operands."""
    return 26 if "__AVX512F__" in _target() else 6


def cache_folder() -> Path | None:
    """None if there is no folder that this user alone can write to."""
    folder = Path(os.environ.get("MARKOV_L2O_CACHE") or platformdirs.user_cache_dir("markov-l2o"), "builds")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    private = sys.platform == "win32" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)
    return folder if private else None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _cached(entry: Path) -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):  # Another process may be removing it.
        for path in entry.glob(f"[!.]*{_SUFFIX}"):
            if _digest(entry.name.encode() + path.read_bytes()) == path.stem:
                entry.touch()
                return ctypes.CDLL(str(path))
    return None


def _keep(entry: Path, library: bytes) -> None:
    with contextlib.suppress(OSError):  # On a full disk, the build is still good for this process.
        with replacing(entry / f"{_digest(entry.name.encode() + library)}{_SUFFIX}") as temporary:
            temporary.write_bytes(library)
        if len(entries := list(entry.parent.iterdir())) > _MOST_ENTRIES:
            for old in sorted(entries, key=os.path.getmtime)[: _MOST_ENTRIES // 10]:
                shutil.rmtree(old, ignore_errors=True)


def build_ahead(source: str) -> None:
    """Start to compile on another core. `library` waits for the result, and is the one to report a failure."""

    def build() -> None:
        with contextlib.suppress(Unsupported):
            _library(source)
            _READY.add(hash(source))
        _UNDER_WAY.pop(source, None)

    if hash(source) not in _READY and _UNDER_WAY.setdefault(source, thread := threading.Thread(target=build)) is thread:
        thread.start()


def is_ready(source: str, patience: float) -> bool:
    """Whether a build that was started ahead has succeeded, after waiting so many seconds at most."""
    if (thread := _UNDER_WAY.get(source)) and thread.is_alive():
        thread.join(patience)
    return hash(source) in _READY


def library(source: str) -> ctypes.CDLL:
    """The compiled source. Its functions are marked EXPORT, and release the interpreter's lock."""
    if (thread := _UNDER_WAY.get(source)) and thread.is_alive():
        thread.join()
    return _library(source)


@functools.lru_cache(maxsize=256)
def _library(source: str) -> ctypes.CDLL:
    flags = ["-O2" if len(source) < _LONG_SOURCE else "-O1", *_FLAGS]
    source, folder = _declarations() + source, cache_folder()
    entry = folder and folder / _digest("\n".join([_target(), *flags, source]).encode())
    if entry and (found := _cached(entry)):
        return found
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        code, built = Path(scratch, "program.c"), Path(scratch, f"program{_SUFFIX}")
        code.write_text(source, "ascii")
        _zig("cc", *flags, code, "-o", built, cache=scratch if sys.platform == "linux" else None)
        if entry:
            _keep(entry, built.read_bytes())
        try:
            return (entry and _cached(entry)) or ctypes.CDLL(str(built))
        except OSError as error:
            raise Unsupported(f"the compiled code cannot be loaded ({error})") from error
