"""Asks for the slices that the next tick will load and store, while this tick computes.

Otherwise a tile would wait for memory and compute in turn, and never do both at once.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from jaxstencil._base.sizes import ceil_div
from jaxstencil.lowering.llvm.builder import Int
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.wavefront.layout import LINE
from jaxstencil.lowering.llvm.wavefront.tile import Cell, Tile
from jaxstencil.lowering.llvm.wavefront.transfers import View

_LINES_PER_TRIP = 4
# Arrays of one size often fall on the same sets of a cache, which cannot then hold a slice of each
# for long. More than so many are fetched only a few rows ahead.
_MOST_SLICES, _ROWS_AHEAD = 8, 2


@dataclasses.dataclass(frozen=True)
class Upcoming:
    """An array on the grid, now at slice `row`. Each of its rows is moved from cell `start` on.

    One that `is_shared` is moved once in a tick, so each level fetches a part of it.
    """

    view: View
    row: Int
    start: Int
    for_writing: bool
    is_shared: bool

    @property
    def bytes_per_cell(self) -> int:
        return self.view.pitch * self.view.along.stride * self.view.array.dtype.itemsize

    def fetch(self, row: Memory, x: Int, skipped: Int | int, lines: int) -> None:
        first = (row + self.view.offset(x)).viewed_as("u1") + skipped
        for k in range(lines):
            (first + k * LINE).prefetch(for_writing=self.for_writing)


def fetch_rows(
    tile: Tile, slices: Sequence[Upcoming], level: Int, index: Cell
) -> Callable[[Int], None]:
    """Fetch the row of each slice that is in line with the row at `index`.

    A level's part is short, and is fetched at once. A whole row would stall the processor, so it is
    fetched beside each vector, by the function that this returns.
    """
    layout, geometry = tile.layout, tile.layout.geometry
    cells = layout.tile[-1] + sum(layout.margin(geometry.last, side) for side in (0, 1))
    stream, band = geometry.ticked[0], geometry.band
    ahead = lambda x: {stream: x.row + 1}
    if band is not None and len(slices) > _MOST_SLICES:
        ahead = lambda x: {stream: x.row, band: index[band] + _ROWS_AHEAD}
    rows = [(x, x.view.row(tile, {**index, **ahead(x)})) for x in slices]
    for each, row in rows:
        if each.is_shared:
            lines = ceil_div(cells * each.bytes_per_cell // LINE + 1, layout.depth)
            together = min(lines, _LINES_PER_TRIP)
            with tile.code.loop(0, lines * LINE, together * LINE) as skipped:
                each.fetch(row, each.start, level * (lines * LINE) + skipped, together)

    def beside(x: Int) -> None:
        for each, row in rows:
            if not each.is_shared:
                each.fetch(row, x, 0, ceil_div(geometry.lanes * each.bytes_per_cell, LINE))

    return beside
