"""Stages of SVI on the prior problems, and the comparison of their results on problems that are held back.

The posterior of one stage is the prior of the next. Nothing here is certified, so any choice is allowed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..certificates.questions import Average
from ..process.blocks import Problems
from ..utils import trees
from ..utils.progress import part_of
from . import svi
from .answers import Answers
from .bound_model import MOST_FOR_SCORES, BoundModel, Tempering
from .checkpoint import Tensors
from .distributions import Drawn, Gaussian
from .evaluation import Evaluator, Scores
from .guides import DiagonalGaussian
from .parameter_space import ParameterSpace, Values
from .training import Training

_SMALL_SITE = 16
"""A larger site is left to pathwise gradients, unless there is effort to spare."""

_FEWEST_TO_SPLIT = 64
"""With fewer prior problems, holding half back would cost more than overfitting does."""

_FIRST_JUDGED, _FEWEST_JUDGED, _MOST_JUDGED = 24, 4, 1000
"""Held-back problems for a first comparison, however tight the budget, and for a close one."""
_JUDGING = 0.025
"""The share of the budget for judging one version."""
_CLEAR = 2.0
"""A version that is so many times better on the first few problems needs no more of them."""

_SHORTEST_HORIZON = 200
"""A run that is judged gets at least so many steps, or one that is merely untrained would look hopeless."""
_NATS_PER_PARAMETER = 60
"""A stage's draws then lose about 1/(2·60) of the objective against its centre, however many parameters it has."""

_STEPS_IN_A_STAGE, _PARTICLES, _PROBLEMS = 6, 16, 40
"""A usual stage of score-function gradients: its steps, and the draws of α and the problems in each."""
_SCORE_RATE, _PATHWISE_RATE = 0.45, 0.1
"""In deviations of the stage's prior. A stage of score-function steps can move its centre by about two."""

_LAST_RATE = 0.4
"""Over a sequence of stages, the rate falls to this share."""

_PATHWISE_WIDTH = 0.03
"""A pathwise stage's guide starts at this share of the prior's spread, where noise does not yet drown the gradient."""


@dataclass(eq=False)
class Version:
    """A normal distribution of α, in the sites that the evaluator has not frozen, judged by its centre.

    `held` has the results on the first so many held-back problems. `origin` is the version that training started from.
    """

    evaluate: Evaluator
    loc: Tensor
    scale: Tensor
    origin: "Version | None" = None
    held: Scores = field(default_factory=Scores.empty)

    @property
    def space(self) -> ParameterSpace:
        return self.evaluate.space

    @property
    def count(self) -> int:
        """The held-back problems that it has been run on."""
        return len(self.held.steps)

    @property
    def steps(self) -> float:
        """The mean of the steps that its runs took."""
        return float(self.held.taken.double().mean())

    @property
    def noisiness(self) -> float:
        """How many times more problems it needs than usual, because rare runs decide its objective."""
        guidance = self.held.guidance
        return max(float((guidance.var() / guidance.mean() ** 2).nan_to_num(1)), 1.0) if self.count > 1 else 1.0

    @property
    def coordinates(self) -> Values:
        return self.space.frozen | self.space.split(self.loc)


