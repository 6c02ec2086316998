"""From the arguments `claims` and `baseline` to the questions that a certificate answers."""

import dataclasses

from ..algorithms.catalogue import classical_algorithm
from ..certificates.comparison import SpeedUp
from ..certificates.issuing import Claims, as_questions
from ..certificates.methods import Method
from ..certificates.quality import Quality
from ..certificates.questions import Question
from ..engine.kernel import Kernel
from ..interface.algorithm import Algorithm, Deploys, as_algorithm
from ..process.reference import Reference


def with_reference(question: Quality, like: Kernel) -> Quality:
    """The question with the classical solver that it compares against, on the device and engine of `like`."""
    algorithm = classical_algorithm(like.problem) if question.algorithm is None else as_algorithm(question.algorithm)
    kernel = Kernel(like.problem, algorithm, detailed=False, device=like.device, engine=like.forced)
    return dataclasses.replace(question, algorithm=algorithm, reference=Reference(kernel, question.starts))


def asked(claims: Claims, baseline: Algorithm | Deploys | None, kernel: Kernel, method: Method) -> dict[str, Question]:
    """The questions by name, ready to be settled."""
    problem = kernel.problem
    questions = as_questions(claims, problem, method)
    if baseline is not None:
        rival = Kernel(problem, as_algorithm(baseline), device=kernel.device, engine=kernel.forced)
        questions["speed_up"] = SpeedUp(rival)
    return {name: with_reference(q, kernel) if isinstance(q, Quality) else q for name, q in questions.items()}
