"""What `Problem(constraints=...)` takes."""

from .interface.constraints import Linear, linear

__all__ = ["Linear", "linear"]
