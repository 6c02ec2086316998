"""Pathwise gradients of the objective, for an α too large for score functions.

A differentiable functional of a short run is differentiated as it is. For any other objective the stand-in is the pace
at which the log error falls. A pool of runs then advances a few steps at a time, and one that finishes restarts on
another problem, so memory does not depend on `t_max`. A stand-in only guides training, and is in no certificate.
"""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pyro
import torch
from torch import Tensor

from ..engine.capture import Function, Uncapturable, capture
from ..engine.lockstep import Lockstep
from ..engine.rewrites import ScalarIndices
from ..engine.run_time import in_torch
from ..engine.stats import Stats, Status
from ..engine.tape import record
from ..engine.transition import Carry, Start
from ..interface.instances import Theta
from ..interface.oracle import Oracle
from ..process.runs import Runs, Setting
from ..utils import trees
from ..utils.isolation import plain_torch, seeded
from .evaluation import Evaluator

UNROLL = 6
"""Steps of a long run to differentiate through. Fewer reward a caution that stalls it."""

_LONGEST_WHOLE_RUN = 50
"""Steps of a run that may be differentiated from start to end."""
_LEAST_POOL, _LARGEST_POOL, _NUMBERS_IN_A_POOL = 4, 32, 2**22
"""The runs that one gradient averages over: as many as hold so many numbers, within those limits."""
_MOST_NUMBERS_HELD = 2**26
"""Differentiating holds all that the pool's steps write, and several times that on the way back: about 2 GB at most."""

_MOST_OPERATIONS = 18_000
"""For more in the unrolled steps, recording their gradient would take more time than all of training is given."""

_PASSES = 2.2
"""A step and its gradient take about so many times the operations of a step."""

_SECONDS_TO_RECORD = 5e-4
"""For each operation of the unrolled steps."""

_LARGEST_GRADIENT = 2, 30
"""In medians: usually, and where the objective asks for descent, which only the rare run that ascends can teach."""

_ASCENT_WEIGHT, _ASCENT_WIDTH = 30.0, 0.003
"""Where the objective asks for descent, a step that raises the log loss costs so many times the rise. The hinge is
rounded over this width, so that a step which barely descends is discouraged too."""


def _log_error(oracle: Oracle) -> Tensor:
    """The mean log of the stopping rule's quantity over the points of a step, so that rejected trials teach too."""
    rule, observer = oracle.problem.rule, oracle.observer()
    points = [point.x for point in oracle.memo.points.values() if "loss" in point.known and "rows" not in point.known]
    return rule.log_error(torch.stack([rule.residual(observer, x) for x in points])).mean()


def _ascent(before: Tensor, after: Tensor) -> Tensor:
    rise = ((after - before) / before.abs().detach()).asinh()
    return _ASCENT_WEIGHT * _ASCENT_WIDTH * torch.nn.functional.softplus(rise / _ASCENT_WIDTH)


