"""Building the prior on its own problems.

Each candidate is calibrated, its few small parameters are searched on the true stopping time, and its large ones are
trained pathwise. Every version is judged by its stopping time on held-back problems, and the best is kept. The prior
is a narrow normal law around it, in the small parameters alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..interface.algorithm import Algorithm
from ..process.blocks import Problems
from ..utils import trees
from .calibration import calibrate, flat_x
from .distributions import Gaussian
from .evaluation import Evaluator
from .parameter_space import ParameterSpace
from .pathwise import Pool, can_differentiate
from .search import search
from .training import Tensors, Training

SMALL_SITE, SMALL_TOTAL = 16, 64
"""Sites of at most so many numbers, and so many in all, are learned by score-function gradients."""

_LEAST_SECONDS, _MOST_SECONDS = 22.0, 60.0
_FEW_STEPS = 9


class Menu(NamedTuple):
    """Candidates, cheapest first. `reserve` has costly steps, and is tried if none is well ahead of `yardstick`.

    `upgrade` maps a candidate to a costlier form with the same α, which is tried if some runs take very long.
    """

    candidates: Sequence[Algorithm]
    yardstick: Algorithm | None = None
    reserve: Algorithm | None = None
    upgrade: Callable[[Any], Algorithm] | None = None


@dataclass(frozen=True, eq=False)
class Version:
    """One α. `evaluate`'s chart has the large sites frozen, and z and `spread` are for the others."""

    evaluate: Evaluator
    z: Tensor
    spread: Tensor
    steps: float
    score: float
    longest: float = 0.0


def _best(*versions: Version) -> Version:
    """The first version that no later one beats by more than noise would."""
    least = min(version.score for version in versions)
    return next(version for version in versions if version.score <= 1.03 * least)


def _leaders(versions: list[Version], margin: float) -> list[Version]:
    """The best version, and the next if it is within `margin` and there are steps left to save, in their order."""
    best = _best(*versions)
    rivals = [version for version in versions if version is not best and version.score <= margin * best.score]
    chosen = [best, _best(*rivals)] if rivals and best.score > _FEW_STEPS else [best]
    return [version for version in versions if version in chosen]


def _run_seconds(evaluate: Evaluator, steps: float) -> float:
    return (steps + 1) * evaluate.kernel.seconds_per_run


def _affordable(evaluate: Evaluator, steps: float, seconds: float, least: int, most: int) -> int:
    """How many runs of so many steps fit in `seconds`."""
    return min(max(int(seconds / _run_seconds(evaluate, steps)), least), most)


