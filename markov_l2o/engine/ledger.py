"""What is folded along one run, so that functionals and events need no stored trajectory."""

import enum
import math

import torch
from torch import Tensor

from ..interface.oracle import Oracle, slack

Ledger = dict[str, Tensor]


class Status(enum.IntEnum):
    RUNNING = 0
    SOLVED = 1
    TIMED_OUT = 2
    DIVERGED = 3

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


def _observe(oracle: Oracle, x: Tensor, steps: Tensor, horizon: Tensor) -> Ledger:
    residual, met = oracle.problem.rule.check(oracle, x)
    loss = oracle.objective(x)
    if oracle.problem.penalty is not None:
        met = met & (loss < math.inf)
    status = torch.where(met, Status.SOLVED.value, (steps >= horizon) * Status.TIMED_OUT.value)
    finite = (oracle.loss(x) + x.sum()).abs() < math.inf
    status = torch.where(finite, status, Status.DIVERGED.value)
    return {"status": status, "steps": steps, "x": x, "loss": loss, "residual": residual}


def _stationarity(oracle: Oracle, x: Tensor) -> Tensor:
    return oracle.stationarity(x) if oracle.problem.differentiable else x.new_full((), math.nan)


def open_ledger(oracle: Oracle, x: Tensor, horizon: Tensor, detailed: bool) -> Ledger:
    """The ledger at t = 0. Only a detailed one holds the oracle calls and what the events need."""
    ledger = _observe(oracle, x, torch.zeros_like(horizon), horizon)
    ledger |= {"horizon": horizon, "first_loss": ledger["loss"], "first_residual": ledger["residual"]}
    for test in oracle.problem.penalty.requires.values() if oracle.problem.penalty else ():
        ledger["status"] = torch.where(test(oracle.theta), ledger["status"], Status.DIVERGED.value)
    optimum = oracle.problem.optimum
    if optimum is not None:
        ledger["optimum"] = torch.as_tensor(optimum(oracle.theta) if callable(optimum) else optimum, dtype=x.dtype)
    if detailed:
        zero = x.new_zeros(())
        ledger |= {
            "calls": zero + oracle.memo.calls,
            "descent": zero + math.inf,
            "relative_error": zero,
            "radius": zero,
            "stationarity": _stationarity(oracle, x),
            "first_stationarity": _stationarity(oracle, x),
            "rest": ledger["steps"],
            "longest_rest": ledger["steps"],
        }
    return ledger


def update_ledger(ledger: Ledger, oracle: Oracle, x: Tensor) -> Ledger:
    """The ledger after a step to x."""
    new = _observe(oracle, x, ledger["steps"] + 1, ledger["horizon"])
    if "calls" in ledger:
        distance, stationarity = (x - ledger["x"]).norm(), _stationarity(oracle, x)
        stalled = distance == 0
        rest = torch.where(stalled & (stationarity != 0), ledger["rest"] + 1, 0)
        descent = (ledger["loss"] - new["loss"] + slack(ledger["loss"])) / (distance * distance)
        new |= {
            "calls": ledger["calls"] + oracle.memo.calls,
            "descent": torch.minimum(ledger["descent"], torch.where(stalled, math.inf, descent)),
            "relative_error": torch.maximum(ledger["relative_error"], torch.where(stalled, 0, stationarity / distance)),
            "radius": torch.maximum(ledger["radius"], (x - oracle.problem.initial_point(oracle.theta)).norm()),
            "stationarity": stationarity,
            "rest": rest,
            "longest_rest": torch.maximum(ledger["longest_rest"], rest),
        }
    return ledger | new
