"""The average case beats the worst case.

99% of these matrices are diagonal, and badly scaled; the rest are rotated. Gradient descent with the worst-case step
1/L is slow on all of them. A learned preconditioner is fast on nearly all, and the certificate says how nearly.
"""

import pyro
import pyro.distributions as dist
import torch

import markov_l2o as ml

scales = torch.logspace(0, 2, 5, dtype=torch.float64)
rotation = torch.linalg.qr(torch.arange(25.0).reshape(5, 5).square().sin().double()).Q


def theta():
    diagonal = torch.diag(scales * pyro.sample("jitter", dist.Uniform(torch.full((5,), 0.8), 1.0).to_event(1)))
    rotated = pyro.sample("rotated", dist.Bernoulli(0.01)) == 1
    return {"A": torch.where(rotated, rotation @ diagonal @ rotation.T, diagonal)}


problem = ml.Problem(
    theta,
    lambda x, theta: x @ theta["A"] @ x / 2,
    start=torch.ones(5),
    stop=ml.stop.gradient_below(1e-6),
    t_max=2000,
    smoothness=100.0,
)
solver = ml.learn(
    problem, ml.algorithms.PreconditionedGradientDescent(), n_prior=100, n=2000, claims=["stopping_time", "solved"]
)
worst_case = ml.sample(problem, ml.algorithms.GradientDescent(), 200)
print(solver.certificate, worst_case, sep="\n\n")

assert solver.certificate["stopping_time"].bound < worst_case.stopping_time.mean() / 10
assert 0.97 < solver.certificate["solved"].bound < 0.99
