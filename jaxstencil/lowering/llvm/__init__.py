"""Lowerings to vector code for the host CPU."""

from jaxstencil.lowering.llvm import ops  # noqa: F401
