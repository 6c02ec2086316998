"""Independent draws from a Pyro program that is written for one draw."""

import copy
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..interface.problem import Problem
from ..utils import trees
from ..utils.digests import digest
from ..utils.errors import MistakeError, blaming
from ..utils.isolation import Stream, derive, plain_torch, reseed, seeded
from ..utils.reach import Reach, changed_by
from ..utils.trees import Tree
from .capture import Uncapturable, capture
from .graph import Graph
from .randomness import draws_from, states, uses_entropy

_TRIAL_DRAWS = 4
"""Draws that show state or reseeding before any long work. Every later draw is watched in the same way."""


def latent_sites(trace: poutine.Trace) -> dict[str, Any]:
    """The sites at which a program drew something."""
    return {name: site for name, site in trace.iter_stochastic_nodes() if not site_is_subsample(site)}


class _AsWritten(Messenger):
    """Keeps a program's distribution fixed: each `pyro.param` keeps its first value, and nothing is observed."""

    def __init__(self, what: str, parameters: dict[str, Tensor]) -> None:
        super().__init__()
        self.what, self.parameters = what, parameters

    def _pyro_param(self, msg: Any) -> None:
        value = self.parameters.get(msg["name"]) if msg["value"] is None else msg["value"]
        if value is None:
            value = msg["fn"](*msg["args"], **msg["kwargs"])
            self.parameters[msg["name"]] = value.detach().clone()
        msg.update(value=value, done=True, stop=True)

    def _pyro_sample(self, msg: Any) -> None:
        if msg["is_observed"] and not msg["infer"].get("_deterministic"):
            raise MistakeError(
                f"{self.what} has the observed site or factor {msg['name']!r}, which sampling would ignore; "
                "draw from the conditioned distribution itself, or pass recorded instances as theta"
            )


