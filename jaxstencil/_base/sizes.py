"""Rounding of sizes."""

from __future__ import annotations


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def floor_power_of_two(size: int) -> int:
    """The greatest that is at most `size`, or 1 if none is."""
    return 1 << (max(1, size).bit_length() - 1)
