"""Seconds to solve one instance and a batch, beside the fastest peer at the same tolerance, and in the exported C.

Arguments name the classes; by default it runs all. It learns each solver first, with seed 0.
"""

import ctypes
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import baselines
import classes
import numpy as np
import torch
from sklearn.linear_model._cd_fast import enet_coordinate_descent_gram
from timing import best_time, header, one_by_one, row

import markov_l2o as ml
from markov_l2o.problems.catalogue import CATALOGUE

CLASSES = {name: CATALOGUE[name].make for name in baselines.FROM_THE_PAPERS}
CLASSES["large-lasso"] = classes.large_lasso
BATCH, ALONE = 10_000, 1000
SLOW = {"deblurring": 500, "network-minibatch": 2000}
"""These are timed on fewer instances, and scaled."""


def coordinate_descent(problem, instances):
    """scikit-learn's inner routine with the Gram matrix ready, at the loosest power of ten that solves 95%."""
    zero, b = torch.zeros(problem.dimension).double(), instances[0]["b"]
    matrix = torch.func.jacrev(lambda b: -torch.func.grad(problem.loss)(zero, {"b": b}))(torch.tensor(b)).numpy().copy()
    gram, generator = np.ascontiguousarray(matrix @ matrix.T), np.random.RandomState(0)

    def solve(tolerance, screening, theta):
        x, b = np.zeros(len(gram)), theta["b"]
        enet_coordinate_descent_gram(
            x, theta["mu"], 0.0, gram, matrix @ b, b, 10**5, tolerance, generator, 0, 0, screening
        )
        return x

    def is_solved(peer, theta):
        oracle = ml.Oracle(problem, {key: torch.tensor(value) for key, value in theta.items()})
        return bool(problem.rule.check(oracle, torch.tensor(peer(theta)))[1])

    for tolerance in 10.0 ** -np.arange(3, 15):
        peers = [partial(solve, tolerance, screening) for screening in (True, False)]
        if np.mean([is_solved(peers[0], theta) for theta in instances]) >= 0.95:
            return min(peers, key=lambda peer: one_by_one(peer, instances).mean())


def exported(solver, instances):
    """The mean microseconds of the exported C, built by Clang, and called in a loop that is in C too."""
    loop = """#include "it.c"
    void all(const double *theta, int n) {
        static double x[IT_X_SIZE];
        for (int i = 0; i < n; i++) it_solve(theta + (long)i * IT_THETA_SIZE, x, 0, 0);
    }"""
    table = np.stack([np.concatenate([np.ravel(value) for value in theta.values()]) for theta in instances])
    with tempfile.TemporaryDirectory() as folder:
        solver.export(folder, "it")
        Path(folder, "loop.c").write_text(loop)
        flags = ["-std=c99", "-O2", "-march=native", "-shared", "-fPIC", "loop.c", "-o", "loop.so", "-lm"]
        subprocess.run([sys.executable, "-m", "ziglang", "cc", *flags], cwd=folder, check=True)
        function = ctypes.CDLL(f"{folder}/loop.so").all
    return 1e6 * best_time(partial(function, ctypes.c_void_p(table.ctypes.data), len(table)))[0] / len(table)


def compare(name):
    problem, n = CLASSES[name](), SLOW.get(name, BATCH)
    learning, solver = best_time(partial(ml.learn, problem), 1)
    theta = ml.sample(problem, solver, n, seed=9, keep=["theta"]).theta
    arrays = {key: value.numpy() for key, value in theta.items()}
    instances = [baselines.instance(arrays, i) for i in range(min(ALONE, n // 5))]

    alone, batch = one_by_one(solver.solve, instances), best_time(partial(solver.solve, theta))[0] * BATCH / n
    peer, timing = baselines.quickest(solver)
    peers = [f"{1 / timing.speed_up:.2f} ({peer})", "", ""]
    if problem.penalty is not None:
        theirs = one_by_one(coordinate_descent(problem, instances), instances)
        peers[1:] = f"{np.median(theirs):.0f}, {theirs.mean():.0f}", theirs.mean() * BATCH / 1e6
    in_c = "" if problem.rows else exported(solver, instances)
    certified = solver.certificate["stopping_time"].bound, solver.certificate.n
    row(name, np.median(alone), alone.mean(), np.quantile(alone, 0.99), batch, in_c, *peers, learning, *certified)


if __name__ == "__main__":
    header(
        "Class",
        "One instance: median, µs",
        "Mean, µs",
        "99th percentile, µs",
        "10,000 instances, s",
        "Exported C, mean µs",
        "Over our best classical",
        "scikit-learn: median and mean, µs",
        "10,000, s",
        "Learning, s",
        "Certified mean steps",
        "n",
    )
    for name in sys.argv[1:] or CLASSES:
        compare(name)
