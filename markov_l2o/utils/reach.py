"""What a function can reach, through its closure, its globals and the attributes that its code names.

That tells where a program keeps state, which random generators it owns, and whether it calls code that could draw
random numbers where torch cannot see them.
"""

import contextlib
import dis
import enum
import functools
import gc
import hashlib
import io
import logging
import pickle
import random
import sys
import types
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sized
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from .isolation import global_generators

_OURS = __name__.partition(".")[0]
_TRANSPARENT = {_OURS, "torch", "pyro", "numpy", "builtins", "math", "cmath", "functools", "itertools", "operator"}
_TRANSPARENT |= {"abc", "collections", "contextlib", "copy", "dataclasses", "enum", "types", "typing", "_operator"}
_TRANSPARENT |= {"_functools", "_thread", "_abc", "_collections", "weakref"}
"""Packages that draw no random numbers except through torch, or under one of the `_SUSPECT_NAMES`."""

_SUSPECT_NAMES = {"random", "seed", "manual_seed", "set_rng_seed", "set_rng_state"}
_SUSPECT_NAMES |= {"open", "eval", "exec", "__import__"}
"""Code that uses one of these may draw or reseed outside torch, or run code that cannot be looked into."""
_LIBRARIES = _TRANSPARENT | sys.stdlib_module_names | {"scipy", "sklearn", "pandas", "PIL", "matplotlib", "_pytest"}
"""Packages whose own code is not looked into."""

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, np.generic, enum.Enum, PurePath, torch.dtype)
_MOST_HASHED = 2**22
"""Of a longer array, about so many entries are read."""

_LIBRARY_DEPTH = 6
"""How far a library's objects are followed. SciPy's distributions hold their generator three deep."""


def _package(thing: Any) -> str:
    module = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", None)
    return "numpy.random" if str(module).startswith("numpy.random") else str(module).partition(".")[0]


def _is_library(thing: Any) -> bool:
    return _package(thing).partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=4096)
