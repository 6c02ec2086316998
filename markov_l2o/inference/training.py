"""What the stages of learning share: seeds, the time spent, the progress and the checkpoint."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field

import torch

from ..engine.kernel import Engine, Kernel
from ..engine.run_time import RunTime
from ..interface.algorithm import Algorithm
from ..interface.problem import Problem
from ..utils.isolation import derive
from ..utils.progress import Report
from .checkpoint import Checkpoint, Tensors

CORES = 2
"""Budgets assume a small laptop. More cores make learning quicker, and leave its result the same."""

_SECONDS_PER_OPERATION_BUILT = 6e-4
"""To capture and compile one operation of a step."""
_STEPS_IN_A_DRY_RUN = 30
"""What the checks of a new kernel come to. It matters only where a step is slow."""


@dataclass
class Training:
    """`spent` counts modelled seconds, not a clock's, so that one seed gives one result on any machine.

    `slowness` is the factor by which code that cannot be captured proved slower than the model takes it to be.
    """

    seed: int
    device: torch.device
    engine: Engine | None
    executor: Executor | None = None
    progress: Report = lambda stage, done: None
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    slowness: float = 1.0
    spent: float = 0.0
    _draws: int = 0
    _place: int = 0

    def kernel(self, problem: Problem, algorithm: Algorithm, detailed: bool = True) -> Kernel:
        return Kernel(problem, algorithm, detailed=detailed, device=self.device, engine=self.engine)

    def run_time(self, kernel: Kernel) -> RunTime:
        """What a run adds to the time that the user waits."""
        factor = self.slowness if kernel.graphs is None else 1 / CORES
        return kernel.run_time._replace(start=factor * kernel.run_time.start, step=factor * kernel.run_time.step)

    def setting_up(self, kernel: Kernel) -> float:
        """The seconds that it takes to check, capture and build such a kernel."""
        operations = len(kernel.graphs.step.calls) if kernel.graphs else 0
        return _SECONDS_PER_OPERATION_BUILT * operations + _STEPS_IN_A_DRY_RUN * self.run_time(kernel).step

    def next_seed(self) -> int:
        self._draws += 1
        return derive(self.seed, self._draws)

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.next_seed())

    def once(self, work: Callable[[], Tensors]) -> Tensors:
        """The result of `work`, which is not done again if the checkpoint has it."""
        place = self._place
        self._place += 1
        if (result := self.checkpoint.results.get(place)) is None:
            result = {name: tensor.detach().contiguous() for name, tensor in work().items()}
            result["/clock"] = torch.tensor([self.spent, self._draws, self._place], dtype=torch.float64)
            self.checkpoint.add(place, result)
        self.spent, self._draws, self._place = float(result["/clock"][0]), *map(int, result["/clock"][1:])
        return {name: tensor for name, tensor in result.items() if name != "/clock"}
