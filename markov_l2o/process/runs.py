"""Finished runs, and what is known about each."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..engine.kernel import Kernel
from ..engine.rollout import Batch, rollout
from ..engine.stats import Stats, Status
from ..utils import trees
from .inference_data import from_groups

KEEPABLE = ("loss", "residual", "iterates", "theta", "alpha", "x")
CURVES = KEEPABLE[:3]


@dataclass(frozen=True)
class Setting:
    """What all runs have in common. `gap` names the quantity whose decay the rate measures.

    If a run `proves`, it may end by showing that there is no solution.
    """

    algorithm: str
    t_max: int
    call_limit: int | None
    quantity: str
    tolerance: float
    gap: str
    stops: bool
    proves: bool = False

    @classmethod
    def of(cls, kernel: Kernel) -> "Setting":
        problem, rule, label = kernel.problem, kernel.problem.rule, kernel.algorithm.label()
        gap = rule.quantity if problem.optimum is None else "gap to the optimal loss"
        stops, proves = not rule.is_never, problem.constraints is not None
        return cls(label, problem.t_max, kernel.call_limit, rule.quantity, rule.tolerance, gap, stops, proves)

    @property
    def outcome(self) -> str:
        """What has happened to a problem when its run finishes in time."""
        return "solved, or proved to have no solution," if self.proves else "solved"

    @property
    def most_calls(self) -> int:
        """The oracle calls that no run can exceed."""
        if self.call_limit is None:
            raise ValueError(
                f"the oracle calls of {self.algorithm} cannot be certified, since they have no known limit: Python's "
                "control flow decides their number, or it calls the loss itself, or it differentiates the oracle; "
                "ask the oracle for each value, in loops of fixed length and with `oracle.when`"
            )
        return self.call_limit


def _kept(name: str, doc: str) -> Any:
    def read(runs: "Runs") -> Any:
        if name not in runs.kept:
            raise AttributeError(f"these runs did not keep {name}; ask for it with keep=[{name!r}]")
        return runs.kept[name]

    return property(read, doc=doc)


@dataclass(frozen=True, eq=False, repr=False)
class Runs:
    """Finished runs of one algorithm, as `ml.sample` and a trace of `ml.model` give them.

    The first axis of everything counts runs, and `runs[i]` is one run. Curves hold their last value after a stop.
    """

    setting: Setting
    stats: Stats
    kept: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    """The first exception that made a run fail, if any did."""

    loss = _kept("loss", "The loss, with its penalty, at each step.")
    residual = _kept("residual", "The stopping rule's quantity at each step.")
    iterates = _kept("iterates", "x at each step, as the loss sees it.")
    theta = _kept("theta", "The problems.")
    alpha = _kept("alpha", "The parameters that differ between runs.")
    x = _kept("x", "The last iterate, as the loss sees it.")

    @property
    def solved(self) -> Tensor:
        """Whether the stopping rule was met."""
        return self.stats["status"] == Status.SOLVED

    @property
    def timed_out(self) -> Tensor:
        """Whether the step limit came first."""
        return self.stats["status"] == Status.TIMED_OUT

    @property
    def diverged(self) -> Tensor:
        """Whether the run reached NaN or infinity, or raised."""
        return self.stats["status"] == Status.DIVERGED

    @property
    def infeasible(self) -> Tensor:
        """Whether it was proved that no point meets the constraints."""
        return self.stats["status"] == Status.INFEASIBLE

    @property
    def unbounded(self) -> Tensor:
        """Whether it was proved that the loss falls without end."""
        return self.stats["status"] == Status.UNBOUNDED

    @property
    def finished(self) -> Tensor:
        """Whether the run solved its problem, or proved that there is no solution."""
        return self.solved | self.infeasible | self.unbounded

    @property
    def failed(self) -> Tensor:
        """Whether the run has no answer: it diverged, or missed a stopping rule that it had.

        It then scores worst in every claim, except that a proof counts as finishing in those about time.
        """
        return ~self.solved if self.setting.stops else self.diverged

    def scores_worst(self, counts_proofs: bool = True) -> Tensor:
        """Whether the run `failed`, and did not prove that there is no solution where that counts."""
        return self.failed & ~self.finished if counts_proofs else self.failed

    @property
    def steps(self) -> Tensor:
        """The steps taken."""
        return self.stats["steps"]

    @property
    def stopping_time(self) -> Tensor:
        """min(τ, t_max), which is t_max for a run that diverged."""
        return torch.where(self.finished, self.steps, self.setting.t_max).double()

    @property
    def rate(self) -> Tensor:
        """See `ml.functionals.rate`."""
        stats = self.stats
        if "optimum" in stats:
            first, last = stats["first_loss"] - stats["optimum"], (stats["loss"] - stats["optimum"]).clamp_min(0)
        else:
            first, last = stats["first_residual"], stats["residual"]
        rate = (last.double() / first) ** (1 / self.steps.double())
        measured = ~self.failed & (self.steps > 0) & (first > 0) & first.isfinite() & (last >= 0)
        return torch.where(measured, rate.clamp_max(1), 1.0)

    @property
    def oracle_calls(self) -> Tensor:
        """The calls that each run made to the oracle."""
        return self.stats["calls"].double()

    @property
    def final_loss(self) -> Tensor:
        """The loss, with its penalty, at each run's last iterate."""
        return self.stats["loss"]

    @property
    def flat_x(self) -> Tensor:
        """The last iterate, as algorithms see it."""
        parts = [part.reshape(len(self), -1) for part in trees.leaves(self.x)]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: Any) -> "Runs":
        stats, kept = trees.take((self.stats, self.kept), index)
        if isinstance(index, int):
            kept |= {name: trees.take(kept[name], slice(stats["steps"] + 1)) for name in CURVES if name in kept}
        return dataclasses.replace(self, stats=stats, kept=kept)

    def __repr__(self) -> str:
        counts = (int(mask.sum()) for mask in (self.solved, self.timed_out, self.diverged))
        summary = "{:,} solved, {:,} timed out, {:,} diverged".format(*counts)
        summary += "".join(
            f", {int(mask.sum()):,} {name}"
            for name in ("infeasible", "unbounded")
            if (mask := getattr(self, name)).any()
        )
        text = f"Runs of {self.setting.algorithm}: {summary}; mean stopping time {self.stopping_time.mean():.4g}"
        return text if self.error is None else f"{text}. A run raised {self.error}"

    def padded(self, length: int) -> "Runs":
        """These runs with curves of `length` entries."""

        def pad(curve: Tensor) -> Tensor:
            missing = length - curve.shape[1]
            return torch.cat([curve, curve[:, -1:].expand(-1, missing, *curve.shape[2:])], 1) if missing else curve

        curves = {name: trees.apply(pad, self.kept[name]) for name in CURVES if name in self.kept}
        return dataclasses.replace(self, kept=self.kept | curves)

    def to_arviz(self) -> Any:
        """The runs as ArviZ data, one draw for each run."""
        scalars = {name: getattr(self, name) for name in ("stopping_time", "rate", "oracle_calls")}
        outcomes = {
            "solved": self.solved,
            "timed_out": self.timed_out,
            "diverging": self.diverged,
            "n_steps": self.steps,
        }
        groups = {
            "posterior": scalars | {"alpha": self.kept.get("alpha", {})},
            "posterior_predictive": {"x": self.kept.get("x", {})},
            "sample_stats": outcomes,
            "problems": self.kept.get("theta", {}),
        }
        return from_groups(groups, {name: self.kept[name] for name in CURVES if name in self.kept})


def run(kernel: Kernel, batch: Batch, keep: Collection[str] = ()) -> Runs:
    """The `rollout` of a batch, as users see it."""
    return Runs(Setting.of(kernel), *rollout(kernel, batch, keep))


def join(parts: Sequence[Runs]) -> Runs:
    """The runs of several blocks as one."""
    if len(parts) == 1:
        return parts[0]
    length = 1 + max(int(part.steps.max()) for part in parts)
    stats, kept = trees.concatenate([(part.stats, part.padded(length).kept) for part in parts])
    return Runs(parts[0].setting, stats, kept, next((part.error for part in parts if part.error), None))
