"""Families for the posterior."""

from .learning.guides import DiagonalGaussian, Finite, LowRankGaussian

__all__ = ["DiagonalGaussian", "Finite", "LowRankGaussian"]
