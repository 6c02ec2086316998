"""Running code that could not be captured. It has no copy of what it reads, and so it is watched."""

import dataclasses
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..interface.instances import Watched
from ..utils import trees
from ..utils.errors import MistakeError
from ..utils.isolation import plain_torch, seeded
from ..utils.precision import CPU
from ..utils.reach import Reach, changes
from .transition import Layout, Transition


def call(part: Any, layout: Layout, transition: Transition, device: torch.device, *leaves: Tensor) -> Sequence[Tensor]:
    """`Layout.begin` or `Layout.step` on copies, so that a write in place reaches no other run."""
    copies, shared = [leaf.clone() for leaf in leaves], trees.apply(torch.clone, transition.shared)
    results = part(layout, dataclasses.replace(transition, shared=shared), device, *copies)
    if not trees.same((copies, shared), (leaves, transition.shared)):
        raise MistakeError("the state, θ, α or η was changed in place; write `x = x - ...`, not `x -= ...`")
    return results


def require_same_start(transition: Transition, layout: Layout) -> None:
    """Raise if the example now starts differently. The code may count its calls, but must not act on the count."""
    with seeded(0):
        now = call(Layout.begin, layout, transition, CPU, *trees.leaves(layout.start))
    if not trees.same(now, layout.carried, 100 * torch.finfo(transition.problem.dtype).eps ** 0.75):
        raise MistakeError(
            "the loss or init no longer gives what it gave for the same input, so runs would not be independent; "
            "keep no state in them"
        )


def keys_read(transition: Transition, layout: Layout) -> set[str]:
    """The entries of θ that the start and one step look at."""
    theta = Watched(layout.start.theta)
    with plain_torch(), seeded(0), transition.context():
        transition.advance(transition.begin(layout.start._replace(theta=theta))[0], layout.eta)
    return theta.read


class Dependencies:
    """The values that some code can reach, but for those that `exercise` changes, such as a count of its calls."""

    def __init__(self, reaches: Sequence[Callable[[], Reach]], exercise: Callable[[], Any]) -> None:
        self._reaches, before = reaches, [reach().state() for reach in reaches]
        exercise()
        self.values: list[dict[str, Hashable]] = []
        for reach, state in zip(reaches, before, strict=True):
            own = {_variable(path) for path in changes(state, reach().state())}
            self.values.append({path: value for path, value in state.items() if _variable(path) not in own})

    def require_unchanged(self) -> None:
        for reach, then in zip(self._reaches, self.values, strict=True):
            now = reach().state()
            for path in (path for path, value in then.items() if now.get(path, value) != value):
                raise ValueError(
                    f"`{path}` has changed since this solver was made, so its certificate would not apply; "
                    "set it back, or learn again"
                )


def _variable(path: str) -> str:
    """A list stands for its length and its entries too."""
    return re.sub(r"^len\((.*)\)$|\[\d+\]$", r"\1", path)
