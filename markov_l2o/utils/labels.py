"""Pandas labels: entries that carry them are matched by label, and never just by position."""

from collections.abc import Mapping
from typing import Any

Labels = dict[str, list[Any]]
"""For entries of θ that came with labels, those along their last axis."""


def is_labelled(value: Any) -> bool:
    """Whether it is a Series or a DataFrame."""
    return hasattr(value, "axes") and hasattr(value, "iloc")


def aligned(value: Any, axis: int, wanted: list[Any], what: str, other: str) -> Any:
    """`value` with the labels of one axis in the `wanted` order."""
    own = value.axes[axis]
    if own.equals(type(own)(wanted)) if own.hasnans else list(own) == wanted:
        return value
    if not own.is_unique or len(own) != len(wanted) or set(own) != set(wanted):
        raise ValueError(
            f"the labels of {what} are not those of {other}, or repeat, so they cannot be matched; "
            "give both the same labels, or pass .to_numpy() to match them by position"
        )
    return value.take(own.get_indexer(wanted), axis=axis % value.ndim)


def rows_aligned(entries: Mapping[str, Any], counting: set[str], name: str) -> dict[str, Any]:
    """Put the first axes of labelled entries in one order.

    The entries in `counting` count instances along that axis, and so must have the same labels. Any others are matched
    if they are equally long and share a label, as the rows of X and y do in one instance.
    """
    result = dict(entries)
    firsts: list[str] = []
    for key, value in entries.items():
        if not is_labelled(value):
            continue
        for first in (first for first in firsts if (key in counting) == (first in counting)):
            index = entries[first].index
            if len(index) == len(value) and (key in counting or index.isin(value.index).any()):
                result[key] = aligned(value, 0, list(index), f"{name}[{key!r}]", f"{name}[{first!r}]")
                break
        else:
            firsts.append(key)
    return result


def named(labels: Any) -> bool:
    """Whether labels are more than the positions 0, 1, 2, … that pandas gives by default."""
    return list(labels) != list(range(len(labels)))
