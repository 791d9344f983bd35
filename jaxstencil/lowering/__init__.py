"""The back ends, and the registry that chooses between them. Only `__all__` is public."""

from jaxstencil._base.unsupported import Unsupported
from jaxstencil.lowering.operations import register_decomposition, register_op
from jaxstencil.lowering.registry import get_lowering, register_lowering

__all__ = [
    "Unsupported",
    "get_lowering",
    "register_decomposition",
    "register_lowering",
    "register_op",
]
