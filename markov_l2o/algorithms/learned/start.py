"""A start that is predicted from θ."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...interface.algorithm import Algorithm, Alpha, Wrapper
from ...interface.examples import Examples
from ...interface.instances import Theta
from ...interface.oracle import Oracle
from ...interface.problem import Problem

_RIDGES = torch.logspace(-10, 1, 12, dtype=torch.float64)
"""The penalties that are tried, relative to the mean eigenvalue of the features' Gram matrix."""

_MOST_FEATURES, _MOST_WEIGHTS = 1024, 2**20
"""Limits on the numbers in θ and in W. Beyond them the prediction would cost more than the steps that it saves."""
_WORTH_WHILE = 0.5
"""A prediction must leave at most this share of the distance that the mean solution leaves."""

_FEW_UNKNOWNS, _EXAMPLES_PER_WEIGHT, _WORTH_A_CORRECTION = 12, 5, 0.8
"""Terms of second order need few unknowns and so many examples for each term, and must cut the error to this share."""

_MOST_GUESSES, _JITTER = 1024, 0.02
"""Guesses are prior solutions, moved by this share of their spread, so that none is any instance's own."""

_WEIGHTS, _CENTRE = "start/", "start_centre/"


def _pairs(linear: Any) -> Tensor:
    """The products of each two coordinates of a prediction, and the coordinates themselves."""
    return torch.cat([linear[..., i:] * linear[..., i : i + 1] for i in range(linear.shape[-1])] + [linear], -1)


def _second_order(linear: Tensor, misses: Tensor, spread: Tensor) -> tuple[Alpha, Tensor]:
    """A few unknowns can afford a correction that is quadratic in the linear prediction, with its constant term."""
    pairs = _pairs(linear)
    if linear.shape[1] > _FEW_UNKNOWNS or len(pairs) < _EXAMPLES_PER_WEIGHT * pairs.shape[1]:
        return {}, misses.new_zeros(())
    unit = pairs.std(0).pow(-1).nan_to_num(0, 0, 0)
    weights = unit[:, None] * (torch.linalg.pinv((pairs - pairs.mean(0)) * unit, rtol=1e-6) @ misses)
    left = (misses - (pairs - pairs.mean(0)) @ weights) / spread
    if not left.norm(dim=1).median() < _WORTH_A_CORRECTION * (misses / spread).norm(dim=1).median():
        return {}, misses.new_zeros(())
    return {"start_pairs": weights}, -pairs.mean(0) @ weights


def _predicted(alpha: Alpha, theta: Theta) -> Tensor:
    """A missing entry of θ counts as its mean."""
    keys = [name.removeprefix(_WEIGHTS) for name in alpha if name.startswith(_WEIGHTS)]
    features = {key: (theta[key].reshape(-1) - alpha[_CENTRE + key]).nan_to_num(0, 0, 0) for key in keys}
    linear = sum(features[key] @ alpha[_WEIGHTS + key] for key in keys)
    return alpha["start"] + linear + (_pairs(linear) @ alpha["start_pairs"] if "start_pairs" in alpha else 0)


def _guesses(examples: Examples) -> Alpha:
    ends = examples.end[examples.solved][:_MOST_GUESSES]
    if not examples.has_several_minima or len(ends) < 2:
        return {}
    spread = ends.quantile(0.75, 0) - ends.quantile(0.25, 0)
    return {"guesses": ends + _JITTER * spread / len(ends) ** (1 / 4) * torch.randn_like(ends)}


def regression(problem: Problem, examples: Examples) -> Alpha:
    """The affine map from θ to the solved examples' moves, if worth while. Leave-one-out errors choose its ridge."""
    keys, solved = problem.keys_in_objective, examples.solved
    sizes, count = [examples.theta[key][0].numel() for key in keys], int(solved.sum())
    if not 0 < sum(sizes) <= min(_MOST_FEATURES, _MOST_WEIGHTS // problem.dimension) or count < 8:
        return {}
    features = torch.cat([examples.theta[key][solved].reshape(count, -1).double() for key in keys], 1)
    moves = (examples.end - examples.start)[solved].double()
    centre = features.where(features.isfinite(), torch.nan).nanmean(0).nan_to_num(0)
    features = (features - centre).nan_to_num(0, 0, 0)
    unit = features.std(0).pow(-1).nan_to_num(0, 0, 0)
    # Each coordinate is measured against its own spread, unless that is far below the usual one.
    targets, spread = moves - moves.mean(0), moves.std(0).clamp_min(1e-3 * moves.abs().mean(0) + 1e-300)
    left, values, right = torch.linalg.svd(features * unit, full_matrices=False)
    projected, errors = left.T @ targets, []
    for shrunk in (shrinkages := values**2 / (values**2 + _RIDGES[:, None] * values.square().mean())):
        leverage = left.square() @ shrunk + 1 / count
        errors.append((((targets - left * shrunk @ projected) / spread).norm(dim=1) / (1 - leverage)).median())
    error, best = torch.stack(errors).nan_to_num(torch.inf).min(0)
    if not error < _WORTH_WHILE * (targets / spread).norm(dim=1).median():
        return {}
    weights = unit[:, None] * (right.T * (shrinkages[best] / values).nan_to_num(0, 0, 0) @ projected)
    correction, offset = _second_order(features @ weights, targets - features @ weights, spread)
    parts = {_WEIGHTS: weights.split(sizes), _CENTRE: centre.split(sizes)}
    return (
        {kind + key: parts[kind][i] for kind in parts for i, key in enumerate(keys)}
        | correction
        | {"start": moves.mean(0) + offset}
    )


@dataclass(frozen=True)
class LearnedStart(Wrapper):
    """`inner`, from x₀ = prox(start + b + W·θ) wherever that has a lower objective than the given start.

    W and b are fitted by ridge regression to the solutions of prior problems. Up to 12 unknowns also get terms
    of second order in W·θ. Only entries of θ that the loss or the penalty reads are used. Comparing the two starts
    costs one more oracle call. On learned warm starts, see Sambharya and others, arXiv 2309.07835.

    Where the class has several minima, the best of `guesses` typical solutions competes too, for one call each.
    """

    inner: Algorithm
    guesses: int = 0

    def calibrate(self, problem: Problem, examples: Examples) -> Alpha:
        if entries := regression(problem, examples):
            moves = torch.vmap(lambda theta: _predicted(entries, theta))(examples.theta)
            examples = replace(examples, start=examples.start + moves.to(examples.start.dtype))
        return self.inner.calibrate(problem, examples) | entries | _guesses(examples)

    def init(self, alpha: Alpha, oracle: Oracle, x: Tensor) -> Any:
        candidates = [oracle.start + _predicted(alpha, oracle.theta)] if "start" in alpha else []
        if self.guesses and "guesses" in alpha:
            points = alpha["guesses"][: self.guesses]
            candidates.append(points[oracle.losses(points).nan_to_num(torch.inf).argmin()])
        least = oracle.objective(x) if candidates else x.new_zeros(())
        for candidate in candidates:
            # A vanishing step moves it into the penalty's domain, and no further.
            candidate = oracle.prox(candidate, torch.finfo(x.dtype).eps ** 2)
            x = torch.where(oracle.objective(candidate) < least, candidate, x)
            least = least.fmin(oracle.objective(candidate))
        return self.inner.init(alpha, oracle, x)
