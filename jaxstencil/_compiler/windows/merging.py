"""Summarises every window in a few passes, each of which merges summaries of smaller boxes.

A pass multiplies the length of a box by up to eight, so two passes along an axis cover 64 cells and
four cover 4,096. Each is a small stencil, in which no cell waits for another.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from jaxstencil._base.sizes import ceil_div
from jaxstencil._compiler.windows.footprint import Footprint, runs
from jaxstencil._compiler.windows.passes import Passes, shifted
from jaxstencil._compiler.windows.summaries import Extreme, Part, Statistic, Sum
from jaxstencil._ir.kernel import Reader

_MOST_LOADS = 32
_MOST_UNROLLED = 128
# A pass costs as much as this many merges of one value.
_COST_OF_PASS = 4


class _Boxes(NamedTuple):
    """The arrays that summarise some `cells` of every box of this `shape`."""

    arrays: Sequence[int]
    shape: tuple[int, ...]
    cells: int


# A box, and its index in a larger one.
_Piece = tuple[_Boxes, tuple[int, ...]]


class Merger:
    def __init__(
        self, passes: Passes, cells: Sequence[int], footprint: Footprint, statistic: Statistic
    ):
        self.passes, self.cells, self.footprint = passes, cells, footprint
        self.statistic, self.rank = statistic, len(cells)

    def summaries(self, fields: Sequence[int]) -> Sequence[int]:
        """`fields` summarise each element alone."""
        boxes = _Boxes(tuple(fields), (1,) * self.rank, 1)
        if not self.footprint.is_box:
            return self._by_runs(boxes).arrays
        for axis in self.footprint.axes:
            boxes = self._lengthened(boxes, axis, self.footprint.terms.shape[axis])
        return boxes.arrays

    def _lengthened(self, unit: _Boxes, axis: int, length: int) -> _Boxes:
        if length == 1:
            return unit
        overlaps = self.statistic.may_overlap
        copies = _best_copies(length, overlaps, len(unit.arrays))[1]
        part = ceil_div(length, copies) if overlaps else length // copies
        box = self._lengthened(unit, axis, part)
        starts = dict.fromkeys(min(k * part, length - part) for k in range(copies))
        pieces = [(box, self._along(axis, start)) for start in starts]
        pieces += [(unit, self._along(axis, k)) for k in range(copies * part, length)]
        return self._merged(pieces, (*unit.shape[:axis], length, *unit.shape[axis + 1 :]))

    def _by_runs(self, unit: _Boxes) -> _Boxes:
        """Each run of a footprint is made of boxes whose lengths are powers of two."""
        axis = self.footprint.axes[0]
        starts, lengths = runs(self.footprint.mask, axis)
        levels, pieces = {1: unit}, list[_Piece]()
        while 2 * (size := max(levels)) <= lengths.max():
            halves = [(levels[size], self._along(axis, k)) for k in (0, size)]
            shape = tuple(n + 1 for n in self._along(axis, 2 * size - 1))
            levels[2 * size] = self._merged(halves, shape)
        for start, length in zip(starts, lengths.tolist()):
            for size, k in _cover(length, self.statistic.may_overlap):
                pieces.append((levels[size], tuple(np.add(start, self._along(axis, k)).tolist())))
        if len(pieces) > _MOST_UNROLLED and self.passes.has_loops and len(unit.arrays) == 1:
            return self._looped(pieces)
        most = max(2, _MOST_LOADS // len(unit.arrays))
        while True:
            total = self._merged(pieces[:most], self.footprint.terms.shape)
            if len(pieces) <= most:
                return total
            pieces[:most] = [(total, (0,) * self.rank)]

    def _looped(self, pieces: Sequence[_Piece]) -> _Boxes:
        """For a statistic of one value, which can merge a line of summaries."""
        footprint, statistic = self.footprint, cast(Sum | Extreme, self.statistic)

        def body(read: Reader) -> Sequence[Any]:
            parts = []
            for box in dict.fromkeys(box for box, _ in pieces):
                indices = np.array([index for each, index in pieces if each is box])
                reach = np.zeros(indices.max(0) + 1, int)
                starts = dataclasses.replace(footprint, terms=reach)
                summaries = read(starts.box(box.arrays[0], starts.axes)).ravel()
                line = summaries[np.ravel_multi_index(indices.T, reach.shape)]
                parts.append(Part([statistic.of_line(line)], 0, ()))
            return statistic.merged(parts)

        shape = footprint.terms.shape
        arrays = self.passes.add(footprint.field_shape(self.cells, shape), body)
        return _Boxes(arrays, shape, footprint.count)

    def _merged(self, pieces: Sequence[_Piece], shape: tuple[int, ...]) -> _Boxes:
        def body(read: Reader) -> Sequence[Any]:
            parts = []
            for box, index in pieces:
                offsets = dict(enumerate(np.multiply(index, self.footprint.spacings).tolist()))
                summary = [read(shifted(array, self.rank, offsets)) for array in box.arrays]
                parts.append(Part(summary, box.cells, index))
            return self.statistic.merged(parts)

        arrays = self.passes.add(self.footprint.field_shape(self.cells, shape), body)
        return _Boxes(arrays, shape, sum(box.cells for box, _ in pieces))

    def _along(self, axis: int, k: int) -> tuple[int, ...]:
        return tuple(k * (a == axis) for a in range(self.rank))


@functools.cache
def _best_copies(length: int, may_overlap: bool, values: int) -> tuple[float, int]:
    """The cost of a box, and how many copies of a shorter one its last pass should merge."""
    best = (0.0, 1) if length == 1 else (math.inf, 0)
    for copies in range(2, min(length, 8 if values == 1 else 3) + 1):
        part, left = (ceil_div(length, copies), 0) if may_overlap else divmod(length, copies)
        cost = _best_copies(part, may_overlap, values)[0] + _COST_OF_PASS / values
        best = min(best, (cost + copies + left - 1, copies))
    return best


def _cover(length: int, may_overlap: bool) -> list[tuple[int, int]]:
    """Powers of two that make up a run, each with its start."""
    sizes = [1 << k for k in reversed(range(length.bit_length())) if length >> k & 1]
    if may_overlap and len(sizes) > 1:
        return [(sizes[0], 0), (sizes[0], length - sizes[0])]
    return [(size, sum(sizes[:k])) for k, size in enumerate(sizes)]
