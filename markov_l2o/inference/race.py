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

from ..interface.algorithm import Algorithm, Examples
from ..utils import trees
from ..utils.progress import part_of
from .bound_model import MOST_FOR_SCORES
from .calibration import calibrate, examples_of
from .parameter_space import ParameterSpace
from .prior_stages import PriorStages, Version
from .svi import load_optimizers

Variation = Callable[[Algorithm, Examples], Sequence[Algorithm]]

_SHARES = {"calibration": 0.25, "halving": 0.2, "pathwise": 0.25, "variants": 0.15, "polish": 0.15}
"""Of the budget, and of the progress bar."""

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
_WIDENING = 0.25
"""A further round starts from at least this share of the spread of the algorithm's own prior."""


class Menu(NamedTuple):
    """What enters the race. `first` runs as it stands, and the `candidates` are calibrated where its runs end.

    They come in the order of their promise, since a tight budget cuts the list short. Each of the `variations` gives
    some neighbours of an algorithm, such as those with more and with less memory.
    """

    first: Algorithm
    candidates: Callable[[Examples], Sequence[Algorithm]]
    variations: Sequence[Variation] = ()

    @classmethod
    def of(cls, algorithm: Algorithm) -> "Menu":
        return cls(algorithm, lambda examples: [algorithm])


class Result(NamedTuple):
    """`advantage` is how many times better the `winner` is than the menu's `first`."""

    first: Version
    winner: Version
    advantage: float


class Race:
    def __init__(self, menu: Menu, stages: PriorStages, effort: float) -> None:
        self.menu, self.stages, self.effort, self.training = menu, stages, effort, stages.training
        self.problem = stages.problems.problem
        self._done = self._share = 0.0
        self._paths_pay = False

    def run(self) -> Result:
        stages = self.stages
        self._begin(_SHARES["calibration"])
        first = stages.version(ParameterSpace(self.problem, self.menu.first))
        field = self._calibrated(first)
        leader = self._halved([version for version in (first, *field) if len(version.loc)] or field or [first])
        leader = self._by_paths(leader, self._begin(_SHARES["pathwise"]), min(self.effort, 1))
        leader = self._varied(leader)
        seconds = self._begin(_SHARES["polish"])
        leader = stages.by_scores(leader, seconds, _POLISH_STAGES * min(self.effort, 1), self._report)
        leader = stages.better(first, self._further(leader))
        return Result(first, leader, stages.ratio(first, leader))

    def _begin(self, share: float) -> float:
        """Move on to a part with this share of one unit of effort, and return its seconds."""
        self._done, self._share = self._done + self._share, share
        self._report(0.0)
        return share * self.stages.seconds

    def _report(self, done: float) -> None:
        self.training.progress("Building the prior", 0.99 * (self._done + done * self._share) / max(self.effort, 1))

    def _examples(self, version: Version, most: int) -> Examples:
        rows = self.stages.train[: min(most, self.stages.affordable(version, 0.05))]
        results = self.stages.run(version, rows, keep=("x",))
        theta = trees.take(self.stages.problems.head(int(rows.max()) + 1), rows)
        if (answers := self.stages.answers) and answers.has_several_minima:
            found = examples_of(self.problem, theta, answers.x[rows], answers.limit[rows].isfinite())
            return replace(found, has_several_minima=True)
        return examples_of(self.problem, theta, results["x"], ~results["failed"])

    def _entered(self, spaces: Sequence[Callable[[], ParameterSpace]], leader: Version, heir: bool) -> list[Version]:
        """As many versions as there is time to set up, while earlier ones are being compiled."""
        field: list[Version] = []
        deadline = (self._done + self._share) * self.stages.seconds
        for make in spaces:
            if (field or heir) and self.training.spent + self.training.setting_up(leader.evaluate.kernel) > deadline:
                break
            if (space := make()).algorithm is not leader.space.algorithm or space.calibrated:
                version = self.stages.version(space, leader if heir else None)
                if heir and self.stages.objective.counts_seconds and self._cannot_win(version, leader):
                    continue
                version.evaluate.kernel.build_ahead()
                field.append(version)
        return field

    def _cannot_win(self, version: Version, leader: Version) -> bool:
        """Whether it would be slower even with a tenth of the steps, where the leader solves all problems."""
        seconds = version.evaluate.run_time.of(max(leader.steps / 10, 1))
        return seconds > leader.evaluate.run_time.of(leader.steps) and not leader.held["failed"].any()

    def _space(self, algorithm: Algorithm, examples: Examples) -> ParameterSpace:
        return ParameterSpace(self.problem, algorithm, calibrate(self.problem, algorithm, examples, self.training))

    def _ranked(self, field: Sequence[Version]) -> list[Version]:
        def order(first: Version, second: Version) -> int:
            return -1 if self.stages.ratio(first, second) < 1 else 1

        return sorted(field, key=functools.cmp_to_key(order))

    def _calibrated(self, first: Version) -> list[Version]:
        best, field = first, []
        for attempt in range(1 + _RECALIBRATIONS):
            examples = self._examples(best, _EXAMPLES)
            spaces = [functools.partial(self._space, each, examples) for each in self.menu.candidates(examples)]
            field += self._entered(spaces, first, heir=False)
            load_optimizers()
            self._report((attempt + 2) / (_RECALIBRATIONS + 2))
            earlier, best = best, self.stages.judged(self._ranked([best, *field])[0])
            if (
                best is earlier
                or max(examples.solved.double().mean(), 1 - best.held["failed"].double().mean()) > _WELL_SOLVED
            ):
                break
        return field

    def _halved(self, field: list[Version]) -> Version:
        seconds, rounds = self._begin(_SHARES["halving"]), max(math.ceil(math.log2(len(field))), 1)
        for number in range(rounds):
            field, hope = self._ranked(field), _HOPELESS[number > 0]
            field = [
                v for v in field[: 2 ** (rounds - number)] if v is field[0] or self.stages.ratio(v, field[0]) < hope
            ]
            if number and len(field) == 1:
                break
            for place, version in enumerate(field):
                report = part_of(part_of(self._report, number, rounds), place, len(field))
                field[place] = self.stages.by_scores(version, seconds / rounds / len(field), _ROUND_STAGES, report)
        return self._ranked(field)[0]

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
        self._begin(_SHARES["variants"])
        tried = [leader.space.algorithm]
        examples = self._examples(leader, _MOST_EXAMPLES if self.menu.variations else 1)
        for number, variation in enumerate(self.menu.variations):
            while fresh := [each for each in variation(leader.space.algorithm, examples) if each not in tried]:
                tried += fresh
                spaces = [functools.partial(self._inherited, leader, each, examples) for each in fresh]
                rivals = self._entered(spaces, leader, heir=True)
                if not rivals or self.stages.better(leader, rival := self._ranked(rivals)[0], _MARGIN) is leader:
                    break
                leader = rival
            self._report((number + 1) / len(self.menu.variations))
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
            wide.scale = wide.scale.clamp(*(share * wide.space.moments[1] for share in (_WIDENING, 2 * _WIDENING)))
            trained = self.stages.by_scores(wide, share * unit, 6 * _POLISH_STAGES * share, self._report)
            leader, effort = self.stages.better(leader, trained), effort + more
        return leader
