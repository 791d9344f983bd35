"""Add a back end, or teach the code generators an operation, from outside the package."""

from jaxstencil._api.conformance.check import check_backend
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._ir.kernel_view import KernelView as Kernel
from jaxstencil.lowering.operations import register_decomposition, register_op
from jaxstencil.lowering.registry import get_lowering, register_lowering
from jaxstencil.primitives.as_strided import as_strided_p
from jaxstencil.primitives.masked import masked_while_p
from jaxstencil.primitives.ring_insert import ring_insert_p
from jaxstencil.primitives.scan_along_axis import scan_along_axis_p
from jaxstencil.primitives.stencil import stencil_p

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
]
