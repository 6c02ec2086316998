"""Choosing an algorithm and building its prior, by successive halving (Jamieson and Talwalkar, arXiv 1502.07943).

Candidates are calibrated. Each round gives a stage of SVI to those that are left, and drops the worse half. The winner
is trained further, and then challenged by its variants, which inherit what it has learned. More effort adds rounds
after all that, and a version is only ever replaced by a better one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from ..interface.algorithm import Algorithm
from ..interface.examples import Examples
from ..utils import trees
from ..utils.progress import part_of
from .bound_model import MOST_FOR_SCORES
from .calibration import calibrate, examples_of
from .parameter_space import ParameterSpace
from .prior_stages import PriorStages, Version

Variation = Callable[[Algorithm, Examples], Sequence[Algorithm]]

_CALIBRATION, _HALVING, _PATHWISE, _VARIANTS, _POLISH = 0.25, 0.2, 0.25, 0.15, 0.15
"""The shares of the race's five parts in the budget, and in the progress bar."""

_EXAMPLES, _MOST_EXAMPLES = 32, 1000
"""Solved problems for measuring a curvature, and for fitting a start."""

_RECALIBRATIONS, _WELL_SOLVED = 2, 0.75
"""Candidates that were measured where runs had got stuck are measured again, unless one solves this share."""

_HOPELESS = 3.0, 1.5
"""Training does not make up for being so many times worse than the leader, before and after a round."""

_MARGIN = 1.02
"""A rival must be so many times better to replace the leader, or noise would pick among equals."""

_FEW_STEPS = 9
"""Runs as short as this leave pathwise training too little to gain."""

_PATHWISE_STEPS, _ROUND_STAGES, _POLISH_STAGES = 300, 2, 6
"""The steps of the pathwise stage, and the score-function stages in a round of halving and in the last polish."""
_WIDENING = 0.25
"""A further round starts from at least this share of the spread of the algorithm's own prior."""


class SearchSpace(NamedTuple):
    """What enters the race. `first` runs as it stands, and the `candidates` are calibrated where its runs end.

    They come in the order of their promise, since a tight budget cuts the list short. Each of the `variations` gives
    some neighbours of an algorithm, such as those with more and with less memory.
    """

    first: Algorithm
    candidates: Callable[[Examples], Sequence[Algorithm]]
    variations: Sequence[Variation] = ()

    @classmethod
    def of(cls, algorithm: Algorithm) -> "SearchSpace":
        """One algorithm alone."""
        return cls(algorithm, lambda examples: [algorithm])


class RaceResult(NamedTuple):
    """`advantage` is how many times better the `winner` is than `first`. `held` numbers the held-back problems."""

    first: Version
    winner: Version
    advantage: float
    held: Tensor


