"""From questions and problems to a certificate."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..bounds.numerics import Floats, confidence_cost
from ..engine.kernel import Kernel
from ..engine.sampler import Sampler, theta_sampler
from ..interface.algorithm import Algorithm
from ..interface.problem import Problem
from ..process import events, functionals
from ..process.blocks import Block, map_blocks, run_block
from ..process.runs import Runs, Setting
from ..utils.digests import digest, settings_digest
from .budgets import Band, Budget
from .certificate import Certificate
from .comparison import SpeedUp
from .convergence import ConvergenceConditions
from .data_split import Split
from .methods import Evidence, Method
from .quality import Quality
from .questions import Average, Mean, Plan, Question, Share

Askable = Question | functionals.Functional | events.Event | str
Claims = Iterable[Askable] | Mapping[str, Askable] | Askable | None

NAMED: dict[str, Question] = {
    question.name: question
    for question in (
        Mean(functionals.stopping_time),
        Share(events.solved),
        Mean(functionals.rate),
        ConvergenceConditions(),
        Mean(functionals.oracle_calls),
        Band(),
        Budget(),
        Quality(),
        Share(events.infeasible),
        Share(events.unbounded),
    )
}
DEFAULT = ("stopping_time", "solved", "rate", "convergence_conditions", "budget")
"""The claims of a problem without constraints that is not a fit, unless others are asked for."""


def as_question(claim: Askable) -> Question:
    """The question that a functional, an event or a claim's name stands for."""
    if isinstance(claim, functionals.Functional):
        return Mean(claim)
    if isinstance(claim, events.Event):
        return Share(claim)
    if isinstance(claim, str) and claim in NAMED:
        return NAMED[claim]
    if not isinstance(claim, Question):
        raise ValueError(
            f"{claim!r} is not a claim; give a functional, an event, one of ml.claims, or one of {list(NAMED)}"
        )
    return claim


def as_objective(claim: Askable) -> Average:
    """The same, if SVI can minimise it."""
    if not isinstance(question := as_question(claim), Average):
        raise ValueError(f"{question.name} cannot be an objective; give a functional, an event or one of ml.objectives")
    return question


def _default(problem: Problem) -> Sequence[str]:
    """The rate and the convergence conditions follow the loss, which a primal-dual run need not lower.

    The conditions also ask for a small gradient, which has units. Fits may have several minima, and so get `quality`.
    """
    if problem.is_primal_dual:
        return "stopping_time", "solved", *["infeasible"] * (problem.constraints is not None), "budget"
    names = [name for name in DEFAULT if not (problem.rule.is_unit_free and name == "convergence_conditions")]
    return names + ["quality"] * (problem.squares is not None and not problem.rule.is_never)


def _listed(claims: Claims) -> list[Any]:
    return ["default"] if claims is None else [claims] if isinstance(claims, Askable) else list(claims)


def has_defaults(claims: Claims) -> bool:
    """Whether `claims` leaves the choice, or part of it, to the library."""
    return not isinstance(claims, Mapping) and "default" in _listed(claims)


def as_questions(claims: Claims, problem: Problem, method: Method) -> dict[str, Question]:
    """Beside other claims, a budget is left out for an average over α, and where there is no stopping rule."""
    if isinstance(claims, Mapping):
        named = [(name, as_question(claim)) for name, claim in claims.items()]
    else:
        listed = [each for claim in _listed(claims) for each in (_default(problem) if claim == "default" else [claim])]
        named = [(question.name, question) for question in map(as_question, listed)]
    if not named or len(dict(named)) < len(named):
        raise ValueError("claims must not be empty or share a name; a dict gives each its own")
    if method.averages or problem.rule.is_never:
        named = [pair for pair in named if not isinstance(pair[1], Budget)] or named
    return dict(named)


class Measurements(NamedTuple):
    """Each question's values, the stopping times as shares of `t_max`, and what is needed to explain failures."""

    values: dict[str, Floats]
    times: Floats
    solved: int
    least_residual: float
    error: str | None


