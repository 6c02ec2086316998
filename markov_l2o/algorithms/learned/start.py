"""A start that is predicted from θ."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...interface.algorithm import Algorithm, Alpha, Examples, Wrapper
from ...interface.instances import Theta
from ...interface.oracle import Oracle
from ...interface.problem import Problem

_RIDGES = torch.logspace(-10, 1, 12, dtype=torch.float64)
"""The penalties that are tried, relative to the mean eigenvalue of the features' Gram matrix."""

_MOST_FEATURES, _MOST_WEIGHTS = 1024, 2**20
_WORTH_WHILE = 0.5
"""A prediction must leave at most this share of the distance that the mean solution leaves."""

_KEY = "start/"


def _predicted(alpha: Alpha, theta: Theta) -> Tensor:
    weights = {name.removeprefix(_KEY): matrix for name, matrix in alpha.items() if name.startswith(_KEY)}
    return alpha["start"] + sum(theta[key].reshape(-1).to(w.dtype) @ w for key, w in weights.items())


def regression(problem: Problem, examples: Examples) -> Alpha:
    """The affine map from θ to the solved examples' moves, if worth while. Leave-one-out errors choose its ridge."""
    keys, solved = problem.keys_in_objective, examples.solved
    sizes, count = [examples.theta[key][0].numel() for key in keys], int(solved.sum())
    if not 0 < sum(sizes) <= min(_MOST_FEATURES, _MOST_WEIGHTS // problem.dimension) or count < 8:
        return {}
    features = torch.cat([examples.theta[key][solved].reshape(count, -1).double() for key in keys], 1)
    moves = (examples.end - examples.start)[solved].double()
    features = features.nan_to_num(0, 0, 0)
    centre, unit = features.mean(0), features.std(0).pow(-1).nan_to_num(0, 0, 0)
    # Each coordinate is measured against its own spread, unless that is far below the usual one.
    targets, spread = moves - moves.mean(0), moves.std(0).clamp_min(1e-3 * moves.abs().mean(0) + 1e-300)
    left, values, right = torch.linalg.svd((features - centre) * unit, full_matrices=False)
    projected, errors = left.T @ targets, []
    for shrunk in (shrinkages := values**2 / (values**2 + _RIDGES[:, None] * values.square().mean())):
        leverage = left.square() @ shrunk + 1 / count
        errors.append((((targets - left * shrunk @ projected) / spread).norm(dim=1) / (1 - leverage)).median())
    error, best = torch.stack(errors).nan_to_num(torch.inf).min(0)
    if not error < _WORTH_WHILE * (targets / spread).norm(dim=1).median():
        return {}
    weights = unit[:, None] * (right.T * (shrinkages[best] / values).nan_to_num(0, 0, 0) @ projected)
    entries = {_KEY + key: part for key, part in zip(keys, weights.split(sizes), strict=True)}
    return entries | {"start": moves.mean(0) - centre @ weights}


@dataclass(frozen=True)
class LearnedStart(Wrapper):
    """`inner`, from x₀ = prox(start + b + W·θ) wherever that has a lower objective than the given start.

    W and b are fitted by ridge regression to the solutions of prior problems. Only entries of θ that the loss or the
    penalty reads are used. Comparing the two starts costs one more oracle call.
    """

    inner: Algorithm

    def calibrate(self, problem: Problem, examples: Examples) -> Alpha:
        if entries := regression(problem, examples):
            moves = torch.vmap(lambda theta: _predicted(entries, theta))(examples.theta)
            examples = replace(examples, start=examples.start + moves.to(examples.start.dtype))
        return self.inner.calibrate(problem, examples) | entries

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Any:
        if "start" in alpha:
            # A vanishing step moves the guess into the penalty's domain, and no further.
            guess = oracle.prox(oracle.start + _predicted(alpha, oracle.theta), torch.finfo(x.dtype).eps ** 2)
            x = torch.where(oracle.objective(guess) < oracle.objective(x), guess, x)
        return self.inner.init(alpha, oracle, x)
