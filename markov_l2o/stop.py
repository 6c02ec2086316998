"""Stopping rules."""

from .interface.stop import Rule, fit_within, gradient_below, kkt_below, loss_below, never, residual_below

__all__ = ["Rule", "fit_within", "gradient_below", "kkt_below", "loss_below", "never", "residual_below"]
