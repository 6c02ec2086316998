"""Drawing many values from a Pyro program that is written for one."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .. import trees
from ..errors import blaming
from ..isolation import LOCK, Stream, next_seed, seeded
from ..problem import Problem
from ..trees import Tree
from .taped import Taped

_REPEATS = 16


def latent_sites(trace: poutine.Trace) -> dict[str, Any]:
    """The sites at which a program drew something."""
    return {name: site for name, site in trace.iter_stochastic_nodes() if not site_is_subsample(site)}


def _generators() -> Any:
    _, words, *position = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), np.asarray(words).tobytes(), position, random.getstate()


class Law:
    """The law of what `program` returns.

    If its sites are independent, each is drawn for the whole batch and the rest of the program is mapped over them.
    Any other program is run once for each draw. Either way, draws cannot influence one another.
    """

    def __init__(self, program: Callable[[], Tree], what: str, dtype: torch.dtype) -> None:
        self.program, self.what, self.dtype = program, what, dtype
        with seeded(0), blaming(what):
            trace = poutine.trace(self.run).get_trace()
            self.sites = latent_sites(trace)
            self.example: Tree = trace.nodes["_RETURN"]["value"]
            self._spec = trees.flatten(self.example)[1]
            self._values = Taped(torch.vmap(self._given))
            self.replayable = self._is_replayable()
            """Whether the sites hold all of the program's randomness."""
            self.vectorised = self.replayable and self._has_independent_sites()

    def run(self) -> Tree:
        """The program, with its result cast to tensors."""
        result = self.program()
        return () if result is None else trees.cast(result, self.dtype)

    def draw(self, n: int, stream: Stream) -> Tree:
        return trees.unflatten(self.draw_leaves(n, stream), self._spec)

    def draw_leaves(self, n: int, stream: Stream) -> Sequence[Tensor]:
        if not self.sites and self.replayable:
            return [leaf.expand(n, *leaf.shape) for leaf in trees.leaves(self.example)]
        if self.vectorised:
            with stream:
                values = [site["fn"].sample((n,)) for site in self.sites.values()]
            return self._values(*values)
        with stream, seeded(next_seed()), blaming(self.what):
            return trees.leaves(trees.stack([self.run() for _ in range(n)]))

    def given(self, values: dict[str, Tensor]) -> Tree:
        """The results for a batch of values at the sites."""
        columns = [values[name] for name in self.sites]
        if self.vectorised:
            return trees.unflatten(self._values(*columns), self._spec)
        with LOCK:
            return trees.stack([trees.unflatten(self._given(*row), self._spec) for row in zip(*columns, strict=True)])

    def constants(self) -> dict[str, Tree]:
        """The entries of the result, a dict, that are the same in every draw."""
        if self.vectorised:
            pair = self.draw(2, Stream(0))  # vmap returns what no site affects as a broadcast view.
            keys = [key for key in pair if all(leaf.stride(0) == 0 for leaf in trees.leaves(pair[key]))]
        else:
            with seeded(0):
                first, second = self.program(), self.program()
            keys = [key for key in first if first[key] is second[key]] if self.replayable else []
        return {key: self.example[key] for key in keys}

    def _given(self, *values: Tensor) -> list[Tensor]:
        with poutine.block(), poutine.condition(data=dict(zip(self.sites, values, strict=True))):
            return trees.leaves(self.run())

    def _is_replayable(self) -> bool:
        before, values = _generators(), [site["value"] for site in self.sites.values()]
        repeats = all(trees.same(self._given(*values), self.example) for _ in range(_REPEATS))
        return repeats and _generators() == before

    def _has_independent_sites(self) -> bool:
        def densities(values: dict[str, Tensor]) -> list[Tensor]:
            nodes: Any = poutine.trace(poutine.condition(self.run, values)).get_trace().nodes
            return [nodes[name]["fn"].log_prob(site["value"]) for name, site in self.sites.items()]

        try:
            pair = {name: site["fn"].sample((2,)) for name, site in self.sites.items()}
            if pair:  # out_dims=None raises if any density depends on the values at the other sites.
                torch.vmap(densities, out_dims=None)(pair)
            return all(pair[name].shape[1:] == site["value"].shape for name, site in self.sites.items())
        except Exception:  # Whatever vmap cannot follow is looped over instead.
            return False


def theta_law(problem: Problem) -> Law | None:
    """The law of θ, unless the problem holds its own instances."""
    return Law(problem.theta, "theta", problem.dtype) if callable(problem.theta) else None