class Trainer:
    """Trains on half of the prior problems and judges on as many of the others as it can afford."""

    def __init__(self, problems: Problems, training: Training) -> None:
        self.problem, self.training = problems.problem, training
        self.theta, count = problems.affordable_head()
        self.train, self.held_back = torch.arange(max(count // 2, 1)), torch.arange(count // 2, count).flip(0)
        self.held, self.seconds = self.held_back, _LEAST_SECONDS

    def build(self, menu: Menu, n: int) -> tuple[ParameterSpace, Any]:
        """The chart of the best algorithm, and the prior on it. The effort grows with the cost of n runs."""
        self.training.progress("Building the prior", 0.0)
        evaluate = self._evaluator(ParameterSpace(self.problem, menu.candidates[0]))
        self.held = self.held_back[: _affordable(evaluate, self.problem.t_max, 1.5, 12, 64)]
        z, spread = evaluate.space.moments
        ends = evaluate(z[None], self.train[: len(self.held)], measure=flat_x, keep=["x"])
        start = Version(evaluate, z, spread, float(ends["steps"].mean()), float(ends["steps"].mean()))

        versions = _leaders([self._calibrated(algorithm, ends["x"][0]) for algorithm in menu.candidates], 2.5)
        self.seconds = min(
            max(6 * n * _run_seconds(versions[0].evaluate, versions[0].steps), _LEAST_SECONDS), _MOST_SECONDS
        )
        versions = _leaders([self._searched(version, 7, 0.25 / len(versions)) for version in versions], 1.8)
        self.held = self.held_back[: _affordable(versions[0].evaluate, versions[0].steps, 0.03 * self.seconds, 24, 500)]
        versions = [self._again(version) for version in versions]
        best = _best(*versions)
        for version in versions:
            if version.score < (1.8 if version is versions[0] else 1.3) * best.score:
                best = _best(best, self._descended(version, 300, 0.25))
        if menu.upgrade is not None and best.longest > max(4 * best.steps, 50):
            space = replace(best.evaluate.space, algorithm=menu.upgrade(best.evaluate.space.algorithm))
            best = _best(self._judged(Evaluator(space, self.theta, self.training), best.z, best.spread), best)
        left = max(0.2, 1 - self.training.spent / self.seconds)
        best = self._searched(best, *((20, left) if best.steps > _FEW_STEPS else (10, 0.1)))

        if best.score > start.score / 3:
            best = self._newer(self._again(start), best)
        if menu.yardstick is not None:
            yardstick = self._assessed(ParameterSpace(self.problem, menu.yardstick))
            if menu.reserve is not None and best.steps > max(0.35 * yardstick.steps, 3):
                reserve = self._searched(self._calibrated(menu.reserve, ends["x"][0]), 8, 0.3)
                best = reserve if reserve.score < 0.8 * best.score else best
            best = _best(best, yardstick)
        return best.evaluate.space, Gaussian(best.z, self._width(best))

    def _evaluator(self, space: ParameterSpace) -> Evaluator:
        """An evaluator for `chart` with its large sites frozen at their centre, unless all are large."""
        sizes = sorted((shape.numel(), name) for name, shape in space.shapes.items())
        totals = torch.tensor([size for size, _ in sizes]).cumsum(0)
        large = [
            name for (size, name), total in zip(sizes, totals, strict=True) if size > SMALL_SITE or total > SMALL_TOTAL
        ]
        if 0 < len(large) < len(sizes):
            centre = space.split(space.moments[0])
            space = space.freezing({name: centre[name] for name in large})
        return Evaluator(space, self.theta, self.training)

    def _judged(self, evaluate: Evaluator, z: Tensor, spread: Tensor) -> Version:
        results = evaluate(z[None], self.held)
        steps, effort = float(results["steps"].mean()), float(results["effort"].mean())
        self.training.progress("Building the prior", min(self.training.spent / (1.4 * self.seconds), 1.0))
        return Version(evaluate, z, spread, steps, steps + 0.2 * (effort - steps), float(results["steps"].max()))

    def _again(self, version: Version) -> Version:
        return self._judged(version.evaluate, version.z, version.spread)

    def _assessed(self, space: ParameterSpace) -> Version:
        evaluate = self._evaluator(space)
        return self._judged(evaluate, *evaluate.space.moments)

    def _calibrated(self, algorithm: Algorithm, ends: Tensor) -> Version:
        calibrated = calibrate(self.problem, algorithm, trees.take(self.theta, slice(len(ends))), ends, self.training)
        return self._assessed(ParameterSpace(self.problem, algorithm, calibrated))

    def _searched(self, version: Version, generations: int, share: float) -> Version:
        if not 0 < len(version.z) <= 4 * SMALL_TOTAL:
            return version
        arguments = version.z, version.spread, version.steps, generations, share * self.seconds
        return self._newer(version, self._judged(version.evaluate, *search(version.evaluate, self.train, *arguments)))

    def _descended(self, version: Version, iterations: int, share: float) -> Version:
        """Pathwise training of all the sites, if some are large and there are steps left to save."""
        small = version.evaluate.space
        large = small.frozen or small.size > SMALL_SITE
        if not large or version.steps <= _FEW_STEPS or not can_differentiate(version.evaluate.kernel):
            return version
        space = ParameterSpace(self.problem, small.algorithm, small.calibrated)
        horizon, unit = min(self.problem.t_max, int(2 * version.steps)), space.moments[1]
        start, deadline = space.join(small.frozen | small.split(version.z)), share * self.seconds

        def work() -> Tensors:
            pool, shift = (
                Pool(Evaluator(space, self.theta, self.training), self.train, horizon),
                torch.zeros_like(start),
            )
            optimizer, began, done = torch.optim.Adam([shift]), self.training.spent, 0.0
            for iteration in range(iterations):
                optimizer.param_groups[0]["lr"] = 0.1 * min(1, 2 * (1 - done))
                shift.grad = pool.gradient(start + unit * shift)[0] * unit
                shift.grad /= shift.grad.norm().clamp_min(1e-300)
                optimizer.step()
                if (done := max(iteration / iterations, (self.training.spent - began) / deadline)) >= 1:
                    break
            return {"z": start + unit * shift}

        trained = space.split(self.training.once(work)["z"])
        evaluate = Evaluator(space.freezing({name: trained[name] for name in small.frozen}), self.theta, self.training)
        return self._newer(version, self._judged(evaluate, evaluate.space.join(trained), version.spread))

    @staticmethod
    def _newer(old: Version, new: Version) -> Version:
        return new if new.score <= old.score else old

    def _width(self, best: Version) -> Tensor:
        """The widest spread, of a few, at which draws are as good as the centre."""
        for factor in (0.2, 0.04) if 0 < len(best.z) <= SMALL_TOTAL else ():
            noise = torch.randn(len(self.held), len(best.z), generator=self.training.generator(), dtype=torch.float64)
            results = best.evaluate(best.z + factor * best.spread * noise, self.held[:, None])
            if results["steps"].mean() <= 1.02 * best.steps:
                return factor * best.spread
        return 0.008 * best.spread
