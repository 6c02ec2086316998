"""Two experiments in which the result rests on learning many parameters by SVI.

python examples/benchmarks/large_alpha.py [recovery] [quadratics] [network]
"""

import sys

import pyro
from timing import best_time, header, row

import markov_l2o as ml
from markov_l2o.problems.catalogue import CATALOGUE

EFFORT = {"recovery": 1, "quadratics": 1, "network": 8}
PENALTY = 10
"""A run that ascends counts as so many times t_max. At 1, the network settles for 93% at 25 steps."""


def recovery():
    problem, error = ml.problems.sparse_recovery(), ml.problems.recovery_error
    options = {"objective": error, "claims": [ml.claims.Quantile(0.9, of=error)], "delta": 1e-5}
    algorithm = ml.algorithms.MessagePassing()
    seconds, solver = best_time(lambda: ml.learn(problem, algorithm, effort=EFFORT["recovery"], **options), 1)
    sites = pyro.poutine.trace(algorithm.prior).get_trace(problem).iter_stochastic_nodes()
    untrained = ml.Fixed(algorithm, solver.alpha | {name: site["fn"].mean for name, site in sites})
    before = float(error(ml.sample(problem, untrained, 1000)).quantile(0.9))
    claim = solver.certificate["recovery_error_quantile_0.9"]
    header("Class", "n", "90% quantile before SVI, dB", "After", "Certified", "Seconds")
    row(problem.name, solver.certificate.n, before, f"{claim.empirical:.2f}", f"{claim.bound:.2f}", seconds)


def convergence(name):
    """The papers' event is that the loss falls at every step. A run that times out counts as outside it too."""
    entry, falls = CATALOGUE[name], ml.events.descent(a=1e-300)
    claims = {"falls": falls, "steps": "stopping_time", "ours": "convergence_conditions"}
    options = {"objective": ml.functionals.steps_within(falls, PENALTY), "claims": claims}
    problem, algorithm = entry.make(), ml.algorithms.NeuralSecant()
    seconds, solver = best_time(lambda: ml.learn(problem, algorithm, effort=EFFORT[name], **options), 1)
    header("Class", "n", "Falls at every step ≥", "Seen", "Mean steps", "Certified", "Our event ≥", "Seconds")
    for certificate in (solver.certificate, ml.certify(problem, solver, entry.n, claims=claims)):
        falls, steps, ours = (certificate[claim] for claim in claims)
        shares = (f"{share:.4f}" for share in (falls.bound, falls.empirical))
        row(name, certificate.n, *shares, steps.empirical, steps.bound, f"{ours.bound:.4f}", seconds)


if __name__ == "__main__":
    for name in sys.argv[1:] or EFFORT:
        recovery() if name == "recovery" else convergence(name)
