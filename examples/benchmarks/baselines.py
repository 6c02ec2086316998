"""Classical methods, each tuned on a grid, and the outside solvers that they are held against."""

import itertools

import numpy as np
import scipy.optimize
import torch

import markov_l2o as ml
from markov_l2o import algorithms as a
from markov_l2o.algorithms.classical.first_order import initial_rate
from markov_l2o.engine.kernel import Kernel

FROM_THE_PAPERS = ["quadratics", "rotated-quadratics", "lasso", "sparse-coding"]
FROM_THE_PAPERS += ["network", "network-minibatch", "deblurring"]
"""The papers' classes, and two variants of them."""


def instance(theta, i):
    return {key: value[i] for key, value in theta.items()}


def constant_hessian(problem):
    """The Hessian, if the loss is quadratic and has the same one in every instance, and whether it is quadratic."""
    if problem.dimension > 400:
        return None, False
    first, second = problem.examples[:2]
    x = problem.initial_point(first)
    here, there, other = (torch.func.hessian(problem.value)(*at) for at in ((x, first), (x + 1, first), (x, second)))
    quadratic = torch.allclose(here, there)
    return here if quadratic and torch.allclose(here, other) else None, quadratic


def grids(problem):
    """For each classical method that suits the problem, the settings to try."""
    if problem.rows is not None:
        return {
            "Adam": [a.Adam(rate) for rate in (0.003, 0.01, 0.03)],
            "Polyak heavy ball": [a.PolyakSGD(c * (1 - m), m) for c in (1, 2, 4) for m in (0.7, 0.9)],
        }
    hessian, quadratic = constant_hessian(problem)
    if problem.penalty is None:
        memories = (4, 10, 30, 64) if problem.dimension <= 1024 else (4, 10)
        return {"L-BFGS": list(map(a.LBFGS, memories))} | ({"CG": [a.ConjugateGradients()]} if quadratic else {})
    theta = problem.examples[0]
    rate = float(initial_rate(None, ml.Oracle(problem, theta), problem.initial_point(theta)))
    methods = {"restarted FISTA": [a.FISTA()] + [a.FISTA(c * rate) for c in (1, 1.3, 2, 3, 4, 6)]}
    if hessian is not None:
        settings = itertools.product(np.geomspace(0.003, 3, 13) * float(hessian.diagonal().mean()), (1.5, 1.9))
        methods["Douglas-Rachford"] = [a.DouglasRachford(float(rho), relax, hessian) for rho, relax in settings]
    return methods


def tuned(problem, n=50, seconds=False):
    """The best setting of each method on n problems of their own, for steps or else for modelled seconds."""

    def steps(algorithm):
        mean = float(ml.sample(problem, algorithm, n, seed=1000, keep=()).stopping_time.mean())
        return Kernel(problem, algorithm, detailed=False).run_time.of(mean) if seconds else mean

    return {name: min(grid, key=steps) if len(grid) > 1 else grid[0] for name, grid in grids(problem).items()}


def quickest(solver):
    """The name of the quickest tuned classical method, and the solver's timing beside it."""
    timings = {name: solver.time(method) for name, method in tuned(solver.problem, seconds=True).items()}
    return min(timings.items(), key=lambda item: item[1].speed_up)


class _Done(Exception):
    pass


def scipy_lbfgs(problem, theta):
    """The gradient calls after the first that SciPy's L-BFGS-B needs to meet the problem's own stopping rule."""
    calls = -1

    def function(point):
        nonlocal calls
        calls += 1
        oracle, x = ml.Oracle(problem, theta), torch.tensor(point)
        gradient = oracle.gradient(x)
        if calls >= problem.t_max or problem.rule.check(oracle, x)[1]:
            raise _Done
        return float(oracle.loss(x)), gradient.numpy()

    options = {"ftol": 0, "gtol": 0, "maxiter": problem.t_max}
    try:
        scipy.optimize.minimize(
            function, problem.initial_point(theta).numpy(), jac=True, method="L-BFGS-B", options=options
        )
    except _Done:
        return calls
    return problem.t_max


def classical_steps(problem, methods, n, seed):
    """Runs of each tuned method on n fresh problems, and the mean steps of each and of SciPy."""
    runs = {
        name: ml.sample(problem, method, n, seed=seed, keep=["residual", "theta"]) for name, method in methods.items()
    }
    means = {name: float(part.stopping_time.mean()) for name, part in runs.items()}
    if "L-BFGS" in runs:
        theta = runs["L-BFGS"].theta
        means["SciPy L-BFGS-B"] = float(np.mean([scipy_lbfgs(problem, instance(theta, i)) for i in range(min(n, 60))]))
    return runs, means
