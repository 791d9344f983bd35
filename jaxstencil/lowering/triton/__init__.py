"""Generates Triton source. Only `cuda` and `interpreter` import Triton itself."""

from jaxstencil.lowering.triton import ops  # noqa: F401
