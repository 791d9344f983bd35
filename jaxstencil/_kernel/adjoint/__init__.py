"""The transpose of a stencil, as stencils."""

from jaxstencil._kernel.adjoint.transposition import is_periodic, transpose

__all__ = ["is_periodic", "transpose"]
