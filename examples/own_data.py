"""Your own instances and your own `nn.Module`: learn, save, load, solve, and check on held-out instances."""

import numpy as np
import torch

import markov_l2o as ml

rng = np.random.default_rng(0)
features = rng.normal(size=(900, 60, 4)) * [0.3, 1, 3, 10]
labels = (features @ [3, -1, 0.3, 0.1] + 2 * rng.normal(size=(900, 60)) > 0).astype(int)
old, new = ({"features": features[rows], "labels": labels[rows]} for rows in (slice(600), slice(600, None)))

classifier = torch.nn.Linear(4, 2)


def loss(weights, theta):
    logits = torch.func.functional_call(classifier, weights, theta["features"])
    decay = 1e-3 * sum(weight.square().sum() for weight in weights.values())
    return torch.nn.functional.cross_entropy(logits, theta["labels"]) + decay


# A saved solver belongs to one start, so the start must be the same in every process.
start = {name: torch.zeros_like(weight) for name, weight in classifier.named_parameters()}
problem = ml.Problem(old, loss, start=start, stop=ml.stop.gradient_below(1e-6), t_max=200)
ml.learn(problem, ml.algorithms.QuasiNewton(ml.algorithms.Dense())).save("classifier.safetensors")

solver = ml.load("classifier.safetensors", problem)
solution = solver.solve(new)
certificate = ml.certify(problem.replace(theta=new), solver, baseline=ml.algorithms.LBFGS())
print(solution, certificate, sep="\n\n")

assert solution.solved.all() and solution.x["weight"].shape == (300, 2, 4) and solution.drift is None
assert certificate["speed_up"].bound > 1.5
