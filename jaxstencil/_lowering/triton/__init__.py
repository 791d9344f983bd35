"""Generates Triton source. Only `cuda` and `interpreter` import Triton itself."""

from jaxstencil._lowering.triton import ops  # noqa: F401