@dataclass(frozen=True)
class Certification:
    """Questions that share δ equally."""

    questions: dict[str, Question]
    delta: float

    def __post_init__(self) -> None:
        confidence_cost(self.delta)

    @property
    def share(self) -> float:
        """Each claim's part of δ. Rounding must not let the parts add up to more."""
        share = self.delta / len(self.questions)
        return share if sum([share] * len(self.questions)) <= self.delta else share * (1 - 1e-14)

    @property
    def keep(self) -> set[str]:
        return {name for question in self.questions.values() for name in question.keep}

    def digest(self, kernel: Kernel, *others: Any) -> str:
        """A name that changes with the problem, the algorithm, its prior, the questions and any `others`.

        It salts the stream of a θ program, so that nothing edited after seeing a result meets that result's problems.
        """
        sampler, questions = theta_sampler(kernel.problem), self.questions.values()
        asked = settings_digest(*questions, *others, ignoring=(Algorithm, Problem, Kernel))
        rivals = [question.baseline.digest() for question in questions if isinstance(question, SpeedUp)]
        return digest(kernel.digest(), rivals, sampler and sampler.digest(), asked, self.delta)

    def least_problems(self, kernel: Kernel, method: Method) -> int:
        plan = Plan(kernel, method, 0, self.share, None)
        return max(question.least_problems(plan) for question in self.questions.values())

    def settled(self, kernel: Kernel, method: Method, n: int, pilot: Runs | None) -> "Certification":
        """With every constant of every question chosen, from `pilot` runs on other problems if there are any."""
        plan = Plan(kernel, method, n, self.share, pilot)
        return Certification({name: question.settled(plan) for name, question in self.questions.items()}, self.delta)

    def measure(
        self, kernel: Kernel, data: Split, executor: Executor | None, progress: Callable[[float], None]
    ) -> Measurements:
        """Run every certification problem once."""
        parts, done = [], 0
        progress(0.0)
        task = partial(self._measure_block, kernel, data.test.sampler)
        for count, part in map_blocks(task, data.test.blocks(), executor):
            parts.append(part)
            done += count
            progress(done / data.test.n)
        return _merged(parts, partial(np.concatenate, axis=-1))

    def _measure_block(self, kernel: Kernel, sampler: Sampler | None, block: Block) -> tuple[int, Measurements]:
        runs = run_block(kernel, sampler, self.keep, block)
        values = {name: question.measure(runs, block.seed).numpy() for name, question in self.questions.items()}
        least = float(torch.where(runs.diverged, math.inf, runs.stats["residual"].nan_to_num(math.inf)).min())
        times = functionals.stopping_time.scaled(runs).numpy()
        return block.n, Measurements(values, times, int(runs.finished.sum()), least, runs.error)

    def certificate(self, found: Measurements, kernel: Kernel, method: Method, data: Split, seed: int) -> Certificate:
        """The answers to all the questions. Each of the certificate's notes is also given as a warning."""
        evidence, problem, setting = Evidence(method, self.share, data.distinct), data.test.problem, Setting.of(kernel)
        claims = {
            name: question.answer(found.values[name], setting, evidence) for name, question in self.questions.items()
        }
        record = method.record()
        about = _about(problem) | {"algorithm": setting.algorithm, "n_prior": data.prior.n if data.prior else 0}
        about["engine"] = kernel.engine
        notes = _notes(found, problem, data)
        for note in notes:
            warnings.warn(note, stacklevel=4)
        name = record.pop("method")
        return Certificate(claims, float(self.delta), data.n, name, about | record | {"seed": int(seed)}, notes)


def side_by_side(parts: Sequence[Measurements]) -> Measurements:
    """The measurements of several candidates on the same problems, with candidates on the last axis but one."""
    return _merged(parts, partial(np.stack, axis=-2))


def _merged(parts: Sequence[Measurements], join: Callable[[list[Floats]], Floats]) -> Measurements:
    values = {name: join([part.values[name] for part in parts]) for name in parts[0].values}
    error = next((part.error for part in parts if part.error), None)
    return Measurements(
        values,
        join([part.times for part in parts]),
        sum(part.solved for part in parts),
        min(part.least_residual for part in parts),
        error,
    )


def _about(problem: Problem) -> dict[str, Any]:
    source = problem.description or "drawn by its Pyro program"
    if count := problem.instance_count:
        source = f"the distribution behind {count:,} given instances, taken to be independent"
    start = "a function of θ"
    if not callable(problem.start):
        norm = float(problem.initial_point({}).norm())
        start = f"a fixed point of norm {norm:.6g}" if norm else "zero"
    return {
        "problem": f"{problem.name} ({source})",
        "start": f"{start}, in {problem.dimension:,} dimensions",
        "stop": str(problem.rule),
        "t_max": problem.t_max,
        "precision": str(problem.dtype).removeprefix("torch."),
    }


def _notes(found: Measurements, problem: Problem, data: Split) -> tuple[str, ...]:
    notes = []
    if not found.solved and not problem.rule.is_never:
        closest = f"the least {problem.rule.quantity} at the end was {found.least_residual:.3g}"
        cause = "every run diverged" if found.least_residual == math.inf else closest
        notes.append(
            f"No run met the stopping rule ({problem.rule}) within {problem.t_max} steps: {cause}. "
            "Loosen the tolerance, raise t_max or try another algorithm."
        )
    if found.error:
        notes.append(f"Some runs raised an error and count as failed. The first was {found.error}.")
    if data.n < data.test.n:
        notes.append(
            f"{data.test.n - data.n:,} instances are duplicates or were used in learning. "
            "Each bound is the worse of those with and without them."
        )
    return tuple(notes)
