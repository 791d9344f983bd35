"""The primitive behind `iterate` and `scan`, and its rules."""

from jaxstencil.primitives.steps import derivatives, mapping  # noqa: F401
from jaxstencil.primitives.steps.primitive import steps_p

__all__ = ["steps_p"]
