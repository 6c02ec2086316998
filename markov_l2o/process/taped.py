"""Deciding when a function runs as written and when from a tape. The result is the same either way."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..isolation import LOCK
from .tape import Function, record

_WARM_UP = 1
"""Calls of one shape that run as written before a recording is judged worth its cost."""


class Taped:
    """`function`, replayed from a tape for every shape that keeps coming back. The first input tells the shape.

    A tape is used only after it has reproduced the function exactly on inputs other than those it was recorded on.
    """

    def __init__(self, function: Function) -> None:
        self.function = function
        self._calls: Counter[Any] = Counter()
        self._untested: dict[Any, Function | None] = {}
        self._replays: dict[Any, Function] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        inputs = tuple(tensor.contiguous() for tensor in inputs)
        key = inputs[0].shape, *(tensor.dtype for tensor in inputs)
        if key in self._replays:
            with torch.inference_mode():
                return self._replays[key](*inputs)
        inputs = tuple(tensor.clone() if tensor.is_inference() else tensor for tensor in inputs)
        with LOCK, torch.no_grad():
            self._calls[key] += 1
            if self._calls[key] == _WARM_UP + 1:
                outputs, tape = record(self.function, inputs)
                self._untested[key] = tape.replay
                return outputs
            outputs = self.function(*inputs)
            replay = self._untested.pop(key, None)
            if replay is not None and _reproduces(replay, inputs, outputs):
                self._replays[key] = replay
            return outputs


def _reproduces(replay: Function, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    try:
        return trees.same(replay(*inputs), outputs)
    except RuntimeError:
        return False
