"""Stopping rules. The stopping time τ is the first t at which x_t meets the rule."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from ..utils import trees
from ..utils.errors import MistakeError
from . import fits
from .constraints import System, kkt_residual
from .instances import Theta
from .penalties import Box

KKT_TOLERANCE = 1e-5
"""The default for problems with constraints, in the units of the constraints and of the gradient."""
_USUAL_LOG_DISTANCE = 14.0
"""Six orders of magnitude. Training takes an error to have so far to fall if the rule has no tolerance."""


class Observer(Protocol):
    """What a rule asks of `ml.Oracle`, which is built on problems and so on rules."""

    problem: Any
    theta: Theta
    state: Any

    @property
    def constraints(self) -> System: ...
    @property
    def smoothness(self) -> Tensor | float | None: ...
    def objective(self, x: Tensor) -> Tensor: ...
    def gradient(self, x: Tensor) -> Tensor: ...
    def subgradient(self, x: Tensor) -> Tensor: ...
    def stationarity(self, x: Tensor) -> Tensor: ...
    def prox(self, x: Tensor, step: Tensor | float) -> Tensor: ...


@dataclass(frozen=True)
class Rule:
    """Stop when `residual(oracle, x)`, which is called `quantity` in words, falls below `tolerance`.

    `stationarity` is about the largest gradient at which the rule is met, if it tells. A rule `is_unit_free` if it
    asks for a minimum in a way that no change of units affects. One that `sees_state` may read the
    algorithm's state as `oracle.state`, and must verify what it finds there.
    """

    quantity: str
    residual: Callable[[Observer, Tensor], Tensor]
    tolerance: float
    detail: str = field(default="", kw_only=True)
    uses_gradient: bool = field(default=True, kw_only=True)
    stationarity: float | None = field(default=None, kw_only=True)
    is_unit_free: bool = field(default=False, kw_only=True)
    sees_state: bool = field(default=False, kw_only=True)

    def check(self, oracle: Observer, x: Tensor) -> tuple[Tensor, Tensor]:
        """The residual at x, and whether x meets the rule."""
        residual = self.residual(oracle, x)
        return residual, residual < self.tolerance

    def log_error(self, residual: Tensor) -> Tensor:
        """The residual on a logarithmic scale, for training. It allows for a threshold that is negative."""
        floor = 2 * self.tolerance if -math.inf < self.tolerance < 0 else 0.0
        return (residual - floor).clamp_min(torch.finfo(residual.dtype).tiny).log()

    def log_distance(self, log_error: Tensor) -> Tensor:
        """How far a log error still has to fall."""
        if not math.isfinite(self.tolerance):
            return torch.full_like(log_error, _USUAL_LOG_DISTANCE)
        return log_error - self.log_error(torch.tensor(self.tolerance, dtype=log_error.dtype))

    @property
    def is_never(self) -> bool:
        """Whether this is `ml.stop.never()`."""
        return self.tolerance == -math.inf

    def __str__(self) -> str:
        return "never" if self.is_never else f"{self.quantity}{self.detail} < {self.tolerance!r}"


@dataclass(frozen=True)
class _Predicate(Rule):
    """A user's function decides. The residual serves only to measure progress."""

    function: Callable[..., Any]

    def check(self, oracle: Observer, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.sees_state and oracle.state is None:  # A trial point has no state yet.
            return self.residual(oracle, x), torch.zeros_like(x[0], dtype=torch.bool)
        point = oracle.problem.unflatten(x.clone())
        state = [trees.apply(torch.clone, oracle.state)] if self.sees_state else []
        met = torch.as_tensor(self.function(point, oracle.theta, *state), device=x.device)
        if met.dtype != torch.bool or met.numel() != 1:
            raise MistakeError("the stopping rule must return one True or False, as in `x.norm() < 1e-3`")
        return self.residual(oracle, x), met.reshape(())

    def __str__(self) -> str:
        return f"the function {getattr(self.function, '__name__', type(self.function).__name__)}"


def _positive(name: str, value: Any) -> float:
    if isinstance(value, str) or not 0 < value < math.inf:
        raise ValueError(f"the {name} must be positive and finite, not {value}; ml.stop.never() runs to t_max")
    return float(value)


def loss_below(threshold: float) -> Rule:
    """Stop when the loss, with its penalty, is below `threshold`."""
    if math.isnan(threshold):
        raise ValueError("the threshold must be a number, not NaN")
    return Rule("loss", lambda oracle, x: oracle.objective(x), float(threshold), uses_gradient=False)


def gradient_below(tolerance: float) -> Rule:
    """Stop when the gradient's norm is below `tolerance`. With a penalty, it is the shortest subgradient's."""
    tolerance = _positive("tolerance", tolerance)
    return Rule("gradient norm", lambda oracle, x: oracle.stationarity(x), tolerance, stationarity=tolerance)


def residual_below(tolerance: float, step: float | Literal["1/smoothness"] | None = None) -> Rule:
    """Stop when ‖x − prox(x − step·∇f)‖ < `tolerance`.

    The step is 1 by default, whatever the problem declares. A shorter one loosens the rule by about that factor.
    """
    tolerance, declared = _positive("tolerance", tolerance), step == "1/smoothness"
    fixed = 1.0 if step is None or declared else _positive("step", step)

    def residual(oracle: Observer, x: Tensor) -> Tensor:
        size: Any = oracle.smoothness if declared else None
        if declared and size is None:
            raise MistakeError("the step 1/smoothness needs a problem that declares its smoothness")
        size = 1 / size if declared else fixed
        # Far from the origin a step can vanish in rounding; the second term keeps that from passing as a solution.
        return (x - oracle.prox(x - size * oracle.gradient(x), size)).norm() + torch.finfo(x.dtype).eps * x.norm()

    suffix = "" if step is None else f" at step {step if declared else format(fixed, '.12g')}"
    return Rule(
        "proximal residual",
        residual,
        tolerance,
        detail=suffix,
        stationarity=None if declared else 2 * tolerance / min(fixed, 1),
    )


def fit_within(tolerance: float = 1e-4) -> Rule:
    """Stop when a fit is within `tolerance` standard errors of its minimum, as far as the linearised model tells.

    It is for a loss from `ml.least_squares`. It does not depend on units, and is not met on a plateau.
    """
    tolerance = _positive("tolerance", tolerance)

    def residual(oracle: Observer, x: Tensor) -> Tensor:
        if oracle.problem.squares is None or not isinstance(oracle.problem.penalty, Box | None):
            raise MistakeError("fit_within needs a loss from ml.least_squares, and no penalty other than a box")
        return fits.distance(oracle, x, tolerance)

    return Rule("Gauss-Newton step in standard errors", residual, tolerance, is_unit_free=True)


def kkt_below(tolerance: float) -> Rule:
    """Stop when the largest primal and dual residuals are below `tolerance`, with no relative term.

    With constraints, the algorithm offers its multipliers y as the field `dual` of its state, and the rule works out
    both residuals from the problem's own data: ‖Ax − Π(Ax + y)‖∞, which covers feasibility and complementarity, and
    ‖∇f + Aᵀy‖∞. y is positive at an upper limit. Without constraints it is the largest entry of the shortest
    subgradient.
    """

    def residual(oracle: Observer, x: Tensor) -> Tensor:
        if oracle.problem.constraints is None:
            return oracle.subgradient(x).abs().max()
        if oracle.state is None:  # A trial point has no multipliers yet.
            return x.new_full((), math.inf)
        if getattr(dual := getattr(oracle.state, "dual", None), "shape", None) != oracle.constraints.lower.shape:
            raise MistakeError(
                "with constraints, the state needs a field `dual` with one multiplier for each row; "
                "use ml.algorithms.ADMM(), or let ml.learn choose"
            )
        assert dual is not None
        return kkt_residual(oracle.constraints, oracle.gradient(x), x, dual)

    return Rule("KKT residual", residual, _positive("tolerance", tolerance), sees_state=True)


def never() -> Rule:
    """Run for all `t_max` steps. Reaching `t_max` then does not count against the convergence conditions."""
    return loss_below(-math.inf)


def _takes_three(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 3


def when(function: Callable[..., Any], differentiable: bool) -> Rule:
    """The rule for a function of (x, θ) or (x, θ, state). Progress is measured by the gradient, or else by the loss."""
    progress = gradient_below(1.0) if differentiable else loss_below(0.0)
    return _Predicate(
        progress.quantity, progress.residual, math.nan, function, uses_gradient=False, sees_state=_takes_three(function)
    )
