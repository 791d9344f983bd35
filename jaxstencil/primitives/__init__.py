"""The primitives, each with its transformation rules. Only `__all__` is public."""

from jaxstencil.primitives.as_strided import as_strided_p
from jaxstencil.primitives.masked import masked_while_p
from jaxstencil.primitives.ring_insert import ring_insert_p
from jaxstencil.primitives.scan_along_axis import scan_along_axis_p
from jaxstencil.primitives.stencil import stencil_p
from jaxstencil.primitives.steps import steps_p
from jaxstencil.primitives.sweep import sweep_p

__all__ = [
    "as_strided_p",
    "masked_while_p",
    "ring_insert_p",
    "scan_along_axis_p",
    "stencil_p",
    "steps_p",
    "sweep_p",
]
