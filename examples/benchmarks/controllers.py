"""One quadratic program at a time, beside OSQP and DAQP, which are set up once, updated, and warm-started.

Each peer gets the quickest of its forms and settings. Arguments name the classes; by default it runs all. The last
three were not used in development.
"""

import sys
from functools import partial

import daqp
import numpy as np
import osqp
import scipy.sparse as sparse
import torch
from classes import fixed, normal
from timing import best_time, header, one_by_one, row

import markov_l2o as ml
from markov_l2o.problems import quadratic_programs as built_in

TOLERANCE, INFINITY = 1e-5, 1e30


def quadrotor():
    """Three triple integrators, with limits on jerk, acceleration and speed."""
    a, b = np.array([[1, 0.1, 0.005], [0, 1, 0.1], [0, 0, 1]]), np.array([[0.1**3 / 6], [0.005], [0.1]])
    a, b, q = np.kron(np.eye(3), a), np.kron(np.eye(3), b), np.diag([10.0, 1, 0.1] * 3)
    limits, region = np.array([np.inf, 2, 4] * 3), np.array([1.5, 0.8, 1.5] * 3)
    return ml.problems.Plant(a, b, q, 0.01 * np.eye(3), 5 * q, 15, np.full(3, 20.0), limits, region)


def monotone():
    """Smooth isotonic regression of 60 points."""
    difference, ramp = torch.eye(60).diff(dim=0).double(), torch.linspace(0, 2, 60) + fixed(1, 60) / 20
    return ml.Problem(
        lambda: {"y": ramp + 0.3 * normal("noise", 60)},
        lambda x, theta: 0.5 * (x - theta["y"]).square().sum() + 5 * x.diff(n=2).square().sum(),
        start=torch.zeros(60),
        constraints=ml.constraints.linear(difference, lower=0),
        t_max=4000,
    )


PLANTS = {
    "masses": built_in.masses_plant,
    "control": built_in.control_plant,
    "quadrotor": quadrotor,
    "masses, horizon 200": partial(built_in.masses_plant, 200),
}
OTHERS = {"equalities": ml.problems.equalities, "portfolio": ml.problems.portfolio, "monotone": monotone}
ORDER = ["masses", "control", "equalities", "portfolio", "quadrotor", "monotone", "masses, horizon 200"]


def condensed(problem, instances):
    """P and A, and q, the lower and the upper limits of each instance. Simple bounds come first, as DAQP likes."""
    zero, n, vectors = torch.zeros(problem.dimension).double(), problem.dimension, []
    for theta in instances:
        oracle = ml.Oracle(problem, {key: torch.tensor(value) for key, value in theta.items()})
        simplex = np.vstack([np.eye(n), np.ones(n)]), np.eye(n + 1)[n], np.where(np.arange(n + 1) < n, np.inf, 1)
        a, *limits = (part.numpy() for part in oracle.constraints) if problem.constraints else simplex
        vectors.append([oracle.gradient(zero).numpy(), *(np.clip(limit, -INFINITY, INFINITY) for limit in limits)])
    return oracle.hessian(zero).numpy(), a, vectors


def with_states(plant, instances):
    """The sparse form, whose unknowns are all the states and then all the inputs."""
    states, steps = len(plant.A), plant.horizon
    p = 2 * sparse.block_diag([plant.Q] * steps + [plant.final] + [plant.R] * steps)
    flow = sparse.kron(sparse.eye(steps + 1, k=-1), plant.A) - sparse.eye(states * (steps + 1))
    dynamics = sparse.hstack([flow, sparse.kron(sparse.eye(steps + 1, steps, k=-1), plant.B)])
    limits = np.concatenate(
        [np.full(states, np.inf), np.tile(plant.state_limits, steps), np.tile(plant.input_limits, steps)]
    )
    a, limits = sparse.vstack([dynamics, sparse.eye(len(limits)).tocsr()[limits < np.inf]]), limits[limits < np.inf]
    starts = (np.pad(-theta["state"], (0, states * steps)) for theta in instances)
    return p, a, [[np.zeros(p.shape[0]), np.concatenate([b, -limits]), np.concatenate([b, limits])] for b in starts]