def _mentions(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
    """The names and strings in some code, the globals that it reads, and the modules that it imports."""
    instructions = list(dis.get_instructions(code))
    found = (
        [*code.co_names, *(item for item in code.co_consts if isinstance(item, str))],
        [step.argval for step in instructions if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")],
        [step.argval for step in instructions if step.opname == "IMPORT_NAME"],
    )
    for inner in code.co_consts:
        for part, more in zip(found, _mentions(inner), strict=True) if isinstance(inner, types.CodeType) else ():
            part += more
    names, loaded, imported = (tuple(dict.fromkeys(part)) for part in found)
    return names, loaded, imported


@functools.lru_cache(maxsize=4096)
def _instructions(code: types.CodeType) -> str:
    """What some code does, wherever in its file it stands."""

    def constant(item: Any) -> Any:
        if isinstance(item, frozenset):
            return sorted(map(repr, item))
        return _instructions(item) if isinstance(item, types.CodeType) else item

    return hashlib.sha256(repr((code.co_code, code.co_names, list(map(constant, code.co_consts)))).encode()).hexdigest()


def _identifiers(code: types.CodeType) -> set[str]:
    inner = (_identifiers(item) for item in code.co_consts if isinstance(item, types.CodeType))
    return set(code.co_names).union(*inner)


class Constants(dict[str, Any]):
    """Data of ours that never changes and holds no code or generator. `Reach` spends no time on looking into it."""


class Reach:
    """Everything that the `roots` can reach, but for objects of the types that it is `ignoring`.

    `generators` and `iterators` are by the name under which they are reached.
    `opaque` tells that the code may draw random numbers outside torch, or reseed it.
    """

    def __init__(self, *roots: Any, ignoring: tuple[type, ...] = (), every_attribute: bool = False) -> None:
        self._every_attribute = every_attribute
        self._ignored = (Constants, logging.Logger, contextlib.ContextDecorator, *ignoring)
        self.generators: dict[str, Any] = {}
        self.iterators: list[str] = []
        self.opaque = False
        self._leaves: dict[str, Any] = {}
        self._seen: dict[int, Any] = {}
        self._names: set[str] = set()
        self._waiting: defaultdict[str, list[tuple[str, Any]]] = defaultdict(list)
        self._queue: deque[tuple[str, Any, int]] = deque(("", root, 0) for root in roots)
        self._computes_names = False
        while self._queue:
            self._visit(*self._queue.popleft())
            for name in list(self._waiting) if self._computes_names and not self._queue else ():
                self._mention(name)

    @property
    def objects(self) -> list[Any]:
        """All that is reached, numbers and strings included."""
        return [*self._seen.values(), *(leaf for leaf in self._leaves.values() if isinstance(leaf, _ATOMS))]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self._leaves.values() if isinstance(leaf, torch.Tensor)]

    @property
    def all_generators(self) -> list[Any]:
        """Those that the code could move. NumPy's and Python's are left out if it cannot, as other threads use them."""
        return [*global_generators(), *self.generators.values()] if self.opaque else [torch.default_generator]

    def state(self) -> dict[str, Hashable]:
        """A summary of each value that is reached, but for the generators and the contents of caches."""
        return {path: _summary(leaf) for path, leaf in self._leaves.items() if "(cache)" not in path}

    def _leaf(self, path: str, value: Any) -> None:
        while path in self._leaves:
            path += "'"
        self._leaves[path] = value

    def _mention(self, name: str) -> None:
        self._names.add(name)
        self._queue += ((path, value, 0) for path, value in self._waiting.pop(name, ()))

    def _visit(self, path: str, thing: Any, depth: int) -> None:
        if isinstance(thing, _ATOMS):
            return self._leaf(path, thing)
        if id(thing) in self._seen or depth > _LIBRARY_DEPTH:
            return None
        self._seen[id(thing)] = thing
        if isinstance(thing, self._ignored):
            return None
        if isinstance(thing, torch.Tensor | np.ndarray | io.IOBase):
            self._leaf(path, thing)
        elif isinstance(thing, random.SystemRandom):
            self.opaque = True
        elif isinstance(thing, np.random.BitGenerator | torch.Generator | random.Random):
            self._generator(path, thing)
        else:
            self._queue += ((name, part, depth + deeper) for name, part, deeper in self._parts(path, thing))
        return None

    def _generator(self, path: str, generator: Any) -> None:
        self.opaque = True
        shared = torch.default_generator, np.random.get_bit_generator(), random.random.__self__  # type: ignore[attr-defined]
        if all(generator is not other for other in shared):
            self.generators[path] = generator
        if isinstance(generator, np.random.BitGenerator):
            self._leaf(f"{path}.spawn", getattr(generator.seed_seq, "n_children_spawned", 0))

    def _parts(self, path: str, thing: Any) -> Iterator[tuple[str, Any, bool]]:
        """What `thing` holds, each with its name and whether it lies inside a library's object."""
        if isinstance(thing, types.FunctionType):
            yield from ((name, part, False) for name, part in self._function(thing))
        elif isinstance(thing, types.ModuleType | type):
            self.opaque |= _is_library(thing) and _package(thing) not in _TRANSPARENT
            if not _is_library(thing):
                self._attributes(thing.__name__, _members(thing), everything=False)
        elif isinstance(thing, np.random.Generator | np.random.RandomState):
            yield path, thing._bit_generator, False  # type: ignore[union-attr]
        elif isinstance(thing, dict | list | tuple | set | frozenset | deque):
            self._leaf(f"len({path})", len(thing))
            items = thing.items() if isinstance(thing, dict) else enumerate(thing)
            yield from (
                (f"{path}[{key if isinstance(key, _ATOMS) else ''!r}]", part, False) for key, part in list(items)
            )
        elif isinstance(thing, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
            self.opaque |= _package(thing) not in (*_TRANSPARENT, "None") and _is_library(thing)
            self._mention(thing.__name__)
            yield from ((path or "self", getattr(thing, name, None), False) for name in ("__self__", "__func__"))
        elif isinstance(thing, functools.partial | property | staticmethod | classmethod | functools.cached_property):
            names = "func", "args", "keywords", "fget", "__func__"
            yield from ((path, getattr(thing, name), False) for name in names if hasattr(thing, name))
        elif hasattr(type(thing), "cache_info"):
            yield path, thing.__wrapped__, False
            yield from ((f"{path}(cache)", part, False) for part in gc.get_referents(thing) if not callable(part))
        else:
            yield from self._instance(path or "self", thing)

    def _function(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        code, library = function.__code__, _is_library(function)
        self.opaque |= library and _package(function) not in _TRANSPARENT
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield from ((name, part) for part in gc.get_referents(cell))
        if library and _package(function) != _OURS:
            return
        names, loaded, imported = _mentions(code)
        for name in names:
            self._mention(name)
        yield function.__name__, (function.__defaults__, function.__kwdefaults__, function.__dict__)
        if not library:
            self._leaf(f"the code of {function.__name__}", _instructions(code))
            self.opaque |= not _SUSPECT_NAMES.isdisjoint(_identifiers(code))
            self.opaque |= "getattr" in names and not _SUSPECT_NAMES.isdisjoint(names)
            self._computes_names |= not {"getattr", "vars", "__dict__"}.isdisjoint(names)
            yield from function.__globals__.items() if "globals" in loaded else ()
            yield from ((name, function.__globals__[name]) for name in loaded if name in function.__globals__)
            yield from ((name, sys.modules.get(name)) for name in imported)

    def _instance(self, path: str, thing: Any) -> Iterator[tuple[str, Any, bool]]:
        kind = type(thing)
        if hasattr(kind, "__next__"):
            self.iterators.append(path)
        own = dict(getattr(thing, "__dict__", {}))
        slots = (name for name, slot in _members(kind).items() if isinstance(slot, types.MemberDescriptorType))
        own |= {name: getattr(thing, name, None) for name in slots if not name.startswith("__")}
        bases = {_package(base) for base in kind.__mro__ if _is_library(base)} - {_OURS, "builtins", "abc", "typing"}
        self.opaque |= not bases <= _TRANSPARENT
        if not _is_library(kind) or _package(kind) == _OURS:
            # A library may call any method of a class that extends one of its own.
            self._attributes(path, _members(kind) | own, everything=bool(bases))
            self._attributes(path, own if self._every_attribute else {}, everything=True)
        elif own:
            if hasattr(thing, "shape") and isinstance(thing, Sized):
                self._leaf(f"{path}.shape", str(thing.shape))  # type: ignore[attr-defined]
            yield from ((f"{path}.{name}", part, True) for name, part in own.items())
        else:
            self._leaf(path, thing)

    def _attributes(self, path: str, attributes: Mapping[str, Any], everything: bool) -> None:
        for name, value in attributes.items():
            special = name in ("__call__", "__getitem__", "__iter__", "__getattr__", "__enter__")
            if special or name in self._names or (everything and not name.startswith("__")):
                self._queue.append((f"{path}.{name}", value, 0))
            else:
                self._waiting[name].append((f"{path}.{name}", value))


def _members(thing: Any) -> dict[str, Any]:
    """The names of a module, or of a class and those of its bases that are users' or ours."""
    owners = reversed(thing.__mro__) if isinstance(thing, type) else [thing]
    ours = (owner for owner in owners if not _is_library(owner) or _package(owner) == _OURS)
    return {name: value for owner in ours for name, value in vars(owner).items()}


def _summary(leaf: Any) -> Hashable:
    if isinstance(leaf, _ATOMS):
        return repr(leaf)
    try:
        if isinstance(leaf, io.IOBase):
            return leaf.tell() if leaf.readable() else None
        if isinstance(leaf, torch.Tensor):
            entries = leaf if leaf.layout == torch.strided else leaf.to_sparse_coo().coalesce().values()
            leaf = entries.numpy(force=True)
        if isinstance(leaf, np.ndarray) and leaf.size > _MOST_HASHED:
            leaf = leaf.flat[:: leaf.size // _MOST_HASHED | 1]
        return zlib.crc32(pickle.dumps(leaf))
    except (OSError, ValueError, TypeError, AttributeError, RuntimeError, pickle.PicklingError):
        return None  # A lock, a closed file or the like.


def changes(before: Mapping[str, Hashable], after: Mapping[str, Hashable]) -> list[str]:
    """The names whose values differ between two states."""
    return [path for path in {**before, **after} if before.get(path) != after.get(path)]


def changed_by(action: Callable[[], Any], *roots: Any, ignoring: tuple[type, ...] = ()) -> list[str]:
    """The names, among those that `roots` reach, whose values `action` changes."""
    before = Reach(*roots, ignoring=ignoring).state()
    action()
    return changes(before, Reach(*roots, ignoring=ignoring).state())
