"""What the safeguard saves and costs."""

import classes
from timing import header, row

import markov_l2o as ml
from markov_l2o.algorithms import PreconditionedGradientDescent, Safeguard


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
    safeguard()