def changing(vectors, names):
    """For each instance, those of its vectors that are not the same in all."""
    varies = [not np.array_equal(first, second) for first, second in zip(*vectors[:2], strict=True)]
    return [{name: part for name, part, it in zip(names, parts, varies, strict=True) if it} for parts in vectors]


def timed(solve, instances):
    """The microseconds of each call, and the results of a first pass that is not timed."""
    results = [solve(instance) for instance in instances]
    return one_by_one(solve, instances), results


def with_osqp(p, a, vectors):
    solver, matrix = osqp.OSQP(), sparse.csc_matrix
    solver.setup(
        matrix(sparse.triu(p)), vectors[0][0], matrix(a), *vectors[0][1:], eps_abs=TOLERANCE, eps_rel=0, verbose=False
    )

    def solve(changes):
        solver.update(**changes)
        return solver.solve(raise_error=False).info.iter

    return timed(solve, changing(vectors, "qlu"))


def with_daqp(p, a, vectors, warm):
    n, (q, lower, upper) = len(p), vectors[0]
    bounds = n if np.array_equal(a[:n], np.eye(n)) else 0
    model, sense = daqp.Model(), np.where(lower == upper, 5, 0).astype(np.intc)
    model.setup(p, q, np.ascontiguousarray(a[bounds:]), upper, lower, sense)
    model.settings = {"primal_tol": TOLERANCE}

    def solve(changes):
        model.update(**changes) if warm else model.update(**changes, sense=sense)
        return model.solve()[0]

    return timed(solve, changing(vectors, ["f", "blower", "bupper"]))


def benchmark(name):
    plant = PLANTS[name]() if name in PLANTS else None
    problem = ml.problems.predictive_control(plant) if plant else OTHERS[name]()
    learning, solver = best_time(partial(ml.learn, problem), 1)
    count = 2000 if problem.dimension <= 100 else 200
    theta = ml.sample(problem, solver, count, seed=9, keep=["theta"]).theta
    instances = [{key: value[i].numpy() for key, value in theta.items()} for i in range(count)]
    p, a, vectors = condensed(problem, instances)

    forms = [(p, a, vectors[: count // 8])] + ([with_states(plant, instances[: count // 8])] if plant else [])
    osqp_times, iterations = min((with_osqp(*form) for form in forms), key=lambda result: result[0].mean())
    daqp_times, answers = min((with_daqp(p, a, vectors, warm) for warm in (True, False)), key=lambda r: r[0].mean())
    ours, solutions = timed(solver.solve, instances)
    error = max(np.abs(s.x.numpy().ravel() - x).max() for s, x in zip(solutions, answers, strict=True) if s.solved)
    classical = solver.time(ml.algorithms.ADMM(hessian=torch.from_numpy(p)) if problem.constraints else None)
    details = solver.certificate["budget"].details
    budget = dict(zip(details["levels"], details["budgets"], strict=True)).get(0.999, "")
    ratios = ours.mean() / daqp_times.mean(), np.quantile(ours, 0.99) / np.quantile(daqp_times, 0.99)
    times = ours.mean(), np.quantile(ours, 0.99), osqp_times.mean(), ours.mean() / osqp_times.mean(), daqp_times.mean()
    steps = budget, float(np.quantile(iterations, 0.99))
    row(name, *times, *ratios, *steps, f"{error:.0e}", 1 / classical.speed_up, learning)
    return ratios


if __name__ == "__main__":
    columns = "Ours: mean, µs", "99th percentile", "OSQP: mean", "Ratio", "DAQP: mean", "Ratio", "Ratio at the 99th"
    others = "99.9% budget", "OSQP's 99th, iterations", "Largest difference from DAQP", "Over classical", "Learning, s"
    header("Class", *columns, *others)
    ratios = [benchmark(name) for name in sys.argv[1:] or ORDER]
    mean, tail = np.exp(np.log(ratios[:4]).mean(0))
    print(f"\nGeometric mean over DAQP, of the first four: {mean:.2f}, and {tail:.2f} at the 99th percentile")
