"""Add a back end, or teach the code generators an operation, from outside the package."""

from jaxstencil._api.conformance.check import check_backend
from jaxstencil._api.extending.descriptions import (
    Insert,
    MaskedLoop,
    Recurrence,
    Steps,
    Sweep,
    View,
    describe,
)
from jaxstencil._api.extending.program import Program
from jaxstencil._ir.emitter import Emitter, Loop, Operation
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
    steps_p,
    sweep_p,
)

__all__ = [
    "Emitter",
    "Insert",
    "Kernel",
    "Loop",
    "MaskedLoop",
    "Operation",
    "Program",
    "Recurrence",
    "Steps",
    "Sweep",
    "Unsupported",
    "View",
    "as_strided_p",
    "check_backend",
    "describe",
    "get_lowering",
    "masked_while_p",
    "register_decomposition",
    "register_lowering",
    "register_op",
    "ring_insert_p",
    "scan_along_axis_p",
    "stencil_p",
    "steps_p",
    "sweep_p",
]
