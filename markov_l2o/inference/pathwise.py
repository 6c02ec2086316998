"""Pathwise gradients of a smooth stand-in for the stopping time, for an α too large for score functions.

A pool of trajectories advances a few steps at a time, and one that finishes restarts on another problem. So memory
does not depend on `t_max`. The stand-in only ever guides training: it is never part of a certificate.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import pyro
import torch
from torch import Tensor

from ..engine.capture import Function
from ..engine.kernel import Kernel
from ..engine.lockstep import Lockstep
from ..engine.rewrites import ScalarIndices
from ..engine.stats import Status
from ..engine.tape import record
from ..engine.transition import Carry, Start
from ..interface.instances import Theta
from ..interface.oracle import Oracle
from ..utils import trees
from ..utils.isolation import plain_torch, seeded
from .evaluation import Evaluator

UNROLL = 6
"""Steps to differentiate through. Fewer reward a caution that stalls long runs."""

_LEAST_POOL, _MOST_NUMBERS_HELD = 4, 2**26
"""Differentiating holds all that the pool's steps write, and several times that on the way back: about 2 GB at most."""

_MOST_OPERATIONS = 3000
"""For a longer step, recording the unrolled gradient would take more time than all of training is given."""

_PASSES = 2.2
"""A step and its gradient take about so many times the operations of a step."""


def _log_error(oracle: Oracle) -> Tensor:
    """The mean log of the stopping rule's quantity over the points of a step, so that rejected trials teach too."""
    rule, observer = oracle.problem.rule, oracle.observer()
    points = [point.x for point in oracle.memo.points.values() if "loss" in point.known and "rows" not in point.known]
    return rule.log_error(torch.stack([rule.residual(observer, x) for x in points])).mean()


def can_differentiate(kernel: Kernel) -> bool:
    """Whether pathwise gradients can flow through a step and fit in time and memory."""
    problem, start = kernel.problem, kernel.layout.start
    if kernel.graphs is None or Lockstep.obstacle(kernel.graphs) or not problem.differentiable:
        return False
    operations, work = kernel.cost
    if operations > _MOST_OPERATIONS or _LEAST_POOL * UNROLL * work > _MOST_NUMBERS_HELD:
        return False
    try:
        with seeded(0), kernel.transition.context():
            torch.vmap(Oracle(problem, start.theta, vectorised=True).gradient)(problem.initial_point(start.theta)[None])
    except RuntimeError:  # torch.func refuses some of users' own autograd functions.
        return False
    return True


class Pool:
    """Running trajectories on the given rows of the evaluator's problems, none longer than `horizon` steps."""

    def __init__(self, evaluator: Evaluator, rows: Tensor, horizon: int) -> None:
        self.space, self.kernel, self.training = evaluator.space, evaluator.kernel, evaluator.training
        self.theta, self.rows, self.horizon = evaluator.theta, rows, horizon
        self.size = max(_LEAST_POOL, min(32, 2**22 // (self.kernel.cost[1] + 8 * self.space.size)))
        self.generator = self.training.generator()
        carry = self.kernel.layout.carry._replace(alpha={})
        carry = carry._replace(stats=carry.stats | {"status": torch.tensor(Status.SOLVED.value)})
        self.carry = trees.apply(lambda leaf: leaf.to(self.kernel.device).expand(self.size, *leaf.shape), carry)
        self._batched: Function | None = None
        self._seconds = 0.0

    def gradient(self, z: Tensor) -> tuple[Tensor, float]:
        """Advance the pool. Return the gradient in z of the mean log error, and its mean decay in a step."""
        rows = self.rows[torch.randint(len(self.rows), (self.size,), generator=self.generator)]
        seeds = torch.randint(2**62, (UNROLL,), generator=self.generator).tolist()
        eta = [self.kernel.noise.draw(self.size, seed) for seed in seeds]
        theta = {key: self.theta[key][rows] for key in self.carry.theta}
        inputs, self._spec = trees.flatten(((self.carry, theta, eta), z.detach()))
        inputs = [leaf.to(self.kernel.device).contiguous() for leaf in inputs]
        with plain_torch():
            if self._batched is None:
                with seeded(0), pyro.validation_enabled(False):
                    self._batched = record(self._flat, inputs) or self._flat
                operations, work = self.kernel.cost
                self._seconds = 1e-3 + _PASSES * (UNROLL + 1) * (4e-6 * operations + 0.6e-9 * work * self.size)
            with seeded(0) if self._batched == self._flat else torch.inference_mode():
                gradients, decay, *leaves = self._batched(*inputs)
            self.training.spent += self._seconds
            self.carry = trees.unflatten(leaves, trees.flatten(self.carry)[1])
            # A few runs have huge gradients, or NaN; none may outweigh the typical one.
            gradients = gradients.cpu().nan_to_num(0, 0, 0)
            norms = gradients.norm(dim=1, keepdim=True)
            clipped = gradients * (2 * norms.median() / norms).nan_to_num(0, 0, 0).clamp_max(1)
            return clipped.mean(0), float(decay.nan_to_num(0, 0, 0).mean())

    @property
    def distance(self) -> float:
        """The mean log error that a run has to lose."""
        rule = self.space.problem.rule
        first = rule.log_error(self.carry.stats["first_residual"])
        return max(float(rule.log_distance(first).nan_to_num(0, 0, 0).mean()), 1.0)

    def _flat(self, *leaves: Tensor) -> Sequence[Tensor]:
        runs, z = trees.unflatten(leaves, self._spec)
        return trees.leaves(torch.vmap(torch.func.grad(self._unrolled, has_aux=True), in_dims=(None, 0))(z, runs))

    def _unrolled(self, z: Tensor, run: tuple[Carry, Theta, list[Any]]) -> tuple[Tensor, Any]:
        (carry, theta, etas), log_error = run, self.space.problem.rule.log_error
        transition = dataclasses.replace(self.kernel.transition, shared=self.space.alpha(z), vectorised=True)
        with transition.context(self.kernel.device), ScalarIndices(lambda index: True):
            fresh = transition.begin(Start.cold(transition.problem, self.horizon, theta, {}))[0]
            carry = trees.choose(carry.stats["status"] == Status.RUNNING.value, carry, fresh)
            before, total = log_error(carry.stats["residual"]), z.new_zeros(())
            for eta in etas:
                running, stats = carry.stats["status"] == Status.RUNNING.value, carry.stats
                carry, oracle = transition.advance(carry, eta)
                carry = carry._replace(stats=trees.choose(running, carry.stats, stats))
                total = total + running * _log_error(oracle)
            return total / UNROLL, ((before - log_error(carry.stats["residual"])) / UNROLL, carry)
