"""Non-smooth terms with a proximal map."""

from .interface.penalties import Penalty, box, group, l1, non_negative, simplex

__all__ = ["Penalty", "box", "group", "l1", "non_negative", "simplex"]