class PriorStages:
    """Trains on half of the prior problems, and judges on as many of the others as the budget of `seconds` affords."""

    def __init__(
        self, problems: Problems, objective: Average, training: Training, seconds: float, answers: Answers | None
    ) -> None:
        self.answers = answers
        self.problems, self.objective, self.training, self.seconds = problems, objective, training, seconds
        rows = torch.arange(len(answers.x) if answers and answers.has_several_minima else problems.affordable)
        self.train, self.held = (rows[::2], rows[1::2]) if len(rows) >= _FEWEST_TO_SPLIT else (rows, rows)

    def version(self, space: ParameterSpace, parent: Version | None = None, size: int | None = None) -> Version:
        """At the centre of the algorithm's own prior, or at what `parent` has learned for sites of the same names.

        The smallest sites are left free, up to `size` numbers in all, and the others frozen.
        """
        loc, scale = map(space.split, space.moments)
        if parent is not None:
            loc |= {name: value for name, value in parent.coordinates.items() if name in loc}
            scale |= {name: value for name, value in parent.space.split(parent.scale).items() if name in scale}
        free: list[str] = []
        for name in sorted(loc, key=lambda name: loc[name].numel()):
            total = sum(loc[part].numel() for part in (*free, name))
            if total <= (size or MOST_FOR_SCORES) and (size or loc[name].numel() <= _SMALL_SITE):
                free.append(name)
        space = space.freezing({name: loc[name] for name in loc if free and name not in free})
        evaluate = Evaluator(space, self.objective, self.problems, self.training, self.answers)
        return Version(evaluate, space.join(loc), space.join(scale), parent and (parent.origin or parent))

    def run(self, version: Version, rows: Tensor, keep_x: bool = False) -> Scores:
        """Its centre on these problems. Runs are cut where time-outs would exceed the budget several times over."""
        run_time = version.evaluate.run_time
        affordable = 4 * _JUDGING * self.seconds / (len(rows) * run_time.step + run_time.overhead)
        least = max(_SHORTEST_HORIZON, 10 * version.steps if version.count else 0)
        horizon = min(self.problems.problem.t_max, int(max(affordable, least)))
        return trees.take(version.evaluate(version.loc[None], rows, horizon, keep_x), 0)

    def affordable(self, version: Version, share: float = _JUDGING) -> int:
        """How many of its runs that share of the budget pays for."""
        steps = version.steps if version.count else min(self.problems.problem.t_max, _SHORTEST_HORIZON)
        return max(version.evaluate.affordable(share * self.seconds, steps), _FEWEST_JUDGED)

    def judged(self, version: Version, most: int = _FIRST_JUDGED) -> Version:
        """The version, once it has been run on the first held-back problems, as far as the budget allows."""
        if len(rows := self.held[version.count : min(most, self.affordable(version))]):
            results = self.run(version, rows)
            version.held = trees.concatenate([version.held, results]) if version.count else results
        return version

    def ratio(self, first: Version, second: Version) -> float:
        """How many times worse `first` is than `second`."""
        for most in (_FIRST_JUDGED, _MOST_JUDGED):
            count = min(self.judged(first, most).count, self.judged(second, most).count)
            ratio = self._score(first, count) / self._score(second, count)
            # Seconds must not be bought with failures, so any excess of them beyond chance weighs heavily.
            ours, theirs = (int(version.held.failed[:count].sum()) for version in (first, second))
            deviations = (ours - theirs) / math.sqrt(ours + theirs + 1)
            ratio *= math.exp(math.copysign(max(abs(deviations) - 1, 0), deviations) * self.objective.counts_seconds)
            if abs(math.log(ratio)) > math.log(_CLEAR) * max(first.noisiness, second.noisiness):
                break
        return ratio

    def _score(self, version: Version, count: int) -> float:
        mean = max(float(version.held.guidance[:count].mean()), 1e-12)
        steps = mean * self.problems.problem.t_max
        return version.evaluate.run_time.of(steps) if self.objective.counts_seconds else mean

    def better(self, old: Version, new: Version, margin: float = 1.0) -> Version:
        """`new` if it is at least `margin` times better, and otherwise `old`."""
        return new if new is not old and margin * self.ratio(new, old) <= 1 else old

    def by_scores(self, version: Version, seconds: float, size: float, report: Callable[[float], None]) -> Version:
        """Stages with score-function gradients of the true objective. `size` 1 is one stage of the usual breadth."""
        if not 0 < len(version.loc) <= 8 * MOST_FOR_SCORES:
            return version
        runs = version.evaluate.affordable(seconds, 1.5 * self.judged(version).steps)
        usual = _PROBLEMS * self.judged(version, _MOST_JUDGED).noisiness
        # Work beyond a few stages goes partly into more particles and problems, and not only into more stages.
        breadth = max(min(size, runs / (_STEPS_IN_A_STAGE * _PARTICLES * usual)) / 6, 1) ** (1 / 3)
        stages, particles = max(round(size / breadth**2), 1), 2 * round(breadth * _PARTICLES / 2)
        particles //= 2 if len(version.loc) <= 3 else 1
        problems = min(max(runs // (stages * _STEPS_IN_A_STAGE * particles), 1), int(breadth * usual))
        trained = replace(version, origin=version.origin or version, held=Scores.empty())
        deadline = self.training.spent + seconds
        for stage in range(stages):
            if (left := deadline - self.training.spent) <= 0:
                break
            rate = _SCORE_RATE * _LAST_RATE ** (stage / stages)
            schedule = svi.Schedule("score", _STEPS_IN_A_STAGE, rate, rate, left, particles, problems, normalised=True)
            prior = Gaussian(trained.loc, trained.scale)
            model = self._model(version.evaluate, prior, version.steps)
            trained.loc, trained.scale = self._fitted(
                model, prior, DiagonalGaussian(), schedule, part_of(report, stage, stages)
            )
        return self.better(version, trained)

    def by_paths(self, version: Version, seconds: float, steps: int, report: Callable[[float], None]) -> Version:
        """One stage with pathwise gradients, in all the sites."""
        whole = replace(version.space, frozen={})
        prior = Gaussian(whole.join(version.coordinates), whole.moments[1])
        evaluate = Evaluator(whole, self.objective, self.problems, self.training, self.answers)
        model = self._model(evaluate, prior, self.judged(version).steps / 2)
        if not model.pathwise.is_possible:
            return version
        schedule = svi.Schedule("pathwise", steps, _PATHWISE_RATE, _PATHWISE_RATE / 20, seconds, normalised=True)
        loc, scale = self._fitted(model, prior, DiagonalGaussian(_PATHWISE_WIDTH), schedule, report)
        trained = Version(evaluate, loc, scale, version.origin or version)
        if frozen := {name: trained.coordinates[name] for name in version.space.frozen}:
            evaluate = Evaluator(whole.freezing(frozen), self.objective, self.problems, self.training, self.answers)
            trained = Version(evaluate, evaluate.space.join(trained.coordinates), version.scale, trained.origin)
        return self.better(version, trained)

    def _model(self, evaluate: Evaluator, prior: Gaussian, steps: float) -> BoundModel:
        """Runs that take several times the usual `steps` are bad enough to be cut."""
        t_max = self.problems.problem.t_max
        horizon = min(t_max, int(2 * steps + min(2 * steps, 100)) + 5) if self.objective.is_time else t_max
        tempering = Tempering(_NATS_PER_PARAMETER * max(len(prior.loc), 4), self.train, horizon)
        return BoundModel(evaluate.kernel.with_prior(Drawn(evaluate.space, prior)), evaluate, tempering=tempering)

    def _fitted(
        self,
        model: BoundModel,
        prior: Gaussian,
        family: DiagonalGaussian,
        schedule: svi.Schedule,
        report: Callable[[float], None],
    ) -> tuple[Tensor, Tensor]:
        def work() -> Tensors:
            posterior = svi.fit(model, prior, family, schedule, report).posterior
            return {"loc": posterior.loc, "scale": posterior.scale}

        fitted = self.training.once(work)
        return fitted["loc"], fitted["scale"]
