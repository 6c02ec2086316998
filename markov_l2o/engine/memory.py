"""Refusing at once what cannot fit in memory."""

import psutil


def require_memory(numbers: float, what: str, mend: str) -> None:
    """Raise if `numbers` float64 values, with a copy to work on, exceed this machine's memory."""
    needed, total = 16 * numbers, psutil.virtual_memory().total
    if needed > total:
        raise ValueError(
            f"{what} needs up to {needed / 1e9:,.0f} GB, but this machine has {total / 1e9:.0f} GB; {mend}"
        )
