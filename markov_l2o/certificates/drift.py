"""Telling whether a batch of runs contradicts a certificate, as it does when the problems have changed."""

import numpy as np

from .. import bounds
from ..bounds.numerics import Floats
from ..process.runs import Runs
from .certificate import Certificate, percent

FALSE_ALARMS = 1e-3
"""The chance that a batch from the certified distribution is reported as drifted, if the certificate holds."""

_MOST_TESTED = 20_000
"""Of a larger batch, so many runs are tested. More would take longer than solving did, and show little more."""


def drift(runs: Runs, certificate: Certificate) -> str | None:
    """The warning for these runs, if they call for one."""
    if not len(runs) or not (findings := contradiction(runs, certificate)):
        return None
    return (
        f"These {len(runs):,} problems contradict the certificate: {findings}. "
        "They have probably drifted from the certified distribution; learn again on recent ones."
    )


def _least_mean(times: Floats, t_max: int) -> float:
    """A lower bound on the mean. The batch may be sorted, so it is shuffled."""
    shuffled = np.random.default_rng(0).permutation(times)[:_MOST_TESTED]
    return t_max * (1 - bounds.betting(1 - shuffled / t_max, FALSE_ALARMS / 2))


def contradiction(runs: Runs, certificate: Certificate) -> str:
    """How the runs contradict the claims on the stopping time and the share solved, if they do."""
    n, t_max, findings = len(runs), runs.setting.t_max, []
    if "stopping_time" in certificate:
        times, bound = runs.stopping_time.numpy(), certificate["stopping_time"].bound
        if times.mean() > bound and _least_mean(times, t_max) > bound:
            findings.append(f"they took {times.mean():.4g} steps on average, against at most {bound:.4g}")
    if "solved" in certificate:
        solved, bound = int(runs.solved.sum()), certificate["solved"].bound
        if solved < bound * n and bounds.clopper_pearson(solved, n, FALSE_ALARMS / 2) < bound:
            findings.append(f"{solved / n:.1%} were solved, against at least {percent(bound)}")
    return " and ".join(findings)
