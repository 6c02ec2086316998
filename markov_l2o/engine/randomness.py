"""Telling whether some code draws random numbers. A rare branch must still draw in every call, to decide."""

import os
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..utils.isolation import state_of

_ATTEMPTS = 5
"""Another thread, such as one of Dask's, may use a global generator at any moment, but not at every attempt."""


def states(generators: Sequence[Any]) -> list[bytes]:
    """The generators' states, in a form that can be compared."""
    found = (state_of(generator)[0] for generator in generators)
    return [pickle.dumps(state.numpy() if isinstance(state, Tensor) else state) for state in found]


def draws_from(generators: Sequence[Any], action: Callable[[], Any]) -> bool:
    """Whether `action` moves any of these generators."""
    for _ in range(_ATTEMPTS):
        before = states(generators)
        action()
        if states(generators) == before:
            return False
    return True


def uses_entropy(action: Callable[[], Any]) -> bool:
    """Whether `action` asks the system for random bytes, as a new generator without a seed does."""
    calls = []

    def watch(frame: Any, event: str, function: Any) -> None:
        unseeded = event == "call" and frame.f_code.co_qualname == "Random.seed" and frame.f_locals["a"] is None
        if unseeded or (event == "c_call" and function is os.urandom):
            calls.append(function)

    if sys.getprofile() is None:  # A profiler that is running could not be put back.
        sys.setprofile(watch)
        try:
            action()
        finally:
            sys.setprofile(None)
    return bool(calls)
