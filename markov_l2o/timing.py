"""A solver's time beside a baseline's, by the clock. It is a measurement on one machine, and is not certified."""

import time
from dataclasses import dataclass

from .engine.kernel import Kernel
from .engine.rollout import Batch
from .process.blocks import Problems
from .process.runs import run
from .utils import trees
from .utils.isolation import derive

_SECONDS, _REPEATS, _FEWEST, _MOST = 0.1, 3, 8, 8192
"""A batch grows until the slower of the two takes so long, and the least of a few times counts."""

_CLOCK_NOISE = 1.1
"""A smaller gain is within the noise of the clock."""


def _words(seconds: float) -> str:
    unit, factor = ("µs", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{factor * seconds:.3g} {unit}"


@dataclass(frozen=True)
class Timing:
    """Seconds for each instance in a batch of n, on all cores, and the share that was solved."""

    baseline: str
    n: int
    seconds: float
    solved: float
    baseline_seconds: float
    baseline_solved: float

    @property
    def speed_up(self) -> float:
        return self.baseline_seconds / self.seconds

    def __str__(self) -> str:
        facts = (
            f"Measured on {self.n:,} problems, and not certified: {_words(self.seconds)} each, against "
            f"{_words(self.baseline_seconds)} for {self.baseline}. They solved {self.solved:.1%} and "
            f"{self.baseline_solved:.1%}."
        )
        if self.speed_up > _CLOCK_NOISE:
            return f"{facts} The solver is {self.speed_up:.3g} times as fast."
        return f"{facts} Learning did not pay{' in seconds' * (self.solved > self.baseline_solved)}."


def compare(ours: Kernel, theirs: Kernel) -> Timing:
    """On the same problems: fresh draws, or the first of the problem's own instances."""
    problem, n = ours.problem, _FEWEST
    own = problem.own_instances
    problems = Problems(problem, problem.instance_count or _MOST, derive("timing"), own)
    ours.build_ahead()

    def timed(kernel: Kernel, batch: Batch) -> tuple[float, float]:
        began = time.perf_counter()
        runs = run(kernel, batch)
        return (time.perf_counter() - began) / batch.n, float(runs.solved.double().mean())

    assert theirs.runner and ours.runner  # Builds are not timed.
    while True:
        n = min(n, problems.affordable)
        theta = trees.take(own, slice(n)) if own else Problems(problem, n, problems.seed).head(n)
        rounds = [[timed(kernel, Batch(theta, n)) for kernel in (ours, theirs)]]
        if n == problems.affordable or n * max(seconds for seconds, _ in rounds[0]) > _SECONDS:
            break
        n *= 4
    rounds += [[timed(kernel, Batch(theta, n)) for kernel in (ours, theirs)] for _ in range(_REPEATS - 1)]
    first, second = (min(column) for column in zip(*rounds, strict=True))
    return Timing(theirs.algorithm.label(), n, *first, *second)
