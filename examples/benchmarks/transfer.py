"""The default learner on classes that it was not designed for, beside tuned classical methods."""

import sys

import baselines
import classes
from timing import header, row

import markov_l2o as ml

if __name__ == "__main__":
    header("Class", "Chosen", "Mean steps ≤", "Fresh mean", "Best classical", "Ratio")
    for make in [getattr(classes, name) for name in sys.argv[1:]] or classes.ALL:
        problem = make()
        solver = ml.learn(problem)
        ours = float(ml.sample(problem, solver, 400, seed=100).stopping_time.mean())
        means = baselines.classical_steps(problem, baselines.tuned(problem), 400, seed=100)[1]
        best, chosen = min(means, key=means.get), solver.algorithm
        label = f"{chosen.label()}, {type(getattr(chosen, 'basis', None)).__name__.lower()}"
        row(
            problem.name,
            label,
            solver.certificate["stopping_time"].bound,
            ours,
            f"{means[best]:.3g} ({best})",
            ours / means[best],
        )
