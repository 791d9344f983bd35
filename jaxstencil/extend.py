"""Add a back end, or teach the code generators an operation, from outside the package."""

from jaxstencil._api.conformance.check import check_backend
from jaxstencil._ir.kernel_view import KernelView as Kernel
from jaxstencil.lowering import (
    Unsupported,
    get_lowering,
    register_decomposition,
    register_lowering,
    register_op,
)
from jaxstencil.primitives import (
    as_strided_p,
    masked_while_p,
    ring_insert_p,
    scan_along_axis_p,
    stencil_p,
    sweep_p,
)

__all__ = [
    "Kernel",
    "Unsupported",
    "as_strided_p",
    "check_backend",
    "get_lowering",
    "masked_while_p",
    "register_decomposition",
    "register_lowering",
    "register_op",
    "ring_insert_p",
    "scan_along_axis_p",
    "stencil_p",
    "sweep_p",
]
