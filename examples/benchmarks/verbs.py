"""Seconds for every verb, through Python and through the command line, on a small and a large job."""

import tempfile
from pathlib import Path

import numpy as np
from pyro import poutine
from timing import best_time, command, header, row

import markov_l2o as ml

SMALL, LARGE = ml.problems.lasso(12, 8), ml.problems.lasso()


def seconds(name, problem, n, folder):
    """For each verb, the time in Python and that of the whole command."""
    spec, path = f"{__file__}:{name}", folder / "solver.safetensors"
    learning, solver = best_time(lambda: ml.learn(problem, n=n), 1)
    theta = ml.sample(problem, solver, n).theta
    np.savez(folder / "instances.npz", **theta)
    saved = [spec, "--algorithm", path]
    jobs = {
        "save": (lambda: solver.save(path), None),
        "load": (lambda: ml.load(path, problem), None),
        "sample": (lambda: ml.sample(problem, solver, n), [*saved, "--n", n, "--out", folder / "runs.nc"]),
        "certify": (lambda: ml.certify(problem, solver, n), [*saved, "--n", n]),
        "solve": (lambda: solver.solve(theta), [*saved, "--data", folder / "instances.npz", "--out", folder / "x.npz"]),
        "export": (lambda: solver.export(folder / "c"), [*saved, "--out", folder / "c"]),
        "trace of model, n/50": (lambda: poutine.trace(ml.model(problem, solver)).get_trace(n // 50), None),
    }
    times = {"learn": (learning, command("learn", spec, "--n", n, "--out", folder / "run")[0])}
    return times | {
        verb: (best_time(call, 1)[0], command(verb, *words)[0] if words else "") for verb, (call, words) in jobs.items()
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        small, large = seconds("SMALL", SMALL, 100, Path(folder)), seconds("LARGE", LARGE, 20_000, Path(folder))
    header("Verb", "Small, Python", "Small, command", "Large, Python", "Large, command")
    for verb in small:
        row(verb, *small[verb], *large[verb])
