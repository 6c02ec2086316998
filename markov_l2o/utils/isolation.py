"""Running users' programs without touching, or being touched by, global state."""

import hashlib
import os
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from pyro import poutine

LOCK = threading.RLock()
"""Held while users' code runs: Pyro's handler stack and the random generators are shared by all threads."""

_TWISTER_WORDS, _TWISTER_START = 624, 24
"""Torch's generator state is a header of 24 bytes and then the Mersenne Twister's words, in eight bytes each."""

_OUTER = threading.local()


def _after_fork() -> None:
    """OpenMP's threads do not survive a fork, and torch would wait for them for ever. Nor does the lock's holder."""
    torch.set_num_threads(1)
    if not lock_is_held():
        LOCK._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def lock_is_held() -> bool:
    """Whether this thread holds `LOCK`."""
    return LOCK._is_owned()  # type: ignore[attr-defined]


def derive(*names: object) -> int:
    """A seed for one purpose. Different names give unrelated streams."""
    return int.from_bytes(hashlib.sha256(repr(names).encode()).digest()[:8]) >> 1


def _torch_state(seed: int) -> torch.Tensor:
    """A generator state that depends on all of `seed`. `manual_seed` keeps 32 bits, so blocks could collide."""
    state = torch.Generator().manual_seed(seed).get_state()
    words = np.random.SeedSequence(seed).generate_state(_TWISTER_WORDS).astype(np.uint64)
    state.numpy()[_TWISTER_START : _TWISTER_START + words.nbytes] = words.view(np.uint8)
    return state


class Stream:
    """A private position in torch's random numbers, on the CPU and on each GPU, which is current inside `with`."""

    def __init__(self, seed: int) -> None:
        self._states = {torch.default_generator: _torch_state(seed)}
        self._states |= {gpu: gpu.clone_state().manual_seed(seed).get_state() for gpu in _gpu_generators()}

    def __enter__(self) -> None:
        LOCK.acquire()
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()
        LOCK.release()

    def _swap(self) -> None:
        for generator, state in self._states.items():
            self._states[generator] = generator.get_state()
            generator.set_state(state)


def _gpu_generators() -> Sequence[torch.Generator]:
    return torch.cuda.default_generators if torch.cuda.is_initialized() else ()


def global_generators() -> list[Any]:
    """Those of torch, NumPy and Python, and of each GPU that is in use."""
    return [torch.default_generator, np.random, random, *_gpu_generators()]


def state_of(generator: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The state of a generator of torch, NumPy or Python, and the function that sets it."""
    if isinstance(generator, np.random.BitGenerator):
        return generator.state, lambda state: setattr(generator, "state", state)
    if hasattr(generator, "getstate"):
        return generator.getstate(), generator.setstate
    if isinstance(generator, torch.Generator):
        return generator.get_state(), generator.set_state
    return generator.get_state(legacy=False), generator.set_state


def reseed(generator: Any, seed: int) -> None:
    """Seed a generator of torch, NumPy or Python, with all the bits of `seed`."""
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.set_state(_torch_state(seed)) if generator.device.type == "cpu" else generator.manual_seed(seed)
    elif hasattr(generator, "getstate"):
        generator.seed(seed)
    else:
        generator.seed([seed >> 32, seed & 0xFFFFFFFF])


@contextmanager
def restoring(generators: Iterable[Any]) -> Iterator[None]:
    """Hide the block from outer Pyro handlers, and put the generators back afterwards."""
    with LOCK, poutine.block():
        states = [state_of(generator) for generator in generators]
        try:
            yield
        finally:
            for state, restore in states:
                restore(state)


@contextmanager
def seeded(seed: int, own: Iterable[Any] = ()) -> Iterator[None]:
    """Seed the global generators and a program's `own` inside the block, which is otherwise as for `restoring`."""
    shared, own = global_generators(), list(own)
    with restoring([*shared, *own]):
        for generator in shared:
            reseed(generator, seed)
        for number, generator in enumerate(own):
            reseed(generator, derive(seed, number))
        yield


def cores() -> int:
    """The threads that a job may use. It is torch's setting, so `OMP_NUM_THREADS` and `set_num_threads` apply."""
    return getattr(_OUTER, "threads", None) or torch.get_num_threads()


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep torch to one thread, so that rounding is the same on a laptop and on a worker of a cluster."""
    threads, outer = torch.get_num_threads(), getattr(_OUTER, "threads", None)
    _OUTER.threads = outer or threads
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        _OUTER.threads = outer


@contextmanager
def plain_torch() -> Iterator[None]:
    """Leave the caller's `inference_mode` and `autocast`, record no gradients, and keep to one thread."""
    on_gpu = torch.autocast("cuda", enabled=False) if torch.is_autocast_enabled("cuda") else nullcontext()
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), on_gpu, one_thread():
        yield
