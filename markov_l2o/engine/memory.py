"""Refusing at once what cannot fit in memory."""

from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIPS, _CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

_ALWAYS_FITS = 2**22
"""So many numbers take less than torch itself, and are not worth reading the limits for."""


def _container_limits() -> Iterator[int]:
    """Linux's limits on this process's control group and on those above it, in version 2 or 1."""
    own = _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else []
    for line in [*own, "0::/", "0:memory:/"]:  # In a container, the root is the container's own group.
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            group, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (group, *group.parents):
                file = _CONTROL_GROUPS / controllers / folder / name
                if file.exists() and (text := file.read_text().strip()).isdecimal():
                    yield int(text)


def memory_limit() -> int:
    """The bytes of this machine, or of the container if that is less."""
    return min([psutil.virtual_memory().total, *_container_limits()])


def require_memory(numbers: float, what: str, mend: str) -> None:
    """Raise if `numbers` float64 values, with a copy to work on, exceed the memory that this process may use."""
    if numbers > _ALWAYS_FITS and (needed := 16 * numbers) > (total := memory_limit()):
        raise ValueError(
            f"{what} needs up to {needed / 1e9:,.1f} GB, but this process may use {total / 1e9:,.1f} GB; {mend}"
        )
