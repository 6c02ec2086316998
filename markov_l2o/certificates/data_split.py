"""Keeping the problems that certify apart from those that shaped the algorithm."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..engine.memory import require_memory
from ..interface import instances
from ..interface.problem import Problem
from ..interface.seen import Seen
from ..process.blocks import Problems
from ..utils import trees
from ..utils.errors import whole_number
from ..utils.isolation import derive

DEFAULT_PROBLEMS = 1000
"""Draws of θ, unless n is given. They can certify a share of 99.5%."""
MAX_PROBLEMS = 100_000_000
"""A certificate keeps a dozen numbers for each problem, which is some 10 GB for so many."""
LEAST_INSTANCES = 10
"""With fewer, even a perfect record certifies under 60% solved."""


class Split(NamedTuple):
    """The problems for the `prior` and for the certificate's `test`, and the record of all that are `used`.

    `distinct` marks the certification instances that count as new, or is None if all do.
    """

    prior: Problems | None
    test: Problems
    distinct: NDArray[np.bool_] | None
    used: Seen

    @property
    def n(self) -> int:
        return self.test.n if self.distinct is None else int(self.distinct.sum())


def split(
    problem: Problem,
    n_prior: int,
    n: int | None,
    seed: int,
    purpose: str,
    seen: Seen,
    read: Collection[str] = (),
    effort: float = 1,
) -> Split:
    """Prior and certification problems. Neither repeats a stream of draws that is `seen` or has another purpose.

    Instances are copies if they agree in the entries that runs `read`, whatever else they hold. Another `effort`
    starts from the same prior problems, and draws others to certify.
    """
    n_prior = whole_number("n_prior", n_prior, 0, MAX_PROBLEMS)
    n = None if n is None else whole_number("n", n, 1, MAX_PROBLEMS)
    require_memory(12 * (n or 0), f"a certificate on {n or 0:,} problems", "use a smaller n")
    root = derive(purpose, whole_number("seed", seed, 0), *sorted(seen.seeds))
    seeds = derive(root, "prior"), derive(root, "test", float(effort))
    if (total := problem.instance_count) is None:
        prior = Problems(problem, n_prior, seeds[0]) if n_prior else None
        return Split(prior, Problems(problem, n or DEFAULT_PROBLEMS, seeds[1]), None, Seen(frozenset([root])))

    if n_prior + (n or 1) > total:
        wanted = f"n_prior = {n_prior:,} and n = {n:,} need" if n else f"n_prior = {n_prior:,} and the certificate need"
        raise ValueError(f"there are only {total:,} instances, but {wanted} more; lower them or add instances")
    order = np.random.default_rng(root).permutation(total)[: n_prior + (n or total)]  # The file may be sorted.
    own = tuple(sorted(read or problem.theta))
    earlier = {tuple(keys) for keys in seen.columns if problem.theta.keys() >= set(keys)}
    digests = {keys: instances.digests(problem.theta, keys)[order] for keys in {own, *earlier}}
    new = np.zeros(len(order), dtype=bool)
    new[np.unique(digests[own], return_index=True)[1]] = True
    known = np.array(list(seen.instances), dtype=np.int64)
    new = (new & ~np.isin(list(digests.values()), known).any(0))[n_prior:]
    if new.sum() < LEAST_INSTANCES:
        raise ValueError(
            f"too few instances: {new.sum()} of the {total:,} can certify, but at least {LEAST_INSTANCES} must; "
            "duplicates and instances that learning used do not count, so add new, held-out ones; "
            "ml.solve solves a few without a certificate"
        )
    prior = Problems.given(problem, trees.take(problem.theta, order[:n_prior]), seeds[0]) if n_prior else None
    test = Problems.given(problem, trees.take(problem.theta, order[n_prior:]), seeds[1])
    used = Seen(frozenset([root]), frozenset(digests[own].tolist()), (own,))
    return Split(prior, test, None if new.all() else new, used)
