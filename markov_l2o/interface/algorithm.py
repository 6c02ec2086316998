"""The interface that every algorithm, classical or learned, is written on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from .examples import Examples
from .oracle import Oracle
from .problem import Problem
from .seen import Seen, reached_from

Alpha = dict[str, Any]


class Algorithm(ABC):
    """A Markov kernel x_{t+1} = 𝒜(α, θ, x_t, η_{t+1}), written for one instance.

    The state is a NamedTuple of tensors with a field `x`. `init` and `step` are pure: they change nothing in place
    and take all their randomness from η.
    """

    def prior(self, problem: Problem) -> Alpha:
        """A Pyro program: the distribution of the parameters α, as a dict. Leave it out if nothing is learned."""
        return {}

    def noise(self, problem: Problem, x: Tensor) -> Any:
        """A Pyro program: the distribution of one step's η. `x` gives only the shape. By default there is none."""
        return None

    def calibrate(self, problem: Problem, examples: Examples) -> Alpha:
        """Entries of α that are measured on prior problems, such as a curvature. They replace those of `prior`."""
        return {}

    @abstractmethod
    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Any:
        """The state at the flat start x."""

    @abstractmethod
    def step(self, alpha: Alpha, oracle: Oracle, state: Any, eta: Any) -> Any:
        """The next state."""

    def label(self) -> str:
        """What certificates and plots call this algorithm."""
        return type(self).__name__

    def seen(self) -> Seen:
        """The data behind this algorithm, and behind any algorithm, solver or α that it can reach."""
        return reached_from([self, self.prior, self.noise, self.calibrate, self.init, self.step], ignoring=(Problem,))


class Deploys(Protocol):
    """A solver, as far as the verbs are concerned."""

    @property
    def deployed(self) -> Algorithm: ...


def as_algorithm(candidate: Algorithm | Deploys) -> Algorithm:
    """The algorithm itself, or the one that a solver deploys."""
    algorithm = getattr(candidate, "deployed", candidate)
    if not isinstance(algorithm, Algorithm):
        raise ValueError(f"expected a solver or an instance of ml.Algorithm, such as LBFGS(), not {candidate!r}")
    return algorithm


class Wrapper(Algorithm):
    """An algorithm that behaves like `inner` in all that it does not override."""

    inner: Algorithm

    def prior(self, problem: Problem) -> Alpha:
        return self.inner.prior(problem)

    def noise(self, problem: Problem, x: Tensor) -> Any:
        return self.inner.noise(problem, x)

    def calibrate(self, problem: Problem, examples: Examples) -> Alpha:
        return self.inner.calibrate(problem, examples)

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Any:
        return self.inner.init(alpha, oracle, x)

    def step(self, alpha: Alpha, oracle: Oracle, state: Any, eta: Any) -> Any:
        return self.inner.step(alpha, oracle, state, eta)

    def label(self) -> str:
        return self.inner.label()


@dataclass(frozen=True, eq=False)
class Fixed(Wrapper):
    """The algorithm `inner` with its parameters held at `alpha`, a dict like the one that its `prior` returns.

    `data` records the problems that shaped α, so that no certificate uses them again.
    """

    inner: Algorithm
    alpha: Alpha
    data: Seen = field(default_factory=Seen)

    def prior(self, problem: Problem) -> Alpha:
        return self.alpha

    def calibrate(self, problem: Problem, examples: Examples) -> Alpha:
        return {}


def module_prior(module: torch.nn.Module, scale: float = 0.1, name: str = "module") -> dict[str, Tensor]:
    """A Pyro program: the weights of `module`, normal with deviation `scale` around their present values.

    Return it from `prior`, alone or as an entry, and apply it with `torch.func.functional_call(module, weights, x)`.
    """
    return {
        key: pyro.sample(f"{name}.{key}", dist.Normal(weight.detach(), scale).to_event(weight.dim()))
        for key, weight in module.named_parameters()
    }