class Race:
    """One race, in the budget of its `stages`. An `effort` above 1 adds rounds at the end."""

    def __init__(self, search_space: SearchSpace, stages: PriorStages, effort: float) -> None:
        self.search_space, self.stages, self.effort, self.training = search_space, stages, effort, stages.training
        self.problem = stages.problems.problem
        self._done = self._share = 0.0
        self._paths_pay = False

    def run(self) -> RaceResult:
        stages = self.stages
        self._begin(_CALIBRATION)
        first = stages.version(ParameterSpace(self.problem, self.search_space.first))
        entrants = self._calibrated(first)
        leader = self._halved([version for version in (first, *entrants) if len(version.loc)] or entrants or [first])
        leader = self._by_paths(leader, self._begin(_PATHWISE), min(self.effort, 1))
        leader = self._varied(leader)
        seconds = self._begin(_POLISH)
        leader = stages.by_scores(leader, seconds, _POLISH_STAGES * min(self.effort, 1), self._report)
        leader = stages.better(first, self._further(leader))
        return RaceResult(first, leader, stages.ratio(first, leader), stages.held)

    def _begin(self, share: float) -> float:
        """Move on to a part with this share of one unit of effort, and return its seconds."""
        self._done, self._share = self._done + self._share, share
        self._report(0.0)
        return share * self.stages.seconds

    def _report(self, done: float) -> None:
        self.training.progress("Building the prior", 0.99 * (self._done + done * self._share) / max(self.effort, 1))

    def _examples(self, version: Version, most: int) -> Examples:
        rows = self.stages.train[: min(most, self.stages.affordable(version, 0.05))]
        results = self.stages.run(version, rows, keep_x=True)
        theta = trees.take(self.stages.problems.head(int(rows.max()) + 1), rows)
        if (answers := self.stages.answers) and answers.has_several_minima:
            found = examples_of(self.problem, theta, answers.x[rows], answers.limit[rows].isfinite())
            return replace(found, has_several_minima=True)
        return examples_of(self.problem, theta, results.x, ~results.failed)

    def _entered(
        self, spaces: Sequence[Callable[[], ParameterSpace]], leader: Version, inherits: bool
    ) -> list[Version]:
        """As many versions as there is time to set up, while earlier ones are being compiled.

        One that `inherits` starts from what the leader has learned.
        """
        entrants: list[Version] = []
        deadline = (self._done + self._share) * self.stages.seconds
        for make in spaces:
            if (entrants or inherits) and self.training.spent + self.training.setting_up(
                leader.evaluate.kernel
            ) > deadline:
                break
            if (space := make()).algorithm is not leader.space.algorithm or space.calibrated:
                version = self.stages.version(space, leader if inherits else None)
                if inherits and self.stages.objective.counts_seconds and self._cannot_win(version, leader):
                    continue
                version.evaluate.kernel.build_ahead()
                entrants.append(version)
        return entrants

    def _cannot_win(self, version: Version, leader: Version) -> bool:
        """Whether it would be slower even with a tenth of the steps, where the leader solves all problems."""
        seconds = version.evaluate.run_time.of(max(leader.steps / 10, 1))
        return seconds > leader.evaluate.run_time.of(leader.steps) and not leader.held.failed.any()

    def _space(self, algorithm: Algorithm, examples: Examples) -> ParameterSpace:
        return ParameterSpace(self.problem, algorithm, calibrate(self.problem, algorithm, examples, self.training))

    def _ranked(self, entrants: Sequence[Version]) -> list[Version]:
        def order(first: Version, second: Version) -> int:
            return -1 if self.stages.ratio(first, second) < 1 else 1

        return sorted(entrants, key=functools.cmp_to_key(order))

    def _calibrated(self, first: Version) -> list[Version]:
        """The candidates, measured where the runs of the best version so far have ended."""
        best, entrants = first, []
        for attempt in range(1 + _RECALIBRATIONS):
            examples = self._examples(best, _EXAMPLES)
            spaces = [functools.partial(self._space, each, examples) for each in self.search_space.candidates(examples)]
            entrants += self._entered(spaces, first, inherits=False)
            self._report((attempt + 2) / (_RECALIBRATIONS + 2))
            earlier, best = best, self.stages.judged(self._ranked([best, *entrants])[0])
            solved = max(examples.solved.double().mean(), 1 - best.held.failed.double().mean())
            if best is earlier or solved > _WELL_SOLVED:
                break
        return entrants

    def _halved(self, entrants: list[Version]) -> Version:
        """The winner of successive halving."""
        seconds, rounds = self._begin(_HALVING), max(math.ceil(math.log2(len(entrants))), 1)
        for number in range(rounds):
            entrants, hope = self._ranked(entrants), _HOPELESS[number > 0]
            entrants = [
                v
                for v in entrants[: 2 ** (rounds - number)]
                if v is entrants[0] or self.stages.ratio(v, entrants[0]) < hope
            ]
            if number and len(entrants) == 1:
                break
            for place, version in enumerate(entrants):
                report = part_of(part_of(self._report, number, rounds), place, len(entrants))
                entrants[place] = self.stages.by_scores(
                    version, seconds / rounds / len(entrants), _ROUND_STAGES, report
                )
        return self._ranked(entrants)[0]

    def _by_paths(self, leader: Version, seconds: float, effort: float) -> Version:
        """If some sites are too large for score functions, and there is something left to gain."""
        is_large = leader.space.frozen or len(leader.loc) > MOST_FOR_SCORES / 4
        if not is_large or (self.stages.objective.is_time and self.stages.judged(leader).steps <= _FEW_STEPS):
            return leader
        trained = self.stages.by_paths(leader, seconds, math.ceil(_PATHWISE_STEPS * effort), self._report)
        self._paths_pay = trained is not leader
        return trained

    def _varied(self, leader: Version) -> Version:
        """Each variation is followed for as long as it wins."""
        self._begin(_VARIANTS)
        tried = [leader.space.algorithm]
        examples = self._examples(leader, _MOST_EXAMPLES if self.search_space.variations else 1)
        for number, variation in enumerate(self.search_space.variations):
            while fresh := [each for each in variation(leader.space.algorithm, examples) if each not in tried]:
                tried += fresh
                spaces = [functools.partial(self._inherited, leader, each, examples) for each in fresh]
                rivals = self._entered(spaces, leader, inherits=True)
                if not rivals or self.stages.better(leader, rival := self._ranked(rivals)[0], _MARGIN) is leader:
                    break
                leader = rival
            self._report((number + 1) / len(self.search_space.variations))
        return leader

    def _inherited(self, leader: Version, algorithm: Algorithm, examples: Examples) -> ParameterSpace:
        """Other settings of one algorithm keep its calibration."""
        if type(algorithm) is type(leader.space.algorithm):
            return ParameterSpace(self.problem, algorithm, leader.space.calibrated)
        return self._space(algorithm, examples)

    def _further(self, leader: Version) -> Version:
        """Rounds that each double the effort so far. Pathwise stages go on while they win."""
        unit, effort = min(self.training.spent, self.stages.seconds), 1.0
        while (more := min(effort, self.effort - effort)) > 0:
            share = more / 2 if self._paths_pay else more
            if self._paths_pay:
                self._begin(share)
                leader = self._by_paths(leader, share * unit, more)
            self._begin(share)
            whole = replace(leader.space, frozen={})
            wide = self.stages.version(whole, leader, size=min(int(more * MOST_FOR_SCORES), 2 * MOST_FOR_SCORES))
            wide.scale = wide.scale.clamp(*(part * wide.space.moments[1] for part in (_WIDENING, 2 * _WIDENING)))
            trained = self.stages.by_scores(wide, share * unit, 6 * _POLISH_STAGES * share, self._report)
            leader, effort = self.stages.better(leader, trained), effort + more
        return leader
