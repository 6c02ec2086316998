"""The Markovian model as an ordinary Pyro program."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.runtime import NonlocalExit, get_plates
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..engine.draws import GivenNoise
from ..engine.kernel import Kernel
from ..engine.memory import require_memory
from ..engine.rollout import Batch
from ..engine.sampler import Sampler, theta_sampler
from ..interface import instances
from ..interface.algorithm import Alpha
from ..interface.instances import Theta
from ..interface.rows import Subset
from ..utils import trees
from ..utils.errors import MistakeError, whole_number
from ..utils.isolation import plain_torch, seeded
from ..utils.trees import Tree
from .runs import Runs, run

ALPHA = "alpha/"
"""What the names of α's sites start with."""


class Model:
    """The program that `ml.model` returns. Unless θ is a program, it draws from `instances` or the problem's own."""

    def __init__(self, kernel: Kernel, keep: Collection[str], instances: Theta | None = None) -> None:
        self.kernel, self._keep, self._instances = kernel, keep, instances or kernel.problem.theta

    @cached_property
    def _sampler(self) -> Sampler | None:
        return theta_sampler(self.kernel.problem)

    @plain_torch()
    def prior(self, n: int = 1) -> Alpha:
        """The program of α's sites alone."""
        return trees.take(_sample(self.kernel.alpha, "alpha", 1, None), 0)

    @plain_torch()
    def __call__(self, n: int = 1) -> Runs:
        kernel, problem, n = self.kernel, self.kernel.problem, whole_number("n", n, 1)
        if get_plates():
            raise MistakeError("ml.model cannot run inside another plate; use Predictive with parallel=False")
        eta_size = sum(leaf.numel() for leaf in trees.leaves(kernel.noise.example))
        size = n * problem.t_max * (2 + 2 * eta_size + problem.dimension * ("iterates" in self._keep))
        require_memory(size, f"a trace of {n:,} runs", "trace fewer problems, or use ml.sample")
        plate = pyro.plate("problems", n, dim=-1)
        alpha = trees.apply(lambda leaf: leaf.expand(n, *leaf.shape), self.prior())
        if self._sampler is not None:
            theta = _sample(self._sampler, "theta", n, plate)
        else:
            with plate:
                index = pyro.sample("theta/index", Subset(instances.count(self._instances), 1))
            theta = trees.take(self._instances, index[:, 0].expand(n))
        steps = range(problem.t_max if eta_size else 1)
        eta = trees.leaves(trees.stack([_sample(kernel.noise, f"eta/{t}", n, plate) for t in steps]))
        batch = Batch(theta, n, alpha=alpha, noise=GivenNoise([leaf.transpose(0, 1) for leaf in eta]))
        with poutine.block():
            runs = run(kernel, batch, self._keep)
        _record(runs.padded(problem.t_max + 1), plate)
        return runs


def _record(runs: Runs, plate: Any) -> None:
    values = {name: getattr(runs, name) for name in ("stopping_time", "solved", "diverged")}
    for name in runs.kept.keys() - {"theta", "alpha"}:
        part = runs.kept[name]
        values |= {f"{name}/{key}": value for key, value in part.items()} if isinstance(part, dict) else {name: part}
    with plate:
        for name in sorted(values):
            pyro.deterministic(f"run/{name}", values[name].double(), event_dim=values[name].dim() - 1)


def _sample(sampler: Sampler, prefix: str, n: int, plate: Any) -> Tree:
    """Make each site of a one-instance program one site for all n instances, and return the n results."""
    values: dict[str, Tensor] = {}

    def site(name: str, distribution: Any) -> Tensor:
        if plate is None:
            value = pyro.sample(f"{prefix}/{name}", distribution)
        else:
            with plate:
                value = pyro.sample(f"{prefix}/{name}", distribution)
        # A conditioned value may be a Python number, or one value for all instances.
        like = sampler.sites[name]["value"] if name in sampler.sites else value
        value = torch.as_tensor(value).detach()
        dtype = torch.promote_types(value.dtype, like.dtype) if sampler.vectorised and not like.dim() else like.dtype
        return value.to(dtype).expand(n, *distribution.event_shape)

    if sampler.vectorised:
        for name, node in sampler.sites.items():
            values[name] = site(name, node["fn"].to_event())
        return (
            sampler.given(values) if values else trees.apply(lambda leaf: leaf.expand(n, *leaf.shape), sampler.example)
        )
    # Randomness outside the sites gets a site of its own, so that the trace still determines the run.
    seeds = [0] * n if sampler.replayable else site("seed", Subset(2**53, 1))[:, 0].tolist()
    while True:
        outcomes = [_until_next_site(sampler, trees.take(values, i), seeds[i]) for i in range(n)]
        names = {outcome.site["name"] if isinstance(outcome, NonlocalExit) else None for outcome in outcomes}
        if len(names) > 1:
            raise MistakeError(f"ml.model needs the same sites in every draw of {prefix}; ml.sample does not")
        if (following := names.pop()) is None:
            return trees.stack(outcomes)
        parts = [outcome.site["fn"].to_event() for outcome in outcomes]
        values[following] = site(following, parts[0] if plate is None else _PerInstance(parts))


def _until_next_site(sampler: Sampler, known: dict[str, Tensor], seed: int) -> Any:
    """The program's result, or the exit at the first site whose value is not known yet."""

    def unknown(site: Any) -> bool:
        return site["type"] == "sample" and not site["is_observed"] and not site_is_subsample(site)

    try:
        with seeded(seed), poutine.escape(escape_fn=unknown), poutine.condition(data=known):
            return sampler.run()
    except NonlocalExit as stopped:
        return stopped


class _PerInstance(dist.TorchDistribution):
    """Distributions of one shape, side by side."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = dist.constraints.dependent

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts
        super().__init__(torch.Size([len(parts)]), parts[0].event_shape, validate_args=False)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return torch.stack([part.sample(sample_shape) for part in self.parts], len(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        rows = value.expand(self.shape())
        return torch.stack([part.log_prob(row) for part, row in zip(self.parts, rows, strict=True)])
