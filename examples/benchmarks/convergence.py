"""The Catoni certificate for the convergence conditions, and what the safeguard saves and costs."""

import classes
from timing import header, row

import markov_l2o as ml
from markov_l2o.algorithms import PreconditionedGradientDescent, Safeguard


def conditions():
    header("Class", "Certified share", "Share seen", "a", "b", "R")
    unstopped = ml.problems.network().replace(stop=ml.stop.never(), t_max=250)
    for problem, n_prior, n in [(ml.problems.quadratics(), 750, 1000), (unstopped, 500, 500)]:
        solver = ml.learn(problem, n_prior=n_prior, n=n, objective=ml.objectives.convergence_theorem())
        claim = solver.certificate["convergence_conditions"]
        row(
            problem.name,
            f"{claim.bound:.4f}",
            claim.empirical,
            *(f"{claim.details[name]:g}" for name in ("a", "b", "radius")),
        )


def safeguard():
    header(
        "Solver for ridge", "Calls with the safeguard, in class", "Solved far outside", "The same, with the safeguard"
    )
    ridge = classes.ridge()
    other = 30 * classes.fixed(5, 60, 30)
    far = ridge.replace(loss=lambda x, theta: (1 + (other @ x - theta["b"]).square()).sqrt().sum(), t_max=2000)
    for algorithm in (PreconditionedGradientDescent(), None):
        solver = ml.learn(ridge, algorithm)
        pair = solver, Safeguard(solver)
        plain, guarded = (float(ml.functionals.oracle_calls(ml.sample(ridge, method)).mean()) for method in pair)
        solved = (f"{ml.sample(far, method, 200).solved.double().mean():.1%}" for method in pair)
        row(solver.algorithm.label(), f"{guarded / plain - 1:+.1%}", *solved)


if __name__ == "__main__":
    conditions()
    safeguard()
