"""The transpose of a stencil, as stencils."""

from jaxstencil._transforms.adjoint.look_ups import transpose

__all__ = ["transpose"]
