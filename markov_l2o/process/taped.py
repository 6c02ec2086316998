"""Deciding when a function runs as written and when from a tape. The result is the same either way."""

import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..isolation import LOCK, one_thread
from .tape import Function, record

_WARM_UP = 1
"""Calls of one shape that run as written before a recording is judged worth its cost."""


class Taped:
    """`function`, replayed from a tape for every shape that keeps coming back. The first input tells the shape.

    A tape is used only after it has reproduced the function exactly on inputs other than those it was recorded on.
    A batch of at least `halve_from` rows is computed in two halves, on two threads. Unlike torch's own threads, this
    rounds the same way on any number of cores.
    """

    def __init__(self, function: Function) -> None:
        self.function, self.halve_from = function, math.inf
        self._calls: Counter[Any] = Counter()
        self._untested: dict[Any, Function | None] = {}
        self._replays: dict[Any, Function] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        inputs = tuple(tensor.contiguous() for tensor in inputs)
        if len(inputs[0]) < self.halve_from:
            return self._whole(inputs)
        first, second = zip(*(tensor.tensor_split(2) for tensor in inputs), strict=True)
        if first[0].shape in self._replays and second[0].shape in self._replays:
            with ThreadPoolExecutor(1) as thread:
                future = thread.submit(one_thread()(self._whole), second)
                halves = self._whole(first), future.result()
        else:
            halves = self._whole(first), self._whole(second)
        unchanged = {id(half): whole for half, whole in zip(first, inputs, strict=True)}
        return [unchanged[id(a)] if id(a) in unchanged else torch.cat([a, b]) for a, b in zip(*halves, strict=True)]

    def _whole(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        key = inputs[0].shape
        if key in self._replays:
            with torch.inference_mode():
                return self._replays[key](*inputs)
        inputs = [tensor.clone() if tensor.is_inference() else tensor for tensor in inputs]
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
