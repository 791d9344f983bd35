"""Lowerings to vector code for the host CPU."""

from jaxstencil._lowering.llvm import ops  # noqa: F401
