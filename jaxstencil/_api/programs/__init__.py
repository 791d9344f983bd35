"""Whole programs: `fuse`, and the rewriting that it shares with the loops over time steps."""

from jaxstencil._api.programs.explain import explain
from jaxstencil._api.programs.fuse import fuse

__all__ = ["explain", "fuse"]
