"""The file from which an interrupted `learn` resumes."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import safetensors.torch
from torch import Tensor

from ..utils.errors import caller_level
from ..utils.files import write_all

Tensors = dict[str, Tensor]

_SECONDS_BETWEEN_SAVES = 3.0
"""The most work that an interruption loses. Saving more often would slow a short job."""

_FINISHED: ContextVar[list[Path] | None] = ContextVar("finished", default=None)


@contextmanager
def checkpoints_kept() -> Iterator[None]:
    """Learning inside the block leaves its checkpoint until the whole block has succeeded."""
    finished: list[Path] = []
    token = _FINISHED.set(finished)
    try:
        yield
    finally:
        _FINISHED.reset(token)
    for path in finished:
        path.unlink(missing_ok=True)


class Checkpoint:
    """The costly results of training, by their place in its order. Without a `path`, none is kept.

    Training is deterministic, so resuming means running it again with these results looked up.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path, self._saved = path, time.monotonic()
        self.results: dict[int, Tensors] = {}
        if path is not None and path.exists():
            try:
                tensors = safetensors.torch.load(path.read_bytes())
            except safetensors.SafetensorError as error:
                raise ValueError(f"the checkpoint {path} is damaged; delete it to start afresh") from error
            for key, tensor in tensors.items():
                place, name = key.split("/", 1)
                self.results.setdefault(int(place), {})[name] = tensor.clone()

    def add(self, place: int, result: Tensors) -> None:
        if self.path is not None:
            self.results[place] = result
        if time.monotonic() - self._saved > _SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        """A full disk must not cost the training that is still in memory, so it only brings a warning."""
        if self.path is not None and self.results:
            tensors = {f"{i}/{name}": t.clone() for i, result in self.results.items() for name, t in result.items()}
            try:
                write_all(self.path.parent, {self.path.name: safetensors.torch.save(tensors)})
            except OSError as error:
                message = f"The checkpoint cannot be brought up to date ({error.strerror}); learning goes on."
                warnings.warn(message, stacklevel=caller_level())
        self._saved = time.monotonic()

    def __enter__(self) -> None:
        """The file is removed if the block succeeds, and brought up to date if it does not."""

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is not None:
            self.save()
        elif self.path is not None and (finished := _FINISHED.get()) is not None:
            finished.append(self.path)
        elif self.path is not None:
            self.path.unlink(missing_ok=True)
