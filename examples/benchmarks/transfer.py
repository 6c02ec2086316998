"""The default learner on classes that it was not designed for, beside the quickest tuned classical method."""

import sys

import baselines
import classes
from timing import best_time, header, row

import markov_l2o as ml


def benchmark(problem):
    learning, solver = best_time(lambda: ml.learn(problem), 1)
    best, timing = baselines.quickest(solver)
    chosen = getattr(solver.algorithm, "inner", solver.algorithm)
    parts = [chosen.label(), type(chosen.basis).__name__.lower() if hasattr(chosen, "basis") else ""]
    label = ", ".join(filter(None, [*parts, "start" * (chosen is not solver.algorithm)]))
    steps = solver.certificate["stopping_time"].bound
    row(problem.name, label, learning, steps, 1e6 * timing.seconds, best, 1 / timing.speed_up)


if __name__ == "__main__":
    header("Class", "Chosen", "Learning, s", "Certified mean steps", "µs each", "Best classical", "Our time over its")
    for make in [getattr(classes, name) for name in sys.argv[1:]] or classes.ALL:
        benchmark(make())
