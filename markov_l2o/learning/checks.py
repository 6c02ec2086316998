"""Finding a parameter that nothing uses. It would cost KL and buy nothing."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import trees
from ..errors import MistakeError
from ..isolation import seeded
from ..precision import Promote
from ..process.kernel import Kernel
from ..process.tape import record
from .chart import Chart


def require_used(chart: Chart, kernel: Kernel) -> None:
    """Raise if no operation leads from a site of the prior to the state. Python branches could hide one, so such
    algorithms are not checked."""
    if not kernel.transition.vectorised or not chart.size or not chart.law.vectorised:
        return
    carry = trees.unflatten(kernel.example, kernel.carry_spec)

    def one_step(*coordinates: Tensor) -> Sequence[Tensor]:
        alpha = chart.alpha_at(dict(zip(chart.shapes, coordinates, strict=True)))
        transition = dataclasses.replace(kernel.transition, shared=alpha)
        with Promote(chart.problem.dtype):
            first = transition.begin(carry.ledger["horizon"], carry.theta, {})[0]
            return trees.leaves((first.state, transition.advance(first, kernel.noise.example)[0].state))

    with seeded(0), torch.no_grad():
        used = record(one_step, [part.clone() for part in chart.split(chart.moments[0]).values()])[1].used
    if unused := [name for name, matters in zip(chart.shapes, used, strict=True) if not matters]:
        raise MistakeError(f"the prior samples {unused}, which init and step never use; use it or remove it")
