"""Traces functions that use Python's own control flow, `math` and NumPy on traced values."""

from jaxstencil._api.python.door import WrongGuess, explained, traced_either_way
from jaxstencil._api.python.snapshots import with_snapshots

__all__ = ["WrongGuess", "explained", "traced_either_way", "with_snapshots"]
