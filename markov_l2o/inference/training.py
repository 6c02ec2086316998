"""Where training runs: its seeds, its budget, its progress, and the journal from which it resumes."""

import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from ..engine.kernel import Engine, Kernel
from ..interface.algorithm import Algorithm
from ..interface.problem import Problem
from ..utils.errors import caller_level
from ..utils.files import write_all
from ..utils.isolation import derive
from ..utils.progress import Report

Tensors = dict[str, Tensor]

_SECONDS_BETWEEN_SAVES = 3.0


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
    for journal in finished:
        journal.unlink(missing_ok=True)


@dataclass
class Training:
    """`spent` counts modelled seconds, not a clock's, so that one seed gives one result on any machine.

    Training is deterministic, so resuming means running it again with the costly results read from the `journal`.
    """

    seed: int
    device: torch.device
    engine: Engine | None
    executor: Executor | None
    progress: Report
    journal: Path | None = None
    spent: float = 0.0
    _draws: int = 0
    _position: int = 0
    _entries: dict[int, Tensors] = field(default_factory=dict)
    _saved: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.journal is not None and self.journal.exists():
            try:
                tensors = safetensors.torch.load(self.journal.read_bytes())
            except safetensors.SafetensorError as error:
                raise ValueError(f"the checkpoint {self.journal} is damaged; delete it to start afresh") from error
            for key, tensor in tensors.items():
                position, name = key.split("/", 1)
                self._entries.setdefault(int(position), {})[name] = tensor.clone()

    def kernel(self, problem: Problem, algorithm: Algorithm, detailed: bool = True) -> Kernel:
        return Kernel(problem, algorithm, detailed=detailed, device=self.device, engine=self.engine)

    def next_seed(self) -> int:
        self._draws += 1
        return derive(self.seed, self._draws)

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.next_seed())

    def once(self, work: Callable[[], Tensors]) -> Tensors:
        """The result of `work`, which is not done again if the journal has it. Calls must not be nested."""
        entry = self._entries.get(self._position)
        if entry is None:
            entry = {name: tensor.detach().contiguous() for name, tensor in work().items()}
            entry["/clock"] = torch.tensor([self.spent, self._draws], dtype=torch.float64)
            if self.journal is not None:
                self._entries[self._position] = entry
        self._position += 1
        self.spent, self._draws = float(entry["/clock"][0]), int(entry["/clock"][1])
        if time.monotonic() - self._saved > _SECONDS_BETWEEN_SAVES:
            self.save()
        return {name: tensor for name, tensor in entry.items() if name != "/clock"}

    def save(self) -> None:
        """A full disk must not cost the training that is still in memory, so it only brings a warning."""
        if self.journal is not None and self._entries:
            tensors = {f"{i}/{name}": t.clone() for i, entry in self._entries.items() for name, t in entry.items()}
            try:
                write_all(self.journal.parent, {self.journal.name: safetensors.torch.save(tensors)})
            except OSError as error:
                message = f"The checkpoint cannot be brought up to date ({error.strerror}); learning goes on."
                warnings.warn(message, stacklevel=caller_level())
        self._saved = time.monotonic()

    def finish(self) -> None:
        if self.journal is not None and (finished := _FINISHED.get()) is not None:
            finished.append(self.journal)
        elif self.journal is not None:
            self.journal.unlink(missing_ok=True)
