"""Reads and writes of a pipeline's arrays, at a block of cells of its grid."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from jaxstencil._ir.index import Box, Indices
from jaxstencil._ir.pipeline import Below, Coordinate
from jaxstencil.lowering.triton.memory import Memory, all_of
from jaxstencil.lowering.triton.source import Value


def is_in(box: Box, cells: Sequence[Value]) -> Value | None:
    return all_of(*((cell >= low) & (cell < high) for cell, (low, high) in zip(cells, box)))


def address(
    array: Memory, shape: Sequence[int], indices: Indices, cells: Sequence[Value]
) -> Memory:
    """Of `array[indices]`. It is right where those are in range, and so not negative."""
    for dim, index in enumerate(indices):
        place: Value | int = index.offset
        if index.axis is not None:
            place = cells[index.axis] * index.stride + index.offset
            place = place // index.divisor if index.divisor > 1 else place
        array += place * math.prod(shape[dim + 1 :])
    return array


def position(label: Below | Coordinate, cells: Sequence[Value]) -> Value:
    cell = cells[label.axis]
    return cell < label.bound if isinstance(label, Below) else cell.astype(np.int32)
