"""The transpose of a stencil, as stencils."""

from jaxstencil._transforms.adjoint.transposition import is_periodic, transpose

__all__ = ["is_periodic", "transpose"]
