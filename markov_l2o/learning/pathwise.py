"""Pathwise gradients of a smooth stand-in for the stopping time, for an α too large for score functions.

A pool of trajectories advances a few steps at a time, and one that finishes restarts on another problem. So memory
does not depend on `t_max`. The stand-in only ever guides training: it is never part of a certificate.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..instances import Theta
from ..isolation import LOCK, Stream, one_thread
from ..oracle import Oracle
from ..process.ledger import Status
from ..process.tape import record
from ..process.taped import Taped
from ..process.transition import Carry
from .evaluation import Evaluator

UNROLL = 6
"""Steps to differentiate through. Fewer reward a caution that stalls long runs."""


def _log_error(oracle: Oracle) -> Tensor:
    """The mean log of the stopping rule's quantity over the points of a step, so that rejected trials teach too."""
    rule, observer = oracle.problem.rule, oracle.observer()
    points = [point.x for point in oracle.memo.points.values() if "loss" in point.known and "rows" not in point.known]
    return rule.log_error(torch.stack([rule.residual(observer, x) for x in points])).mean()


class Pool:
    """Running trajectories on the given rows of the evaluator's problems, none longer than `horizon` steps."""

    def __init__(self, evaluator: Evaluator, rows: Tensor, horizon: int) -> None:
        self.chart, self.kernel, self.workshop = evaluator.chart, evaluator.kernel, evaluator.workshop
        self.theta, self.rows, self.horizon = evaluator.theta, rows, horizon
        self.size = max(4, min(32, 2**22 // (self.kernel.work + 8 * self.chart.size)))
        self.stream = Stream(self.workshop.next_seed())
        carry = trees.unflatten(self.kernel.example, self.kernel.carry_spec)._replace(alpha={})
        carry = carry._replace(ledger=carry.ledger | {"status": torch.tensor(Status.SOLVED.value)})
        self.carry = trees.apply(lambda leaf: leaf.to(self.kernel.device).expand(self.size, *leaf.shape), carry)
        self._taped = Taped(self._flat)
        self._seconds = 0.0

    def gradient(self, z: Tensor) -> tuple[Tensor, float]:
        """Advance the pool. Return the gradient in z of the mean log error, and its mean decay in a step."""
        with self.stream:
            rows = self.rows[torch.randint(len(self.rows), (self.size,))]
        eta = [self.kernel.noise.draw(self.size, self.stream) for _ in range(UNROLL)]
        theta = {key: self.theta[key][rows] for key in self.carry.theta}
        inputs, self._spec = trees.flatten(((self.carry, theta, eta), z.detach()))
        inputs = [leaf.to(self.kernel.device) for leaf in inputs]
        with one_thread():
            if not self._seconds:
                with LOCK, torch.no_grad():
                    tape = record(self._flat, inputs)[1]
                self._seconds = 1e-3 + 4e-6 * tape.operations + 0.6e-9 * tape.work
            gradients, decay, *leaves = self._taped(*inputs)
            self.workshop.spent += self._seconds
            self.carry = trees.unflatten(leaves, trees.flatten(self.carry)[1])
            # A few runs have huge gradients, or NaN; none may outweigh the typical one.
            gradients = gradients.cpu().nan_to_num(0, 0, 0)
            norms = gradients.norm(dim=1, keepdim=True)
            clipped = gradients * (2 * norms.median() / norms).nan_to_num(0, 0, 0).clamp_max(1)
            return clipped.mean(0), float(decay.nan_to_num(0, 0, 0).mean())

    @property
    def distance(self) -> float:
        """The mean log error that a run has to lose."""
        rule = self.chart.problem.rule
        first = rule.log_error(self.carry.ledger["first_residual"])
        return max(float(rule.log_distance(first).nan_to_num(0, 0, 0).mean()), 1.0)

    def _flat(self, *leaves: Tensor) -> Sequence[Tensor]:
        runs, z = trees.unflatten(leaves, self._spec)
        return trees.leaves(torch.vmap(torch.func.grad(self._unrolled, has_aux=True), in_dims=(None, 0))(z, runs))

    def _unrolled(self, z: Tensor, run: tuple[Carry, Theta, list[Any]]) -> tuple[Tensor, Any]:
        (carry, theta, etas), log_error = run, self.chart.problem.rule.log_error
        transition = dataclasses.replace(self.kernel.transition, shared=self.chart.alpha(z))
        with self.kernel.context():
            fresh = transition.begin(torch.tensor(self.horizon), theta, {})[0]
            carry = trees.choose(carry.ledger["status"] == Status.RUNNING.value, carry, fresh)
            before, total = log_error(carry.ledger["residual"]), z.new_zeros(())
            for eta in etas:
                running = carry.ledger["status"] == Status.RUNNING.value
                carry, oracle = transition.advance(carry, eta)
                total = total + running * _log_error(oracle)
            return total / UNROLL, ((before - log_error(carry.ledger["residual"])) / UNROLL, carry)
