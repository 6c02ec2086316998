"""A built-in algorithm as data, so that a saved solver outlives any change to its class.

`init` and `step` are captured with the oracle left out: what they ask it is among a graph's outputs, and its answers
are among the inputs. `Recorded` replays the graphs and puts the same queries, in the same order, to a real oracle.
"""

from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..engine.capture import capture
from ..engine.graph import Graph
from ..engine.stats import OFFERED
from ..inference.parameter_space import ParameterSpace
from ..interface.algorithm import Algorithm, Alpha
from ..interface.oracle import Oracle
from ..interface.problem import Problem
from ..utils import trees
from ..utils.digests import digest
from ..utils.isolation import seeded
from ..utils.precision import Promote
from ..utils.reach import Constants
from . import graphs

_ASKED: dict[str, Callable[..., Any]] = {
    **{name: getattr(Oracle, name) for name in Oracle.QUERIES},
    "smoothness": lambda oracle: torch.as_tensor(oracle.smoothness),
    "start": lambda oracle: oracle.start,
    "constraints": lambda oracle: tuple(oracle.constraints),
}


@cache
def _state_type(offered: tuple[str, ...]) -> Any:
    """x, what else the stopping rule reads, and the rest."""
    return namedtuple("RecordedState", ["x", *offered, "rest"])


class _Listener:
    """Stands for an oracle, and notes each query. `charge` is None for free ones, and else when they count."""

    def __init__(self, oracle: Oracle, answers: Iterator[Tensor] | None, heard: list[Any], charge: Any = ()) -> None:
        self._oracle, self._answers, self._heard, self._charge = oracle, answers, heard, charge
        self.problem, self.theta = oracle.problem, oracle.theta

    def _ask(self, name: str, *arguments: Any) -> Any:
        like = self.problem.dtype
        tensors = [a if isinstance(a, Tensor) else torch.tensor(a, dtype=like) for a in arguments if a is not None]
        if self._answers is None:
            answer = _ASKED[name](self._oracle, *tensors)
            parts = [part.clone() for part in trees.leaves(answer)]
        else:
            parts = [next(self._answers) for _ in range({"check": 2, "constraints": 3}.get(name, 1))]
        self._heard.append((name, self._charge, tensors, parts))
        return tuple(parts) if len(parts) > 1 else parts[0]

    def __getattr__(self, name: str) -> Any:
        if name in ("smoothness", "start", "constraints"):
            return None if name == "smoothness" and self.problem.smoothness is None else self._ask(name)
        return lambda *arguments: self._ask(name, *arguments)

    def when(self, condition: Tensor) -> "_Listener":
        charge = None if self._charge is None else (*self._charge, condition)
        return _Listener(self._oracle, self._answers, self._heard, charge)

    def observer(self) -> "_Listener":
        return _Listener(self._oracle, self._answers, self._heard, None)


def _captured(method: Callable[..., Any], problem: Problem, alpha: Alpha, *given: Any) -> tuple[dict[str, Any], Any]:
    """A method of (α, oracle, *given) as data, and an example of its result."""
    leaves, spec = trees.flatten((dict(sorted(alpha.items())), problem.examples[0], given))
    heard: list[Any] = []

    def call(answers: Iterator[Tensor] | None, inputs: Sequence[Tensor]) -> Any:
        heard.clear()
        alpha, theta, given = trees.unflatten(inputs, spec)
        with Promote(problem.dtype):
            listener = _Listener(Oracle(problem, theta), answers, heard)
            return trees.cast(
                method(alpha, listener, *(part if trees.leaves(part) else None for part in given)), problem.dtype
            )

    def function(*inputs: Tensor) -> list[Tensor]:
        state = call(iter(inputs[len(leaves) :]), inputs[: len(leaves)])
        return [*(part for _, charge, asked, _ in heard for part in (*(charge or ()), *asked)), *trees.leaves(state)]

    example = call(None, leaves)
    questions = [
        [name, None if when is None else len(when), len(asked), len(parts)] for name, when, asked, parts in heard
    ]
    graph = capture(function, [*leaves, *(part for *_, parts in heard for part in parts)])
    return {"graph": graphs.to_data(graph), "questions": questions, "digest": graph.digest()}, example


