"""Finding a parameter that nothing uses. It would cost KL and buy nothing."""

import dataclasses
from collections.abc import Sequence

import pyro
from torch import Tensor

from ..engine.capture import Uncapturable, capture
from ..engine.kernel import Kernel
from ..utils import trees
from ..utils.errors import MistakeError
from ..utils.isolation import seeded
from ..utils.precision import Promote
from .parameter_space import ParameterSpace


def require_used(space: ParameterSpace, kernel: Kernel) -> None:
    """Raise if no operation leads from a site of the prior to the state. Python branches could hide one, so such
    algorithms are not checked."""
    if kernel.graphs is None or not space.size or not space.sampler.vectorised:
        return

    def one_step(*coordinates: Tensor) -> Sequence[Tensor]:
        alpha = space.alpha_at(dict(zip(space.shapes, coordinates, strict=True)))
        transition = dataclasses.replace(kernel.transition, shared=alpha)
        with Promote(space.problem.dtype):
            first = transition.begin(kernel.layout.start._replace(alpha={}))[0]
            return trees.leaves((first.state, transition.advance(first, kernel.layout.eta)[0].state))

    try:
        with seeded(0), pyro.validation_enabled(False):
            graph = capture(one_step, list(space.split(space.moments[0]).values()))
    except Uncapturable:
        return
    used = [value in graph.used() for value in graph.inputs]
    if unused := [name for name, matters in zip(space.shapes, used, strict=True) if not matters]:
        raise MistakeError(f"the prior samples {unused}, which init and step never use; use it or remove it")
