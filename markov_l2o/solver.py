"""What learning hands back: an algorithm that is ready to use, with its certificate."""

import html
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from .algorithms.catalogue import classical_algorithm
from .certificates.certificate import printable
from .engine.kernel import Engine, Kernel
from .interface.algorithm import Algorithm, Alpha, Deploys, Fixed, as_algorithm
from .interface.seen import Seen, marked, note_numbers
from .process.inference_data import from_algorithms
from .solution import Solution
from .solving import Solving
from .storage.contents import Contents
from .storage.export import exported
from .storage.files import save
from .timing import Timing, compare
from .utils.files import write_all


@dataclass(frozen=True, eq=False, repr=False)
class Solver(Contents):
    """A learned algorithm with its certificate, as `ml.learn` and `ml.load` return it. Call `solve` to use it.

    `deployed` is the algorithm that `certificate` is about. `prior` and `posterior` can be sampled like any other.
    `history` holds SVI's loss at each step: a noisy estimate of minus the ELBO, and never a certificate.
    `parameters` are the fitted guide's, by name. `timing` is the `time` beside the baseline of `learn`, if any.
    """

    _kernel: Kernel = field(init=False)
    _seen: Seen = field(init=False)
    _by_engine: dict[Any, Solving] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        # The capture is made now, so that the solver stays the one that was certified whatever changes later.
        kernel = Kernel(self.problem, self.deployed, detailed=False, engine=self.forced_engine)
        object.__setattr__(self, "_kernel", kernel)
        object.__setattr__(self, "_seen", self.deployed.seen())
        if isinstance(self.deployed, Fixed):
            given = self.posterior.space.sampler.constants().keys() - self.posterior.space.calibrated.keys()
            note_numbers({key: value for key, value in self.deployed.alpha.items() if key not in given}, self._seen)

    def __reduce__(self) -> Any:
        """Plain pickle cannot carry the lambdas and closures that problems are made of."""
        return _unpickle, (cloudpickle.dumps(vars(self) | {"_by_engine": {}}),)

    @property
    def engine(self) -> Engine:
        """What `solve` runs on: "native" for compiled code, or "torch"."""
        return self._kernel.engine

    @property
    def digest(self) -> str:
        """A hash of the program that `solve` runs."""
        return self._kernel.digest()

    @property
    def algorithm(self) -> Algorithm:
        """The algorithm that was learned, without its parameters."""
        return self.posterior.inner

    @property
    def alpha(self) -> Alpha:
        """A copy of the deployed parameters."""
        if not isinstance(self.deployed, Fixed):
            raise AttributeError("this solver draws a fresh α for each problem; sample solver.posterior instead")
        return marked(self.deployed.alpha, self._seen)

    def solve(
        self,
        theta: Any,
        *,
        start: Any = None,
        max_steps: int | None = None,
        seed: int = 0,
        device: str | torch.device = "cpu",
        engine: Engine | None = None,
    ) -> Solution:
        """Solve one instance, or a batch along new first axes. Entries without those axes are shared by the batch.

        start: a warm start shaped like the problem's, or one for each instance.
        max_steps: a step limit in place of `t_max`. The solution's `caveat` says if either leaves the certificate.
        seed: with the instance, it fixes any noise and any draw of α. Different instances get independent ones.

        A batch that contradicts the certificate raises a warning, which is also the solution's `drift`.
        """
        if (solving := self._by_engine.get((device, engine))) is None:
            kernel = self._kernel if (device, engine) == ("cpu", None) else self._kernel.on(device, engine)
            solving = self._by_engine[device, engine] = Solving(kernel, self.certificate)
        return solving(theta, seed, start, max_steps)

    def time(self, baseline: Algorithm | Deploys | None = None) -> Timing:
        """Measure the seconds of a batch beside those of `baseline`, by default the usual classical algorithm."""
        rival = classical_algorithm(self.problem) if baseline is None else as_algorithm(baseline)
        return compare(self._kernel, Kernel(self.problem, rival, detailed=False, engine=self.forced_engine))

    def export(self, folder: str | Path, name: str | None = None) -> list[Path]:
        """Write the solver as C99 that needs only libm: NAME.h, NAME.c and certificate.json. Return their paths.

        `name` starts the C function's name, and defaults to the problem's. Algorithms with noise are refused.
        """
        return write_all(Path(folder), exported(self._kernel, self.certificate, name))

    def require_unchanged(self) -> None:
        """Raise if the problem or the algorithm now reads other values than it did when the solver was made."""
        self._kernel.dependencies.require_unchanged()
        if self._kernel.graphs and Kernel(self.problem, self.deployed, detailed=False).digest() != self.digest:
            raise ValueError(
                "a value that the problem or the algorithm reads has changed since this solver was made, "
                "while the solver keeps the old one; set it back, or learn again"
            )

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, in one step. `ml.load` reads it."""
        self.require_unchanged()
        save(self, Path(path))

    def to_arviz(self, draws: int = 500, seed: int = 0) -> Any:
        """Draws of α from the prior and the posterior, as ArviZ data."""
        return from_algorithms(self.problem, {"prior": self.prior, "posterior": self.posterior}, draws, seed)

    def __repr__(self) -> str:
        timing = f"\n\n{textwrap.fill(str(self.timing), 100)}" if self.timing else ""
        return printable(f"Solver: {self.deployed.label()} for {self.problem.name}\n\n{self.certificate}{timing}")

    def _repr_html_(self) -> str:
        return self.certificate._repr_html_() + (f"<p>{html.escape(str(self.timing))}</p>" if self.timing else "")


def _unpickle(payload: bytes) -> Solver:
    solver = object.__new__(Solver)
    vars(solver).update(cloudpickle.loads(payload))
    return solver
