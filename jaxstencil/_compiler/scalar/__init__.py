"""The scalar programs that every code generator starts from."""

# Each of these fills a table of operations.
from jaxstencil._compiler.scalar import array_ops, control_flow, decompositions, indexing  # noqa: F401
