"""Fitting 100,000 curves with standard errors, beside SciPy's `leastsq` and our classical Levenberg-Marquardt.

Arguments name the models; by default it runs all. The last four were not used in development.
"""

import sys
from functools import partial

import numpy as np
import scipy.optimize
import torch
from classes import normal, uniform
from timing import best_time, header, python, row

import markov_l2o as ml
from markov_l2o.problems import curves

N, FOR_SCIPY = 100_000, 1000
(U, V), B = curves.PIXELS.numpy(), curves.B_VALUES.numpy()


def model(name, function, x, low, high, noise, start, bounds=None):
    """Noisy curves of `function(torch or NumPy, x, p)`, for p uniform from `low` to `high`; and SciPy's model."""
    low, high, x = (torch.as_tensor(part, dtype=torch.float64) for part in (low, high, x))

    def curve():
        return function(torch, x, low + (high - low) * uniform("truth", 0, 1, len(low))) + noise * normal("e", len(x))

    problem = ml.problems.curve_fit(partial(function, torch), x, curve, start, bounds, name=name)
    return problem, partial(function, np, x.numpy())


def spot(p):
    return p[0] * np.exp(((U - p[1]) ** 2 + (V - p[2]) ** 2) * (-0.5 / p[3] ** 2)) + p[4]


def ivim(p):
    return p[0] * (p[1] * np.exp(-B * p[3]) + (1 - p[1]) * np.exp(-B * p[2]))


MODELS = {
    "spots": lambda: (ml.problems.spots(), spot),
    "diffusion": lambda: (ml.problems.diffusion(), ivim),
    "inversion-recovery": lambda: model(
        "inversion-recovery",
        lambda m, t, p: p[0] - p[1] * m.exp(-t / p[2]),
        [50, 100, 200, 400, 800, 1200, 2000, 3500],
        *([500, 900, 300], [1500, 2800, 2000], 15, [1000, 1800, 1000]),
    ),
    "dose-response": lambda: model(
        "dose-response",
        lambda m, dose, p: p[0] + (p[1] - p[0]) / (1 + m.exp(p[3] * (p[2] - dose))),
        np.linspace(-9, -4, 12),
        *([0, 80, -7.5, 1.5], [20, 120, -5.5, 3.5], 3, [10, 100, -6.5, 2.3]),
    ),
    "peak-anywhere": lambda: model(
        "peak-anywhere",
        lambda m, x, p: p[0] / (1 + ((x - p[1]) / p[2]) ** 2) + p[3],
        np.linspace(0, 100, 64),
        *([5, 5, 1.5, 0], [15, 95, 3, 2], 0.3, [10, 50, 2, 1], ([0, 0, 0.5, -10], [100, 100, 20, 10])),
    ),
    "any-frequency": lambda: model(
        "any-frequency",
        lambda m, t, p: p[0] * m.exp(-p[2] * t) * m.cos(p[1] * t) + p[3],
        np.linspace(0, 1, 48),
        *([0.7, 10, 0.5, -0.2], [1.3, 100, 2, 0.2], 0.05, [1, 50, 1, 0], ([0, 0, 0, -1], [5, 140, 10, 1])),
    ),
}


def benchmark(name):
    problem, function = MODELS[name]()
    learning, solver = best_time(lambda: ml.learn(problem), 1)
    y = ml.sample(problem, solver, N, seed=9, keep=["theta"]).theta["y"].numpy()
    classical = ml.learn(problem, ml.algorithms.LevenbergMarquardt(), n_prior=0, n=5000, claims="solved")

    def fit(solver):
        return (solution := solver.solve({"y": y})), solution.standard_errors

    def scipy_fit(curve):
        return scipy.optimize.leastsq(lambda p: function(p) - curve, problem.start.numpy(), full_output=True)[0]

    (ours, (found, errors)), (theirs, _) = (best_time(partial(fit, each), 7) for each in (solver, classical))
    with np.errstate(all="ignore"):
        peer, answers = best_time(lambda: np.array([scipy_fit(curve) for curve in y[:FOR_SCIPY]]))
        losses = np.array([np.sum((function(p) - curve) ** 2) / 2 for p, curve in zip(answers, y, strict=False)])
    same = (np.abs(answers - found.x[:FOR_SCIPY].numpy()) < 0.01 * errors[:FOR_SCIPY].numpy()).all(1)
    as_low = ~(found.loss[:FOR_SCIPY].numpy() > (1 + 1e-6) * losses)
    each, per_core = 1e6 * ours / N, peer / FOR_SCIPY / (ours / N * torch.get_num_threads())
    certified = (f"{solver.certificate[claim].bound:.4f}" for claim in ("solved", "quality"))
    row(
        name,
        each,
        1e6 * peer / FOR_SCIPY,
        per_core,
        f"{same.mean():.3f}, {as_low.mean():.3f}",
        ours / theirs,
        *certified,
        learning,
    )


MILLION = """
import resource, markov_l2o as ml, numpy as np
solver = ml.learn(problem := ml.problems.spots(), n=5000)
y = np.tile(ml.sample(problem, solver, 1000, keep=["theta"]).theta["y"].numpy(), (1000, 1))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
solver.solve({"y": y}).standard_errors
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6)
"""

if __name__ == "__main__":
    columns = "µs a fit", "leastsq, µs", "Times leastsq, for each core", "Same answer, loss as low", "Over classical"
    header("Model", *columns, "Solved ≥", "As good ≥", "Learning, s")
    for name in sys.argv[1:] or MODELS:
        benchmark(name)
    if not sys.argv[1:]:
        print(f"\nA million spots took {float(python('-c', MILLION)[1]):.2f} GB beyond the data.")
