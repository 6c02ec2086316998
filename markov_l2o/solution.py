"""What a solver returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .engine.stats import Status
from .interface.shapes import Shapes, unflatten

_WORDS = np.array([str(status) for status in Status])


def _tensor(values: Any) -> Tensor:
    return torch.from_numpy(np.asarray(values))


@dataclass(eq=False, repr=False, slots=True)
class Solution:
    """What `solve` returns: for one instance, or for a batch along the first axes of each field.

    `x` is the last iterate, shaped like the start.
    `drift` is None, or says how the batch contradicts the certificate. `error` is the first exception of a run.
    `caveat` is None, or says how `start` or `max_steps` put this solve outside the certificate.
    `stats` and `shapes` are what the properties are read from. A tensor takes a good part of a small solve's time to
    make, so those are made only when they are asked for.
    """

    x: Any
    stats: Mapping[str, Any]
    shapes: Shapes
    caveat: str | None = None
    drift: str | None = None
    error: str | None = None

    @property
    def loss(self) -> Tensor:
        """The loss at x, with its penalty."""
        return _tensor(self.stats["loss"])

    @property
    def steps(self) -> Tensor:
        """The steps taken."""
        return _tensor(self.stats["steps"])

    def _is(self, status: Status) -> Tensor:
        return _tensor(self.stats["status"] == status.value)

    @property
    def certified(self) -> bool:
        """Whether these are the runs that the certificate is about."""
        return self.caveat is None

    @property
    def status(self) -> Any:
        """How the run ended, in words such as "solved" or "timed out"; for a batch, an array of them."""
        words = _WORDS[self.stats["status"]]
        return words if words.ndim else str(words)

    @property
    def solved(self) -> Tensor:
        """Whether the stopping rule was met."""
        return self._is(Status.SOLVED)

    @property
    def timed_out(self) -> Tensor:
        """Whether the step limit came first."""
        return self._is(Status.TIMED_OUT)

    @property
    def diverged(self) -> Tensor:
        """Whether the run met NaN or infinity, or raised. So does a curve with fewer points than parameters."""
        return self._is(Status.DIVERGED)

    @property
    def infeasible(self) -> Tensor:
        """Whether it was proved that no point meets the constraints."""
        return self._is(Status.INFEASIBLE)

    @property
    def unbounded(self) -> Tensor:
        """Whether it was proved that the loss falls without end."""
        return self._is(Status.UNBOUNDED)

    @property
    def dual(self) -> Tensor:
        """The multiplier of each row of the constraints: positive at an upper limit, and ∇f + Aᵀ·dual = 0."""
        return self._extra("dual", "constraints")

    @property
    def infeasibility(self) -> Tensor:
        """Where `infeasible`: weights v on the rows with Aᵀv = 0 and Σ v·limit < 0, unless one row's limits cross."""
        return self._extra("infeasibility", "constraints")

    @property
    def ray(self) -> Tensor:
        """Where `unbounded`: a flat direction from x in which the loss falls, and which no constraint ends."""
        return self._extra("ray", "constraints, and an algorithm that looks for one")

    def _extra(self, name: str, needs: str) -> Tensor:
        if name not in self.stats:
            raise AttributeError(f"this solution has no {name}; that needs {needs}")
        return _tensor(self.stats[name])

    @property
    def covariance(self) -> Tensor:
        """Of a fit's parameters, flattened, as in SciPy's `curve_fit`. It is NaN if the fit was not solved."""
        return self._extra("covariance", "a loss from ml.least_squares, with at most 256 parameters")

    @property
    def standard_errors(self) -> Any:
        """Shaped like x. That of a parameter which the data do not determine is infinite."""
        return unflatten(self.covariance.diagonal(0, -2, -1).sqrt(), self.shapes)

    @property
    def undetermined(self) -> Any:
        """Shaped like x: whether the residuals ignore a parameter, or depend on it only together with others."""
        return unflatten(self.covariance.diagonal(0, -2, -1).isinf(), self.shapes)

    @property
    def at_bound(self) -> Any:
        """Shaped like x: whether a fit's parameter lies on a bound, where its standard error means little."""
        return unflatten(self._extra("at_bound", "a loss from ml.least_squares"), self.shapes)

    def __repr__(self) -> str:
        if not self.steps.dim():
            summary = f"{self.status} after {int(self.steps)} steps, with loss {float(self.loss):.6g}"
        else:
            counts = {status: int(self._is(status).sum()) for status in list(Status)[1:]}
            words = (f"{count:,} {status!s}" for status, count in counts.items() if count or status <= Status.DIVERGED)
            summary = f"{', '.join(words)}; {self.steps.double().mean():.4g} steps on average"
        return "\n".join(
            filter(None, [f"Solution: {summary}", self.caveat, self.drift, self.error and f"A run raised {self.error}"])
        )
