"""Families for the posterior."""

from .inference.guides import DiagonalGaussian, Finite, LowRankGaussian

__all__ = ["DiagonalGaussian", "Finite", "LowRankGaussian"]
