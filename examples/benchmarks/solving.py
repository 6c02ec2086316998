"""Seconds to solve, beside the fastest peer at the same tolerance. Run `table.py` first, for its solvers."""

import sys
from functools import partial

import baselines
import numpy as np
import sklearn
import torch
from sklearn.linear_model import lasso_path
from table import RESULTS
from timing import best_time, header, row

import markov_l2o as ml
from markov_l2o.engine.kernel import Kernel
from markov_l2o.problems.catalogue import CATALOGUE
from markov_l2o.solution import solve


def coordinate_descent(problem, theta):
    """scikit-learn with a shared Gram matrix and no checks, at the loosest tolerance that solves 95% of instances."""
    zero, b = torch.zeros(problem.dimension).double(), theta["b"][0]
    matrix = np.asfortranarray(torch.func.jacrev(lambda b: -torch.func.grad(problem.loss)(zero, {"b": b}))(b).T)
    options = {"precompute": matrix.T @ matrix, "check_input": False, "max_iter": 10**5, "copy_X": False}

    def run(theta, tol):
        with sklearn.config_context(skip_parameter_validation=True, assume_finite=True):
            pairs = zip(theta["b"].numpy(), theta["mu"].numpy() / len(matrix), strict=True)
            return [lasso_path(matrix, b, alphas=[mu], Xy=b @ matrix, tol=tol, **options)[1][:, 0] for b, mu in pairs]

    for tol in 10 ** -np.arange(4, 12, 0.5):
        oracles = (ml.Oracle(problem, baselines.instance(theta, i)) for i in range(len(theta["b"])))
        if (
            np.mean([problem.rule.check(o, torch.tensor(x))[1] for o, x in zip(oracles, run(theta, tol), strict=True)])
            >= 0.95
        ):
            return partial(run, tol=tol)


def peers(problem, theta, n):
    """For each peer, a function of a batch, and how many instances to time it on."""
    found = {
        name: (partial(solve, Kernel(problem, method, detailed=False), seed=0, certificate=None), n)
        for name, method in baselines.tuned(problem).items()
    }
    if problem.penalty is not None:
        found["scikit-learn"] = coordinate_descent(problem, theta), n
    elif problem.rows is None:

        def scipy(theta):
            return [
                baselines.scipy_lbfgs(problem, baselines.instance(theta, i))
                for i in range(len(next(iter(theta.values()))))
            ]

        found["SciPy"] = scipy, 20
    return found


def compare(name):
    problem, folder = CATALOGUE[name].make(), RESULTS / name / "0"
    solver = ml.load(folder / "solver.safetensors", problem)
    n, repeats = {"deblurring": (200, 1), "network-minibatch": (1000, 1)}.get(name, (1000, 5))
    theta = ml.sample(problem.replace(t_max=1), solver, 1000, seed=9, keep=["theta"]).theta

    def per_thousand(function, count, repeats=repeats):
        return best_time(partial(function, baselines.instance(theta, slice(count))), repeats)[0] * 1000 / count

    def single(function):
        function(baselines.instance(theta, slice(1)))
        return 1e3 * np.median(
            [best_time(partial(function, baselines.instance(theta, slice(i, i + 1))), 1)[0] for i in range(9)]
        )

    first, ours = per_thousand(solver.solve, n, 1), per_thousand(solver.solve, n)
    rivals = peers(problem, theta, n)
    batch = {peer: per_thousand(function, count, min(repeats, 3)) for peer, (function, count) in rivals.items()}
    alone = {peer: single(function) for peer, (function, _) in rivals.items()}
    fastest, quickest = min(batch, key=batch.get), min(alone, key=alone.get)
    saved = (batch[fastest] - ours) / 1000
    pays = f"{float((folder / 'seconds').read_text()) / saved:,.0f}" if saved > 0 else "never"
    row(
        name,
        ours,
        first,
        f"{batch[fastest]:.3g} ({fastest})",
        ours / batch[fastest],
        single(solver.solve),
        f"{alone[quickest]:.3g} ({quickest})",
        pays,
    )


if __name__ == "__main__":
    header(
        "Class",
        "1,000 instances, s",
        "First call, s",
        "Fastest peer, s",
        "Ratio",
        "One instance, ms",
        "Fastest peer, ms",
        "Solves to repay learning",
    )
    for name in sys.argv[1:] or CATALOGUE:
        compare(name)
