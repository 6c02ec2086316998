"""A class of optimization problems."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..utils import trees
from ..utils.errors import MistakeError, blaming, describe, whole_number
from ..utils.isolation import plain_torch, seeded
from ..utils.labels import Labels
from ..utils.precision import Promote
from ..utils.reach import Reach
from . import instances
from .constraints import Linear
from .instances import Theta, Watched
from .least_squares import LeastSquares
from .penalties import Box, Penalty
from .rows import Rows
from .shapes import Shapes, unflatten
from .stop import KKT_TOLERANCE, Rule, fit_within, kkt_below, when

MAX_STEPS = 10_000_000

"""Far more steps than any repeated solve takes, and few enough for the exported C to count in an `int`."""
_EXAMPLES = 8
"""Instances for the dry run. One of them may be bad without the problem being refused."""
_MOST_TYPE_CHOICES = 256
"""Every choice of which entries of θ stay whole numbers is tried, for up to eight such entries."""


@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """Minimise `loss(x, theta) + penalty` from `start` until `stop`, or for `t_max` steps. All is for one instance.

    theta: a Pyro program that returns a dict of tensors, or your own instances along the first axis of each entry.
    start: a tensor, a dict of tensors, an `nn.Module` (for its parameters) or a function of θ that returns one.
    stop: a rule from `ml.stop`, or a function of (x, θ) or of (x, θ, state) that returns True or False.
        Fits and problems with constraints have a default.
    constraints: from `ml.constraints.linear`. They go with the rule `ml.stop.kkt_below`, which is then the default.
    requires: maps what must be true of θ, in words, to a test of it. An instance that fails one is refused.
    rows: declares the loss an average over rows, which gives the oracle mini-batches.
    optimum, smoothness: the least loss and the gradient's Lipschitz constant, if known; numbers or functions of θ.
    name, description: what certificates call this class.
    missing: the keys of θ in which NaN or a masked value stands for a missing number. The loss must allow for it.
    prepare: a function from instances as users give them to entries of θ.
    labels: for entries of θ, the pandas labels along their last axis. Your own instances set them.
    """

    theta: Any
    loss: Callable[[Any, Theta], Tensor]
    _: KW_ONLY
    start: Any
    stop: Rule | Callable[[Any, Theta], Any] = None  # type: ignore[assignment]
    t_max: int
    penalty: Penalty | None = None
    constraints: Linear | None = None
    requires: Mapping[str, Callable[[Theta], Tensor]] = field(default_factory=dict)
    rows: Rows | None = None
    optimum: float | Callable[[Theta], Tensor] | None = None
    smoothness: float | Callable[[Theta], Tensor] | None = None
    dtype: torch.dtype = torch.float64
    name: str = "custom"
    description: str = ""
    missing: Sequence[str] = ()
    prepare: Callable[[Any], Any] | None = None
    labels: Labels = field(default_factory=dict)

    @plain_torch()
    def __post_init__(self) -> None:
        object.__setattr__(self, "t_max", whole_number("t_max", self.t_max, 1, MAX_STEPS))
        if self.constraints is not None:
            self._settle_constraints()
        if self.stop is None and self.squares is not None:
            object.__setattr__(self, "stop", fit_within())
        if not isinstance(self.stop, Rule) and not callable(self.stop):
            raise ValueError("stop must be a rule such as ml.stop.gradient_below(1e-6), or a function of (x, theta)")
        if self.penalty is not None and not isinstance(self.penalty, Penalty):
            raise ValueError("penalty must come from ml.penalties, as in ml.penalties.l1(0.1) or Penalty(value, prox)")
        if self.dtype not in (torch.float32, torch.float64):
            raise ValueError(f"dtype must be torch.float64 or torch.float32, not {self.dtype}")
        if isinstance(self.start, torch.nn.Module) or not callable(self.start):
            with blaming("start"):  # A copy, so that training the module later does not move a certified start.
                object.__setattr__(self, "start", trees.apply(torch.clone, self._start({})))
        if not callable(self.theta):
            self._adopt_instances()
        if isinstance(self.penalty, Box) and self.penalty.has_names:
            object.__setattr__(self, "penalty", self.penalty.by_position(self.shapes))
        if self.own_instances is not None:
            self.check(self.own_instances)

    def _adopt_instances(self) -> None:
        """Replace the user's container by tensors."""
        data, labels, unusable = instances.table(self._prepared(self.theta), self.labels, self.missing)
        if not data:
            raise ValueError(next(iter(unusable.values())))
        instances.count(data)
        object.__setattr__(self, "labels", labels)
        object.__setattr__(self, "theta", self._with_working_types(data))
        if unusable:
            self._require_unread(unusable)

    def _settle_constraints(self) -> None:
        if not isinstance(self.constraints, Linear):
            raise ValueError("constraints must come from ml.constraints.linear(A, lower, upper)")
        if self.penalty is not None:
            raise ValueError(
                "a problem has a penalty or constraints, not both; write bounds as rows of the constraints"
            )
        if self.stop is None:
            object.__setattr__(self, "stop", kkt_below(KKT_TOLERANCE))
        if isinstance(self.stop, Rule) and not (self.stop.sees_state or self.stop.is_never):
            raise ValueError(f"the rule {self.stop} ignores the constraints; use ml.stop.kkt_below")

    def _prepared(self, data: Any) -> Any:
        return data if self.prepare is None or not hasattr(data, "items") else self.prepare(data)

    def conform(self, data: Any, example: Theta) -> tuple[Theta, tuple[int, ...]]:
        """A user's instances as a batch like `example`, and the axes that counted them."""
        return instances.conform(self._prepared(data), example, "θ", self.labels, self.missing)

    def _require_unread(self, unusable: dict[str, str]) -> None:
        """Entries that are not numbers, such as names and dates, are dropped unless the problem asks for them."""
        theta, penalty, constraints = Watched(trees.take(self.theta, 0)), self.penalty, self.constraints
        of_point = [function for function in (self.loss, self.stop) if callable(function)]
        readers = [
            self._start,
            self.optimum,
            self.smoothness,
            *(lambda theta, function=function: function(self._start(theta), theta) for function in of_point),
            penalty and (lambda theta: penalty.value(self.initial_point(theta), theta)),
            constraints and (lambda theta: constraints.at(theta, self.dimension, self.dtype)),
        ]
        for read in filter(callable, readers):
            with contextlib.suppress(Exception), self._trying():  # The dry run reports any failure.
                read(theta)
        if wanted := [key for key in unusable if key in theta.read or theta.reads_all]:
            raise ValueError(unusable[wanted[0]])

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        """Call users' functions as a run would, and leave no trace in the random generators."""
        with plain_torch(), seeded(0), Promote(self.dtype):
            yield

    def replace(self, **changes: Any) -> "Problem":
        """A copy with some arguments changed, such as `theta=held_out` or `t_max=250`."""
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        return f"Problem({self.name!r}, t_max={self.t_max})"

    @property
    def own_instances(self) -> Theta | None:
        """The instances that were given as `theta`, or None if θ is drawn by a program."""
        return None if callable(self.theta) else self.theta

    @property
    def instance_count(self) -> int | None:
        """The number of `own_instances`, or None if a program can draw any number."""
        return None if self.own_instances is None else instances.count(self.own_instances)

    @cached_property
    def examples(self) -> list[Theta]:
        """A few instances, which tell shapes and serve the dry run."""
        if count := self.instance_count:
            return [trees.apply(torch.clone, trees.take(self.theta, i)) for i in range(min(count, _EXAMPLES))]
        with plain_torch(), seeded(0, Reach(self.theta).generators.values()), blaming("theta"):
            draws = [self.theta() for _ in range(_EXAMPLES)]
            if not all(isinstance(draw, Mapping) for draw in draws):
                raise MistakeError(f"theta must return a dict of tensors, not {type(draws[0]).__name__}")
            tensors = [
                {key: instances.as_tensor(value, f"θ[{key!r}]", key in self.missing) for key, value in draw.items()}
                for draw in draws
            ]
            return trees.cast(tensors, self.dtype)

    @cached_property
    def shapes(self) -> Shapes:
        """The shape of x as the loss sees it, or the shape of each of its entries."""
        with plain_torch(), seeded(0), blaming("start"):
            start = self._start(self.examples[0])
        return {key: part.shape for key, part in start.items()} if isinstance(start, dict) else start.shape

    @cached_property
    def dimension(self) -> int:
        """The length of x as algorithms see it."""
        shapes = self.shapes
        return sum(shape.numel() for shape in shapes.values()) if isinstance(shapes, dict) else shapes.numel()

    @cached_property
    def differentiable(self) -> bool:
        """Whether autograd can follow the loss. If not, only gradient-free algorithms and rules apply."""
        for theta in self.examples:
            try:
                with self._trying(), torch.enable_grad():
                    x = self.initial_point(theta).clone().requires_grad_()
                    torch.autograd.grad(self.value(x, theta), x)
                return True
            except Exception:  # The dry run reports a loss that fails even without a gradient.
                continue
        return False

    @cached_property
    def keys_in_objective(self) -> list[str]:
        """The entries of θ that the loss or the penalty looks at. Any other, such as a ground truth, is no input."""
        theta = Watched(self.examples[0])
        with self._trying():
            self.value(x := self.initial_point(self.examples[0]), theta)
            if self.penalty is not None:
                self.penalty.value(self.shaped(x), theta)
        return [key for key in self.examples[0] if key in theta.read]

    @property
    def squares(self) -> LeastSquares | None:
        """The loss, if it is declared a sum over residuals."""
        return self.loss if isinstance(self.loss, LeastSquares) else None

    @cached_property
    def residual_count(self) -> int:
        """The length of `residuals`."""
        with self._trying():
            return len(self.residuals(self.initial_point(self.examples[0]), self.examples[0]))

    def residuals(self, x: Tensor, theta: Theta) -> Tensor:
        """The residuals of a least-squares loss at a flat x, as one real vector."""
        if self.squares is None:
            raise MistakeError("residuals and their Jacobian need a loss from ml.least_squares")
        return self.squares.flat(self.unflatten(x), theta).to(x.dtype)

    @cached_property
    def rule(self) -> Rule:
        """`stop` as a `Rule`, also if it was given as a function."""
        return self.stop if isinstance(self.stop, Rule) else when(self.stop, self.differentiable)

    @property
    def functions(self) -> tuple[Any, ...]:
        """All that a run calls, which is everything but the source of θ."""
        return (
            self.loss,
            self.start,
            self.stop,
            self.penalty,
            self.constraints,
            self.requires,
            self.optimum,
            self.smoothness,
        )

    @property
    def requirements(self) -> dict[str, Callable[[Theta], Tensor]]:
        """What must be true of each θ, in words, with a test of it: the problem's own conditions and its penalty's."""
        return {**self.requires, **(self.penalty.requires if self.penalty else {})}

    @property
    def is_primal_dual(self) -> bool:
        """Whether the stopping rule judges more than x. The loss then need not fall, so the events mean little."""
        return self.constraints is not None or (self.rule.sees_state and not isinstance(self.stop, Rule))

    def check(self, theta: Theta) -> None:
        """Raise unless every instance of a batch has what the problem and its penalty require."""
        for words, test in self.requirements.items():
            with blaming(f"the penalty, at θ with the keys {list(theta)},"):
                failing = (~torch.vmap(test)(theta)).nonzero()
            if len(failing):
                raise ValueError(f"{words}, but instance {int(failing[0])} breaks this")

    def initial_point(self, theta: Theta) -> Tensor:
        """x_0, flat."""
        return torch.cat([part.reshape(-1) for part in trees.leaves(self._start(theta))])

    def unflatten(self, x: Tensor) -> Any:
        """x as the loss sees it. Leading axes are kept."""
        return unflatten(x, self.shapes)

    def shaped(self, x: Tensor) -> Tensor:
        """x as a penalty sees it, which is flat if the start is a dict."""
        return x if isinstance(self.shapes, dict) else self.unflatten(x)

    def value(self, x: Tensor, theta: Theta) -> Tensor:
        """The loss at a flat x, without the penalty."""
        try:
            value = self.loss(self.unflatten(x), theta)
        except KeyError as error:
            raise MistakeError(f"the loss failed with {describe(error)}; θ has the keys {list(theta)}") from error
        value = trees.real(value, "the loss").to(x.device, x.dtype)
        if value.numel() != 1:
            raise MistakeError(f"the loss must be a scalar, but has shape {tuple(value.shape)}; add .sum() or .mean()")
        return value.reshape(())

    def _start(self, theta: Theta) -> Any:
        start = self.start
        if isinstance(start, torch.nn.Module):
            start = dict(start.named_parameters())
        elif callable(start):
            start = start(theta)
        if isinstance(start, Mapping):
            return {key: trees.real(part, "start").to(self.dtype).detach() for key, part in start.items()}
        return trees.real(start, "start").to(self.dtype).detach()

    def _with_working_types(self, data: Theta) -> Theta:
        """Whole numbers become floats, except where the loss needs them whole, as it does labels and indices."""
        whole = [key for key, value in data.items() if not value.is_floating_point()]

        def converted(theta: Theta, kept: tuple[str, ...]) -> Theta:
            return {key: value if key in kept else value.to(self.dtype) for key, value in theta.items()}

        subsets = (kept for size in range(len(whole) + 1) for kept in itertools.combinations(whole, size))
        for kept in itertools.islice(subsets, _MOST_TYPE_CHOICES if whole else 0):
            theta = converted(trees.take(data, 0), kept)
            try:
                with self._trying():
                    self.loss(self._start(theta), theta)
            except Exception:  # Try the next choice; the dry run reports a loss that fails with all of them.
                continue
            return converted(data, kept)
        return converted(data, tuple(whole))
