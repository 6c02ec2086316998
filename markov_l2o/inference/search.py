"""Score-function search on the true stopping time, for the few parameters that matter most.

It is a separable natural evolution strategy (Schaul, Glasmachers and Schmidhuber, 2011), with antithetic draws and
shared problems.
"""

import math

import torch
from torch import Tensor

from .evaluation import Evaluator


def utilities(efforts: Tensor) -> Tensor:
    """Weights by rank that sum to 0 and favour the better half."""
    ranks = efforts.argsort(stable=True).argsort() + 1.0
    weights = (math.log(len(efforts) / 2 + 1) - ranks.double().log()).clamp_min(0)
    return weights / weights.sum() - 1 / len(efforts)


def search(
    evaluate: Evaluator, rows: Tensor, z: Tensor, spread: Tensor, steps: float, generations: int, seconds: float
) -> tuple[Tensor, Tensor]:
    """Improve z, whose mean stopping time is `steps`. Return it with the spread that the search ended on."""
    training, t_max = evaluate.training, evaluate.space.problem.t_max
    deadline, generator = training.spent + seconds, training.generator()
    pairs = 4 if len(z) <= 3 else 8
    for generation in range(generations):
        if training.spent >= deadline or not len(z):
            break
        horizon = min(t_max, int(2 * steps) + min(int(2 * steps), 100) + 5)
        allowance = (deadline - training.spent) / (generations - generation)
        affordable = allowance / (4 * pairs * (steps + 1) * evaluate.kernel.seconds_per_run)
        shared = rows[torch.randperm(len(rows), generator=generator)[: min(max(int(affordable), 1), 24)]]
        noise = torch.randn(pairs, len(z), generator=generator, dtype=torch.float64)
        noise = torch.cat([noise, -noise])
        efforts = evaluate(z + spread * noise, shared, horizon)["effort"]
        weights = utilities(efforts.sqrt().mean(1))  # The root keeps one unlucky run from deciding a rank.
        z, spread = z + spread * (weights @ noise), 0.96 * spread * (0.25 * weights @ (noise.square() - 1)).exp()
        steps = min(t_max, (steps + float(efforts.mean(1).quantile(0.25))) / 2)
    return z, spread
