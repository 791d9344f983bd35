"""The primitive behind `iterate` and `scan`, and its rules."""

from jaxstencil._primitives.steps import derivatives, mapping  # noqa: F401
