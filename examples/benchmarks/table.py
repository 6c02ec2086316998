"""The main table: `markov-l2o learn NAME` on three seeds, beside tuned classical methods, with a figure for each class.

python examples/benchmarks/table.py [NAME ...]
"""

import math
import shutil
import sys
from pathlib import Path

import baselines
from matplotlib.figure import Figure
from timing import command, header, row

import markov_l2o as ml
from markov_l2o.certificates.certificate import outwards
from markov_l2o.problems.catalogue import CATALOGUE

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "build" / "benchmarks"
SEEDS = (0, 1, 2)
FEWEST_STEPS = ("lasso", "sparse-coding")


def learned(name, seed, *options):
    """The solver and the seconds of the whole command."""
    folder = RESULTS / "-".join([name, *options[1:]]) / str(seed)
    shutil.rmtree(folder, ignore_errors=True)
    seconds = command("learn", name, "--seed", seed, "--out", folder, *options)[0]
    return ml.load(folder / "solver.safetensors", CATALOGUE[name].make()), seconds


def gap_ratio(certificate):
    """Our bound's gap to the empirical mean over that of the papers' theorem, at its best λ, on the same runs and δ."""
    claim, t_max, n = certificate["stopping_time"], certificate.about["t_max"], certificate.n
    complexity = certificate.about["log_density_ratio"]
    lam = math.sqrt(2 * n * (complexity - math.log(claim.delta))) / t_max
    papers = ml.bounds.hoeffding(claim.empirical, t_max, n, complexity, lam, claim.delta)
    return (claim.bound - claim.empirical) / (papers - claim.empirical), papers


def benchmark(name):
    problem, n = CATALOGUE[name].make(), 200 if name == "deblurring" else 1000
    classical, means = baselines.classical_steps(problem, baselines.tuned(problem), min(n, 400), seed=100)
    against = ", ".join(f"{method} {steps:.0f}" for method, steps in sorted(means.items(), key=lambda item: item[1]))
    for options in [(), ("--algorithm", "proximal-newton")][: 1 + (name in FEWEST_STEPS)]:
        for seed in SEEDS[:1] if options else SEEDS:
            solver, seconds = learned(name, seed, *options)
            runs, certificate = ml.sample(problem, solver, n, seed=100, keep=["residual"]), solver.certificate
            ratio, papers = gap_ratio(certificate)
            bounds = [
                outwards(certificate[claim].bound, upper=claim in ("stopping_time", "rate")) for claim in certificate
            ]
            fresh = float(runs.stopping_time.mean())
            row(
                " ".join([name, *options[1:]]),
                seed,
                *bounds,
                fresh,
                against if not seed else "",
                papers,
                ratio,
                round(seconds),
            )
            if not seed and not options:
                ml.plot.summary(runs, certificate, classical, figure=Figure()).savefig(
                    ROOT / f"docs/figures/{name}.png", dpi=90
                )


if __name__ == "__main__":
    columns = "Mean steps ≤", "Solved ≥", "Rate ≤", "Conditions ≥", "Fresh mean", "Tuned classical means"
    header("Class", "Seed", *columns, "Papers' theorem", "Gap ratio", "Seconds")
    for name in sys.argv[1:] or CATALOGUE:
        benchmark(name)