def record(problem: Problem, space: ParameterSpace, alpha: Alpha) -> dict[str, Any]:
    """The program of the space's algorithm, for an α like this one."""
    algorithm = space.algorithm
    if isinstance(algorithm, Recorded):
        return dict(algorithm.program)
    with seeded(0), pyro.validation_enabled(False):
        x = problem.initial_point(problem.examples[0])
        eta = algorithm.noise(problem, x)
        init, state = _captured(algorithm.init, problem, alpha, x)
        step, _ = _captured(algorithm.step, problem, alpha, state, () if eta is None else eta)
        prior = capture(lambda z: trees.leaves(dict(sorted(space.alpha(z).items()))), [space.moments[0]])
    return {
        "label": algorithm.label(),
        "alpha": {key: list(alpha[key]) if isinstance(alpha[key], dict) else None for key in sorted(alpha)},
        "theta": list(problem.examples[0]),
        "moments": list(space.moments),
        "offered": {name: len(trees.leaves(state[:i])) for i, name in enumerate(state._fields) if name in OFFERED},
        "mini_batches": eta is not None,
        "prior": graphs.to_data(prior),
        "init": init,
        "step": step,
        "digest": digest(prior.digest(), *(part[key] for part in (init, step) for key in ("digest", "questions"))),
    }


@dataclass(frozen=True, eq=False)
class Recorded(Algorithm):
    """A built-in algorithm as an earlier release had it, for the shapes that it was saved with."""

    program: dict[str, Any]

    def __post_init__(self) -> None:
        object.__setattr__(self, "program", Constants(self.program))

    @cached_property
    def _graphs(self) -> Mapping[str, Graph]:
        methods = {name: graphs.from_data(self.program[name]["graph"]) for name in ("init", "step")}
        return Constants(methods, prior=graphs.from_data(self.program["prior"]))

    def label(self) -> str:
        return str(self.program["label"])

    def prior(self, problem: Problem) -> Alpha:
        loc, scale = self.program["moments"]
        z = pyro.sample("z", dist.Normal(loc, scale).to_event(1)) if len(loc) else loc
        leaves, keys = iter(self._graphs["prior"](z.double())), self.program["alpha"]
        return {key: {part: next(leaves) for part in parts} if parts else next(leaves) for key, parts in keys.items()}

    def noise(self, problem: Problem, x: Tensor) -> Tensor | None:
        return problem.rows.sample() if self.program["mini_batches"] and problem.rows else None

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Any:
        return self._replay("init", alpha, oracle, [x])

    def step(self, alpha: Alpha, oracle: Oracle, state: Any, eta: Tensor | None) -> Any:
        return self._replay("step", alpha, oracle, [*self._leaves(state), *([] if eta is None else [eta])])

    def _replay(self, method: str, alpha: Alpha, oracle: Oracle, given: list[Tensor]) -> Any:
        graph, used = self._graphs[method], self._graphs[method].used()
        inputs, outputs = iter(graph.inputs), iter(graph.outputs)
        known = {next(inputs): leaf for leaf in trees.leaves([alpha[key] for key in self.program["alpha"]])}
        known |= {value: oracle.theta[key] for key in self.program["theta"] if (value := next(inputs)) in used}
        known |= {next(inputs): leaf for leaf in given}
        for name, conditions, arguments, answers in self.program[method]["questions"]:
            asker = oracle.observer() if conditions is None else oracle
            for condition in graphs.evaluate(graph, known, [next(outputs) for _ in range(conditions or 0)]):
                asker = asker.when(condition)
            answer = _ASKED[name](asker, *graphs.evaluate(graph, known, [next(outputs) for _ in range(arguments)]))
            known |= {next(inputs): part for part in trees.leaves(answer)[:answers]}
        leaves, places = graphs.evaluate(graph, known, list(outputs)), {"x": 0} | self.program["offered"]
        rest = tuple(leaf for place, leaf in enumerate(leaves) if place not in places.values())
        return _state_type(tuple(self.program["offered"]))(*(leaves[place] for place in places.values()), rest)

    def _leaves(self, state: Any) -> list[Tensor]:
        places, rest = {"x": 0} | self.program["offered"], iter(state.rest)
        named = {place: getattr(state, name) for name, place in places.items()}
        return [named[place] if place in named else next(rest) for place in range(len(named) + len(state.rest))]
