"""What is folded along one run, so that functionals and events need no stored trajectory."""

import enum
import math

import torch
from torch import Tensor

from ..interface import constraints, fits
from ..interface.oracle import Oracle, slack
from ..interface.penalties import Box

Stats = dict[str, Tensor]


class Status(enum.IntEnum):
    """How a run stands. driver.c and the exported C rely on these numbers."""

    RUNNING = 0
    SOLVED = 1
    TIMED_OUT = 2
    DIVERGED = 3
    INFEASIBLE = 4
    UNBOUNDED = 5

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


OFFERED = ("dual", "infeasibility", "ray")
"""The fields of a primal-dual state that are checked, and handed to the user."""

LAST_ONLY = ("covariance", "at_bound", *OFFERED)
"""Stats of which only the last value is read, so that an engine need not compute the others."""

_MOST_FOR_COVARIANCE = 256
"""Parameters of a fit. Above it, each run's covariance would take more than half a megabyte."""


def _of_a_fit(oracle: Oracle, x: Tensor) -> Stats:
    problem = oracle.problem
    if problem.squares is None or problem.constraints or not problem.differentiable or len(x) > _MOST_FOR_COVARIANCE:
        return {}
    at_bound, shaped = torch.zeros_like(x, dtype=torch.bool), problem.shaped(x)
    if isinstance(box := problem.penalty, Box):
        lower, upper = box.limits(shaped, oracle.theta)
        at_bound = ((shaped <= lower) | (shaped >= upper)).reshape(-1)
    return {"covariance": fits.covariance(oracle, x), "at_bound": at_bound}


def _offered(oracle: Oracle) -> Stats:
    """What a solution carries of a primal-dual state. A proof is put in the form in which it was checked."""
    if not oracle.problem.is_primal_dual:
        return {}
    offered = {name: getattr(oracle.state, name) for name in OFFERED if hasattr(oracle.state, name)}
    if oracle.problem.constraints is not None and "infeasibility" in offered:
        offered["infeasibility"] = constraints.signed(oracle.constraints, offered["infeasibility"])
    return offered


def _proved(oracle: Oracle, x: Tensor, status: Tensor, met: Tensor) -> Tensor:
    """The status, after checking any proof that the state offers. A row whose limits cross needs none."""
    system, offered, tolerance = oracle.constraints, _offered(oracle), oracle.problem.rule.tolerance
    tolerance = tolerance if tolerance > 0 else 0.0
    if "ray" in offered:
        is_unbounded = constraints.proves_unbounded(system, oracle.gradient, x, offered["ray"], tolerance)
        status = torch.where(is_unbounded & ~met, Status.UNBOUNDED.value, status)
    if "infeasibility" in offered:
        is_infeasible = constraints.proves_infeasible(system, x, offered["infeasibility"], tolerance)
        status = torch.where(is_infeasible & ~met, Status.INFEASIBLE.value, status)
    crosses = (system.lower - system.upper > tolerance) | (system.lower == math.inf) | (system.upper == -math.inf)
    return torch.where(crosses.any(), Status.INFEASIBLE.value, status)


def _observe(oracle: Oracle, x: Tensor, steps: Tensor, horizon: Tensor) -> Stats:
    residual, met = oracle.problem.rule.check(oracle, x)
    loss = oracle.objective(x)
    if oracle.problem.penalty is not None:
        met = met & (loss < math.inf)
    status = torch.where(met, Status.SOLVED.value, (steps >= horizon) * Status.TIMED_OUT.value)
    if oracle.problem.constraints is not None:
        status = _proved(oracle, x, status, met)
    finite = (oracle.loss(x) + x.sum()).abs() < math.inf
    status = torch.where(finite, status, Status.DIVERGED.value)
    return {"status": status, "steps": steps, "x": x, "loss": loss, "residual": residual}


def _stationarity(oracle: Oracle, x: Tensor) -> Tensor:
    return oracle.stationarity(x) if oracle.problem.differentiable else x.new_full((), math.nan)


def initial_stats(oracle: Oracle, x: Tensor, horizon: Tensor, detailed: bool) -> Stats:
    """The stats at t = 0. Only detailed ones hold the oracle calls and what the events need."""
    stats = _observe(oracle, x, torch.zeros_like(horizon), horizon)
    stats |= {"horizon": horizon, "first_loss": stats["loss"], "first_residual": stats["residual"]}
    for test in oracle.problem.requirements.values():
        stats["status"] = torch.where(test(oracle.theta), stats["status"], Status.DIVERGED.value)
    optimum = oracle.problem.optimum
    if optimum is not None:
        stats["optimum"] = torch.as_tensor(optimum(oracle.theta) if callable(optimum) else optimum, dtype=x.dtype)
    if detailed:
        zero = x.new_zeros(())
        stats |= {
            "calls": zero + oracle.memo.calls,
            "descent": zero + math.inf,
            "relative_error": zero,
            "radius": zero,
            "stationarity": _stationarity(oracle, x),
            "first_stationarity": _stationarity(oracle, x),
            "rest": stats["steps"],
            "longest_rest": stats["steps"],
        }
    return stats if detailed else stats | _of_a_fit(oracle, x) | _offered(oracle)


def updated_stats(stats: Stats, oracle: Oracle, x: Tensor) -> Stats:
    """The stats after a step to x."""
    new = _observe(oracle, x, stats["steps"] + 1, stats["horizon"])
    if "calls" in stats:
        distance, stationarity = (x - stats["x"]).norm(), _stationarity(oracle, x)
        stalled = distance == 0
        rest = torch.where(stalled & (stationarity != 0), stats["rest"] + 1, 0)
        descent = (stats["loss"] - new["loss"] + slack(stats["loss"])) / (distance * distance)
        new |= {
            "calls": stats["calls"] + oracle.memo.calls,
            "descent": torch.minimum(stats["descent"], torch.where(stalled, math.inf, descent)),
            "relative_error": torch.maximum(stats["relative_error"], torch.where(stalled, 0, stationarity / distance)),
            "radius": torch.maximum(stats["radius"], (x - oracle.problem.initial_point(oracle.theta)).norm()),
            "stationarity": stationarity,
            "rest": rest,
            "longest_rest": torch.maximum(stats["longest_rest"], rest),
        }
    return stats | new | ({} if "calls" in stats else _of_a_fit(oracle, x) | _offered(oracle))
