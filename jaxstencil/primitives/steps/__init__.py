"""The primitive behind `iterate` and `scan`, and its rules."""

from jaxstencil.primitives.steps import derivatives, mapping  # noqa: F401
