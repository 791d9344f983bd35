"""Traces functions that use Python's own control flow, `math` and NumPy on traced values."""

from jaxstencil._api.python.door import WrongGuess, explained, traced_either_way
from jaxstencil._api.python.snapshots import with_snapshots
from jaxstencil._api.python.values import whole_power

__all__ = ["WrongGuess", "explained", "traced_either_way", "whole_power", "with_snapshots"]
