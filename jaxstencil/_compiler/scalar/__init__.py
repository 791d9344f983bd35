"""The scalar programs that every code generator starts from."""

# Each of these fills a table of operations.
from jaxstencil._compiler.scalar import (  # noqa: F401
    array_ops,
    control_flow,
    decompositions,
    indexing,
    linear_algebra,
    special,
)
