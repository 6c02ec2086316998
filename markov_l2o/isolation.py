"""Running users' programs without touching, or being touched by, global state."""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from pyro import poutine

LOCK = threading.RLock()
"""Held while users' code runs: Pyro's handler stack and the random generators are shared by all threads."""


def lock_is_held() -> bool:
    """Whether this thread holds `LOCK`."""
    return LOCK._is_owned()  # type: ignore[attr-defined]


def derive(*names: object) -> int:
    """A seed for one purpose. Different names give unrelated streams."""
    return int.from_bytes(hashlib.sha256(repr(names).encode()).digest()[:8]) >> 1


def _torch_state(seed: int) -> torch.Tensor:
    """A generator state that depends on all of `seed`. `manual_seed` keeps 32 bits, so blocks could collide."""
    state = torch.Generator().manual_seed(seed).get_state()
    words = np.random.SeedSequence(seed).generate_state(624).astype(np.uint64)
    state.numpy()[24 : 24 + words.nbytes] = words.view(np.uint8)  # The Mersenne Twister's words follow a header.
    return state


class Stream:
    """A private position in torch's random numbers, which is current inside `with stream:`."""

    def __init__(self, seed: int) -> None:
        self._state = _torch_state(seed)

    def __enter__(self) -> None:
        LOCK.acquire()
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()
        LOCK.release()

    def _swap(self) -> None:
        current = torch.get_rng_state()
        torch.set_rng_state(self._state)
        self._state = current


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch, NumPy and Python inside the block, hide it from outer Pyro handlers, and restore all afterwards."""
    with Stream(seed), poutine.block():
        states = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed([seed >> 32, seed & 0xFFFFFFFF])
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def next_seed() -> int:
    """A seed taken from the current stream."""
    return int(torch.randint(2**62, ()))


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep torch to one thread, so that rounding is the same on a laptop and on a worker of a cluster."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
