"""Asks for the slices that the next tick will load and store, while this tick computes.

Otherwise a tile would wait for memory and compute in turn, and never do both at once.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from jaxstencil._base.sizes import ceil_div
from jaxstencil.lowering.llvm.builder import Int
from jaxstencil.lowering.llvm.wavefront.layout import LINE
from jaxstencil.lowering.llvm.wavefront.tile import Cell, Tile
from jaxstencil.lowering.llvm.wavefront.transfers import View

_LINES_PER_TRIP = 4


@dataclasses.dataclass(frozen=True)
class Upcoming:
    """`lines` cache lines from cell `start`, in each row of slice `row` of an array on the grid."""

    view: View
    row: Int
    start: Int
    lines: int
    for_writing: bool

    @classmethod
    def of(cls, view: View, row: Int, start: Int, cells: int, for_writing: bool) -> Upcoming:
        return cls(view, row, start, cells * view.array.dtype.itemsize // LINE + 1, for_writing)

    def share(self, level: Int, depth: int) -> Upcoming:
        """One level's part, of a slice that is moved once in a tick."""
        lines = ceil_div(self.lines, depth)
        start = self.start + level * (lines * LINE // self.view.array.dtype.itemsize)
        return dataclasses.replace(self, start=start, lines=lines)


def fetch_rows(tile: Tile, slices: Sequence[Upcoming], index: Cell) -> None:
    """Fetch the row of each slice that is in line with the row at `index`."""
    geometry = tile.layout.geometry
    for each in slices:
        assert geometry.stream is not None
        where = {**index, geometry.stream: each.row}
        row = each.view.row(tile, where) + each.view.offset(each.start)
        together = min(each.lines, _LINES_PER_TRIP)
        with tile.code.loop(0, each.lines * LINE, together * LINE) as x:
            for k in range(together):
                (row.viewed_as("u1") + x + k * LINE).prefetch(for_writing=each.for_writing)
