"""Stopping rules."""

from .interface.stop import Rule, gradient_below, loss_below, never, residual_below

__all__ = ["Rule", "gradient_below", "loss_below", "never", "residual_below"]