class Sampler:
    """The distribution of what `program` returns.

    If all its randomness is in independent sites, each site is drawn for a whole batch, and the captured rest of the
    program is mapped over them. Any other program runs once for each draw, with every generator that it can reach
    seeded afresh. A program that carries anything else from one draw to the next is refused.
    """

    def __init__(self, program: Callable[[], Tree], what: str, dtype: torch.dtype) -> None:
        self._program, self.what, self.dtype = program, what, dtype
        self._parameters: dict[str, Tensor] = {}
        self._generators: list[Any] | None = None
        with plain_torch(), seeded(0, self._own_generators), blaming(what):
            trace, self._is_opaque = poutine.trace(self.run).get_trace(), self.reach().opaque
            self.sites = latent_sites(trace)
            self.example: Tree = trees.apply(torch.clone, trace.nodes["_RETURN"]["value"])
            values = [torch.as_tensor(site["value"]) for site in self.sites.values()]
            generators = self.reach().all_generators
            self.replayable = not draws_from(generators, lambda: self._given(*values)) and trees.same(
                self._given(*values), self.example
            )
            """Whether the sites hold all of the program's randomness, as far as generators show."""
            self._graph, independent = self._captured(values) if self.replayable else (None, False)
            self.vectorised = independent and self._sites_take_batches()
            if self.vectorised:
                self._require_no_state(self.run)
                for site in self.sites.values() if what == "noise" else ():  # A solver goes on drawing from these.
                    site["fn"] = copy.deepcopy(site["fn"])
            else:
                self._require_variety(self._one_by_one(_TRIAL_DRAWS, 0))

    def __getstate__(self) -> dict[str, Any]:
        """Another process finds the program's generators for itself."""
        return vars(self) | {"_generators": None}

    @property
    def _own_generators(self) -> list[Any]:
        if self._generators is None:
            with plain_torch(), seeded(0, self.reach().generators.values()), blaming(self.what):
                self.run()  # The first call may make a generator, or fill a cache.
            self._generators = list(self.reach().generators.values())
        return self._generators

    def reach(self) -> Reach:
        reach = Reach(self._program)
        if reach.iterators:
            raise self._dependent(f"reads the iterator `{reach.iterators[0]}`")
        return reach

    def _dependent(self, cause: str) -> MistakeError:
        mend = "pass recorded instances as theta, or pick" if self.what == "theta" else "draw"
        return MistakeError(f"{self.what} {cause}, so its draws are not independent; {mend} with pyro.sample")

    def is_seeded(self) -> bool:
        """Whether a seed fixes the draws, as it does unless the program asks the system for entropy."""
        with seeded(0, self._own_generators):
            return self.vectorised or not uses_entropy(self.run)

    def digest(self) -> str:
        """A hash of a few draws, and of densities at the sites, which show even a small change."""
        if not self.is_seeded():
            return digest(list(self.sites))
        with plain_torch():
            values = self.draw_leaves(_TRIAL_DRAWS, 0)
            sites = [site for site in self.sites.values() if hasattr(site["fn"], "log_prob")]
            densities = [site["fn"].log_prob(site["value"]) for site in sites]
        return digest(values, densities, self._graph and self._graph.digest())

    def program(self) -> Tree:
        with _AsWritten(self.what, self._parameters):
            return self._program()

    def run(self) -> Tree:
        """The program, with its result cast to tensors."""
        result = self.program()
        return () if result is None else trees.cast(result, self.dtype)

    def draw(self, n: int, seed: int) -> Tree:
        return trees.like(self.example, self.draw_leaves(n, seed))

    def draw_leaves(self, n: int, seed: int) -> Sequence[Tensor]:
        if not self.vectorised:
            return self._one_by_one(n, seed)
        if not self.sites:
            return [leaf.expand(n, *leaf.shape) for leaf in trees.leaves(self.example)]
        with Stream(seed):
            values = [site["fn"].sample((n,)) for site in self.sites.values()]
        return self._mapped(values)

    def given(self, values: dict[str, Tensor]) -> Tree:
        """The results for a batch of values at the sites."""
        columns = [values[name] for name in self.sites]
        if self.vectorised:
            return trees.like(self.example, self._mapped(columns))
        with seeded(0):
            return trees.stack([trees.like(self.example, self._given(*row)) for row in zip(*columns, strict=True)])

    def constants(self) -> dict[str, Tree]:
        """The entries of the result, a dict, that no site can affect."""
        if self._graph is None:
            return {}
        fixed = trees.like(self.example, [value.constant is not None for value in self._graph.outputs])
        return {key: part for key, part in self.example.items() if all(trees.leaves(fixed[key]))}

    def _mapped(self, columns: Sequence[Tensor]) -> Sequence[Tensor]:
        graph = self._graph
        assert graph is not None
        columns = [column.to(value.dtype) for column, value in zip(columns, graph.inputs, strict=True)]
        if not graph.calls and all(value.constant is None for value in graph.outputs):
            return graph(*columns)
        return torch.vmap(graph)(*columns)

    def _one_by_one(self, n: int, seed: int) -> Sequence[Tensor]:
        # Seeding these for each draw makes it harmless if the program seeds them too, as it may for a fixed matrix.
        others, draws = [np.random, random, *self._own_generators] if self._is_opaque else [], []

        def draw_all() -> None:
            initial = torch.initial_seed()
            for number in range(n):
                for position, generator in enumerate(others):
                    reseed(generator, derive(seed, number, position))
                draws.append(trees.apply(torch.clone, self.run()))  # It may fill the same tensor every time.
                if torch.initial_seed() != initial:
                    raise self._dependent("reseeds torch's generator")

        with seeded(derive(seed, "one by one"), self._own_generators), blaming(self.what):
            self._require_no_state(draw_all)
            return trees.leaves(trees.stack(draws))

    def _require_variety(self, leaves: Sequence[Tensor]) -> None:
        """Refuse a program that gives one value because it seeds its generator, which it cannot have meant to."""
        if not self._is_opaque or not leaves or not all((leaf == leaf[0]).all() for leaf in leaves):
            return
        generators, ends, moved = self.reach().all_generators[1:], [], False
        for seed in (1, 2):
            with seeded(seed, self._own_generators):
                starts = states(generators)
                moved |= draws_from([torch.default_generator], self.run)
                ends.append(states(generators))
                moved |= starts != ends[-1]
        reseeds = any(first == second for first, second in zip(*ends, strict=True))
        if reseeds or (self.what == "theta" and not moved and not uses_entropy(self.run)):
            raise self._dependent("seeds a generator and gives the same value every time")

    def _require_no_state(self, action: Callable[[], Any]) -> None:
        if changed := changed_by(action, self._program):
            raise self._dependent(f"changes `{changed[0]}` from one draw to the next")

    def _given(self, *values: Tensor) -> list[Tensor]:
        with poutine.block(), poutine.condition(data=dict(zip(self.sites, values, strict=True))):
            return trees.leaves(self.run())

    def _captured(self, values: Sequence[Tensor]) -> tuple[Graph | None, bool]:
        """The result as a function of the sites, and whether no site's distribution depends on another site."""
        if self._is_opaque:
            return None, False

        def result_and_parameters(*values: Tensor) -> list[Tensor]:
            data = dict(zip(self.sites, values, strict=True))
            nodes: Any = poutine.trace(poutine.condition(self.run, data)).get_trace().nodes
            return [*trees.leaves(nodes["_RETURN"]["value"]), *Reach(*(nodes[name]["fn"] for name in data)).tensors]

        try:
            with pyro.validation_enabled(False):
                graph, count = capture(result_and_parameters, values), len(trees.leaves(self.example))
        except Uncapturable:
            return None, False
        independent = all(value.constant is not None for value in graph.outputs[count:])
        return Graph(graph.inputs, graph.calls, graph.outputs[:count]).pruned(), independent

    def _sites_take_batches(self) -> bool:
        try:
            pair = [site["fn"].sample((2,)) for site in self.sites.values()]
            shapes = (
                column.shape[1:] == site["value"].shape for column, site in zip(pair, self.sites.values(), strict=True)
            )
            if not all(shapes):
                return False
            if pair:
                self._mapped(pair)
        except (AttributeError, TypeError, RuntimeError):  # The site is no distribution, or vmap lacks an operation.
            return False
        return True


def theta_sampler(problem: Problem) -> Sampler | None:
    """The distribution of θ, unless the problem holds its own instances."""
    return Sampler(problem.theta, "theta", problem.dtype) if problem.own_instances is None else None
