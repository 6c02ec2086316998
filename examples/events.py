"""The four events. ISTA lowers the loss at every step; the heavy ball is faster, but does not."""

import markov_l2o as ml

problem = ml.problems.lasso().replace(t_max=5000)
events = {
    "descent": ml.events.descent(a=1e-3),
    "relative error": ml.events.relative_error(b=1e3),
    "bounded": ml.events.bounded(radius=1e3),
    "converged": ml.events.converged(tolerance=1e-4),
}
conditions = events["descent"] & events["relative error"] & events["bounded"]

runs = ml.sample(problem, ml.algorithms.ISTA(), 100)
assert (~conditions | events["converged"])(runs)[runs.solved].all()

momentum = ml.sample(problem, ml.algorithms.HeavyBall(), 100)
ml.plot.events(momentum, events).figure.savefig("events.png")
assert not events["descent"](momentum).any()

certificate = ml.certify(problem, ml.algorithms.ISTA(), 300, claims={"conditions": conditions})
print(certificate)
assert certificate["conditions"].bound > 0.8
