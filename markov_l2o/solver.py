"""What learning hands back: an algorithm that is ready to use, with its certificate."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from . import trees
from .algorithm import Algorithm, Alpha, Fixed
from .certificates.certificate import Certificate
from .learning.measures import Drawn
from .problem import Problem
from .process.kernel import Kernel
from .solution import Solution, solve


@dataclass(frozen=True, eq=False, repr=False)
class Solver:
    """`deployed` is the algorithm that `certificate` is about. `prior` and `posterior` can be sampled like any other.

    `history` holds SVI's loss at each step: a noisy estimate of minus the ELBO, and never a certificate.
    """

    problem: Problem
    deployed: Algorithm
    certificate: Certificate
    prior: Drawn
    posterior: Drawn
    history: tuple[float, ...]
    _kernels: dict[str, Kernel] = field(default_factory=dict, init=False)

    @property
    def algorithm(self) -> Algorithm:
        """The algorithm that was learned, without its parameters."""
        return self.posterior.inner

    @property
    def alpha(self) -> Alpha:
        """A copy of the deployed parameters."""
        if not isinstance(self.deployed, Fixed):
            raise AttributeError("this solver draws a fresh α for each problem; sample solver.posterior instead")
        return trees.apply(torch.clone, self.deployed.alpha)

    def solve(self, theta: Any, *, seed: int = 0, device: str | torch.device = "cpu") -> Solution:
        """Solve one instance, or a batch along a new first axis. Entries without that axis are shared by the batch.

        A batch that contradicts the certificate raises a warning, which is also the solution's `drift`.
        """
        if str(device) not in self._kernels:
            self._kernels[str(device)] = Kernel(self.problem, self.deployed, detailed=False, device=device)
        return solve(self._kernels[str(device)], theta, seed, self.certificate)

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, in one step. `ml.load` reads it."""
        from .storage.files import save

        save(self, Path(path))

    def to_arviz(self, draws: int = 500, seed: int = 0) -> Any:
        """Draws of α from the prior and the posterior, as ArviZ data."""
        from .process.inference_data import from_algorithms

        return from_algorithms(self.problem, {"prior": self.prior, "posterior": self.posterior}, draws, seed)

    def __repr__(self) -> str:
        return f"Solver: {self.deployed.label()} for {self.problem.name}\n\n{self.certificate}"

    def _repr_html_(self) -> str:
        return self.certificate._repr_html_()
