"""Letting `help()` describe an object that is not a class or a function."""

from typing import TypeVar

Thing = TypeVar("Thing")


def documented(thing: Thing, text: str | None) -> Thing:
    """`thing` with a docstring of its own, in place of that of its class."""
    if text:
        vars(thing)["__doc__"] = text
    return thing
