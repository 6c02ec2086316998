"""The papers' experiments at the papers' n, beside tuned classical methods, with a figure for each class.

python examples/benchmarks/table.py [NAME ...]
"""

import math
import sys
from pathlib import Path

import baselines
from matplotlib.figure import Figure
from timing import header, row

import markov_l2o as ml
from markov_l2o.certificates.certificate import outwards
from markov_l2o.problems.catalogue import CATALOGUE

FIGURES = Path(__file__).parents[2] / "docs" / "figures"
CLAIMS = ["stopping_time", "solved", "rate", "convergence_conditions"]


def gap_ratio(certificate):
    """Our bound's gap to the empirical mean over that of the papers' theorem, at its best λ, on the same runs and δ."""
    claim, t_max, n = certificate["stopping_time"], certificate.about["t_max"], certificate.n
    complexity = certificate.about["log_density_ratio"]
    lam = math.sqrt(2 * n * (complexity - math.log(claim.delta))) / t_max
    papers = ml.bounds.hoeffding(claim.empirical, t_max, n, complexity, lam, claim.delta)
    return (claim.bound - claim.empirical) / (papers - claim.empirical), papers


def benchmark(name):
    entry, fresh = CATALOGUE[name], 100 if name == "deblurring" else 400
    problem = entry.make()
    classical, means = baselines.classical_steps(problem, baselines.tuned(problem), fresh, seed=100)
    against = ", ".join(f"{method} {steps:.0f}" for method, steps in sorted(means.items(), key=lambda item: item[1]))
    solver = ml.learn(problem, n_prior=entry.n_prior, n=entry.n, claims=CLAIMS)
    runs, certificate = ml.sample(problem, solver, 20 * fresh, seed=100, keep=["residual"]), solver.certificate
    bounds = [outwards(certificate[claim].bound, upper=claim in ("stopping_time", "rate")) for claim in CLAIMS]
    ratio, papers = gap_ratio(certificate)
    row(name, entry.n, *bounds, float(runs.stopping_time.mean()), against, papers, ratio)
    ml.plot.summary(runs, certificate, classical, figure=Figure()).savefig(FIGURES / f"{name}.png", dpi=90)


if __name__ == "__main__":
    columns = "Mean steps ≤", "Solved ≥", "Rate ≤", "Conditions ≥", "Fresh mean", "Tuned classical means"
    header("Class", "n", *columns, "Papers' theorem", "Gap ratio")
    for name in sys.argv[1:] or baselines.FROM_THE_PAPERS:
        benchmark(name)
