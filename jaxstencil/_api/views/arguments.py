"""Checks on the arguments that describe a view."""

from __future__ import annotations

from typing import Any

from jaxstencil._api.arguments.checks import static_int, static_ints
from jaxstencil._ir.layout import Layout


def checked_axis(axis: Any, rank: int) -> int:
    axis = static_int(axis, "axis")
    if not -rank <= axis < rank:
        raise ValueError(f"axis is {axis}, but x has {rank} {'axis' if rank == 1 else 'axes'}.")
    return axis % rank


def checked_layout(shape: Any, strides: Any, offset: Any) -> Layout:
    shape, strides = static_ints(shape, "shape", 0), static_ints(strides, "strides")
    if len(shape) != len(strides):
        raise ValueError(
            f"strides must have one entry for each axis of shape {shape}, got {strides}."
        )
    return Layout(shape, strides, static_int(offset, "offset"))


def out_of_bounds(layout: Layout, length: int, unit: str, holder: str, width: int = 1) -> str:
    """`width` is the size of an element, in the layout's units."""
    return (
        f"A view with shape {layout.shape}, strides {layout.strides} and offset {layout.offset} "
        f"reaches {unit}s {layout.first} to {layout.first + layout.span + width - 2}, out of "
        f"bounds for {holder}, which has {length} {unit}s."
    )
