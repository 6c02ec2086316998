"""What the oracle remembers within one step, so that no value is computed or counted twice."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..utils.tensors import is_transformed, write_count


@dataclass
class Point:
    """What is known at one x, whose numbers were those of `original`.

    `paid` is the calls that the algorithm has been charged for it, which are at least `surely_paid` in every run.
    `most_asked` is the cost, in calls, of the dearest query that this step has made there.
    """

    x: Tensor
    original: Tensor
    paid: Tensor
    surely_paid: int = 0
    most_asked: int = 0
    known: dict[str, Tensor] = field(default_factory=dict)
    asked: set[str] = field(default_factory=set)

    def has_moved(self) -> bool:
        """Whether x was changed behind torch's back, through `.data` or NumPy."""
        x, original = self.x, self.original
        if is_transformed(x) or torch.equal(x, original):
            return False
        return not ((x == original) | (x.isnan() & original.isnan())).all()


@dataclass
class Memo:
    """The points met in one step, and the calls charged for them. No run's `calls` can exceed `most_calls`.

    `evaluations` counts the oracle's own calls of the loss. `differentiated` tells that the algorithm takes derivatives
    of the answers, whose cost is not counted.
    """

    calls: Tensor | float = 0.0
    most_calls: int = 0
    evaluations: int = 0
    differentiated: bool = False
    points: dict[Any, Point] = field(default_factory=dict)

    def at(self, x: Tensor, rows: Tensor | None = None) -> Point:
        """A point is a tensor that has not been written to. It is kept alive, so that its identity is not reused."""
        key = tuple((id(t), write_count(t)) for t in (x, rows) if t is not None)
        if key not in self.points or self.points[key].has_moved():
            known = {} if rows is None else {"rows": rows}
            self.points[key] = Point(x, x.clone(), torch.zeros((), dtype=x.dtype), known=known)
        return self.points[key]
