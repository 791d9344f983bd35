"""What JAX's operations on whole arrays give at one element, as scalar expressions."""

# Each of these fills the table of rules.
from jaxstencil._compiler.lift import arithmetic, indexed, moves, windows  # noqa: F401
