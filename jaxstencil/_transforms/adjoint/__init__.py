"""The transpose of a stencil, as stencils."""

from jaxstencil._transforms.adjoint.transposition import transpose

__all__ = ["transpose"]