class Pathwise:
    """Running trajectories on the given rows of the evaluator's problems, none longer than `horizon` steps."""

    def __init__(self, evaluate: Evaluator, rows: Tensor, horizon: int) -> None:
        self.evaluate, self.rows, self.problem = evaluate, rows, evaluate.space.problem
        self._horizon = horizon
        self._carry: Carry | None = None
        self._batched: Function | None = None

    @cached_property
    def is_exact(self) -> bool:
        """Whether the objective is a function of a short run's end that autograd can follow."""
        objective, layout = self.evaluate.objective, self.evaluate.kernel.layout
        if objective.of_one is None or self.problem.t_max > _LONGEST_WHOLE_RUN or set(objective.keep) - {"x", "theta"}:
            return False

        def gradient(x: Tensor, loss: Tensor) -> Sequence[Tensor]:
            with torch.enable_grad():
                x, loss = x.detach().requires_grad_(), loss.detach().requires_grad_()
                value = self._value(layout.stats | {"x": x, "loss": loss}, layout.start.theta)
                return torch.autograd.grad(value, (x, loss), materialize_grads=True)

        try:
            with seeded(0), self.evaluate.kernel.transition.context():
                capture(gradient, [layout.stats["x"], layout.stats["loss"]])
        except Uncapturable:
            return False
        return True

    @property
    def _unroll(self) -> int:
        return self.problem.t_max if self.is_exact else UNROLL

    @cached_property
    def is_possible(self) -> bool:
        """Whether gradients can flow through a step and fit in time and memory."""
        kernel, problem = self.evaluate.kernel, self.problem
        can_batch = kernel.graphs is not None and not Lockstep.obstacle(kernel.graphs)
        if not can_batch or not problem.differentiable or problem.constraints:
            return False
        operations, work = (self._unroll * count for count in kernel.step_cost)
        if operations > _MOST_OPERATIONS or _LEAST_POOL * work > _MOST_NUMBERS_HELD:
            return False
        theta = kernel.layout.start.theta
        try:
            with seeded(0), kernel.transition.context():
                torch.vmap(Oracle(problem, theta, vectorised=True).gradient)(problem.initial_point(theta)[None])
        except RuntimeError:  # torch.func refuses some of users' own autograd functions.
            return False
        return True

    @property
    def _size(self) -> int:
        per_run = self.evaluate.kernel.step_cost.work + 8 * self.evaluate.space.size
        return max(_LEAST_POOL, min(_LARGEST_POOL, _NUMBERS_IN_A_POOL // per_run))

    @property
    def seconds(self) -> float:
        """The modelled time of one estimate."""
        graphs = self.evaluate.kernel.graphs
        return _PASSES * (self._unroll + 1) * self._size * in_torch(graphs and graphs.step, self._size).step

    def estimate(self, z: Tensor) -> tuple[float, Tensor]:
        """Advance the pool. Return the objective's mean, in [0, 1], and the gradient of its logarithm in z."""
        gradients, outcomes = self._advanced(z)
        # A few runs have huge gradients, or NaN, and must not outweigh the rest.
        gradients = gradients.cpu().nan_to_num(0, 0, 0)
        norms = gradients.norm(dim=1, keepdim=True)
        most = _LARGEST_GRADIENT[self.evaluate.objective.needs_descent]
        gradient = (gradients * (most * norms.median() / norms).nan_to_num(0, 0, 0).clamp_max(1)).mean(0)
        if self.is_exact:
            value = max(float(outcomes.nan_to_num(1, 1, 1).clamp(0, 1).mean()), 1e-6)
            return value, gradient / value
        # τ is about distance/decay, and the mean log error over the unrolled steps about −decay·(UNROLL + 1)/2.
        assert self._carry is not None
        rule, t_max = self.problem.rule, self.problem.t_max
        distances = rule.log_distance(rule.log_error(self._carry.stats["first_residual"]))
        distance = max(float(distances.nan_to_num(0, 0, 0).mean()), 1.0)
        decay = max(float(outcomes.nan_to_num(0, 0, 0).mean()), distance / t_max)
        return min(distance / decay / t_max, 1.0), gradient / (decay * (UNROLL + 1) / 2)

    def _advanced(self, z: Tensor) -> tuple[Tensor, Tensor]:
        kernel, training, size = self.evaluate.kernel, self.evaluate.training, self._size
        if self._carry is None:
            done = kernel.layout.stats | {"status": torch.tensor(Status.SOLVED.value)}
            carry = kernel.layout.carry._replace(alpha={}, stats=done)
            self._carry = trees.apply(lambda leaf: leaf.to(kernel.device).expand(size, *leaf.shape), carry)
            training.spent += _SECONDS_TO_RECORD * self._unroll * kernel.step_cost.operations
        rows = self.rows[torch.randint(len(self.rows), (size,), generator=training.generator())]
        eta = [kernel.noise.draw(size, training.next_seed()) for _ in range(self._unroll)]
        problems = self.evaluate.problems.head(int(self.rows.max()) + 1)
        theta = {key: problems[key][rows] for key in self._carry.theta}
        inputs, self._spec = trees.flatten(((self._carry, theta, eta), z.detach()))
        inputs = [leaf.to(kernel.device).contiguous() for leaf in inputs]
        with plain_torch():
            if self._batched is None:
                with seeded(0), pyro.validation_enabled(False):
                    self._batched = record(self._flat, inputs) or self._flat
            with seeded(0) if self._batched == self._flat else torch.inference_mode():
                gradients, outcomes, *leaves = self._batched(*inputs)
            training.spent += self.seconds
            self._carry = trees.like(self._carry, leaves)
            return gradients.clone(), outcomes.clone()

    def _flat(self, *leaves: Tensor) -> Sequence[Tensor]:
        runs, z = trees.unflatten(leaves, self._spec)
        return trees.leaves(torch.vmap(torch.func.grad(self._unrolled, has_aux=True), in_dims=(None, 0))(z, runs))

    def _value(self, stats: Stats, theta: Theta) -> Tensor:
        """The objective of one finished run."""
        objective, setting = self.evaluate.objective, Setting.of(self.evaluate.kernel)
        assert objective.of_one is not None
        value = objective.of_one(Runs(setting, stats, {"x": self.problem.unflatten(stats["x"]), "theta": theta}))
        return (value.reshape(()) - objective.in_units(0, setting)) / objective.span(setting)

    def _unrolled(self, z: Tensor, run: tuple[Carry, Theta, list[Any]]) -> tuple[Tensor, Any]:
        """What is differentiated; and the objective's value or else the decay in a step, with the run's new state."""
        (carry, theta, etas), log_error, kernel = run, self.problem.rule.log_error, self.evaluate.kernel
        transition = dataclasses.replace(kernel.transition, shared=self.evaluate.space.alpha(z), vectorised=True)
        with transition.context(kernel.device), ScalarIndices(lambda index: True):
            horizon = self.problem.t_max if self.is_exact else self._horizon
            fresh = transition.begin(Start.cold(self.problem, horizon, theta, {}))[0]
            carry = trees.choose(carry.stats["status"] == Status.RUNNING.value, carry, fresh)
            before, total = log_error(carry.stats["residual"]), z.new_zeros(())
            for eta in etas:
                running, stats = carry.stats["status"] == Status.RUNNING.value, carry.stats
                carry, oracle = transition.advance(carry, eta)
                ascent = _ascent(stats["loss"], carry.stats["loss"]) if self.evaluate.objective.needs_descent else 0
                total = total + running * (_log_error(oracle) + ascent)
                carry = carry._replace(stats=trees.choose(running, carry.stats, stats))
            if self.is_exact:
                return (value := self._value(carry.stats, carry.theta)), (value, carry)
            return total / UNROLL, ((before - log_error(carry.stats["residual"])) / UNROLL, carry)
