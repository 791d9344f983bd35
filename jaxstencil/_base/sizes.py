"""Rounding and comparing sizes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def floor_power_of_two(size: int) -> int:
    """The greatest that is at most `size`, or 1 if none is."""
    return 1 << (max(1, size).bit_length() - 1)


def steps_of(shape: Sequence[int]) -> list[int]:
    """The elements from one index to the next along each axis, in row-major order."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def comparable(size: Any) -> float:
    """Under `jax.export` a size may be symbolic, and then counts as larger than any other."""
    return math.inf if jax.export.is_symbolic_dim(size) else size


def any_symbolic(sizes: Iterable[Any]) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))
