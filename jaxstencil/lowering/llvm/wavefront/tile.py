"""One tile in one pass, as values in generated code.

Indices are those of the grid, except that on a periodic axis they run on past its ends. A *level*
is the number of a step within the pass. Fields that are carried in have negative levels.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxstencil._ir.pipeline import Field
from jaxstencil.lowering.llvm.builder import Code, Int
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.wavefront.layout import Layout

Box = Mapping[int, tuple[Int, Int]]
Cell = Mapping[int, Int]


@dataclasses.dataclass(frozen=True)
class Tile:
    """It owns the cells in `owned`, and takes them `depth` steps on. `numbers` count tiles."""

    code: Code
    layout: Layout
    scratch: Memory
    numbers: Sequence[Int]
    owned: Box
    depth: Int

    @classmethod
    def numbered(cls, layout: Layout, scratch: Memory, number: Int, depth: Int) -> Tile:
        code, owned = scratch.code, {}
        for axis, index in enumerate(numbers := code.unravel(number, layout.counts)):
            size, length = layout.geometry.shape[axis], layout.tile[axis]
            start = code.int(0) if layout.counts[axis] == 1 else index * length
            owned[axis] = start, (start + length).min(size)
        return cls(code, layout, scratch, numbers, owned, depth)

    def own(self, box: Sequence[tuple[int, int]]) -> Box:
        return {axis: _clipped(ends, box[axis]) for axis, ends in self.owned.items()}

    def region(self, field: Field, level: Int | int) -> Box:
        """The cells of a field that later stages need."""
        region = {}
        for axis, (start, stop) in self.owned.items():
            margins = [self._margin(field, level, axis, side) for side in (0, 1)]
            ends = start - margins[0], stop + margins[1]
            region[axis] = (
                ends if self.layout.is_periodic(axis) else _clipped(ends, field.box[axis])
            )
        return region

    def _margin(self, field: Field, level: Int | int, axis: int, side: int) -> Int | int:
        skew = self.layout.geometry.skews[axis, side]
        if self.layout.is_whole(axis) or field not in skew.behind:
            return 0
        steps_after = self.depth - 1 - (0 if field.delay or field.is_fixed else level)
        return (steps_after * skew.per_step + (skew.last - skew.behind[field])).max(0)

    def in_grid(self, axis: int, index: Int) -> Int:
        size = self.layout.geometry.shape[axis]
        return index.modulo(size) if self.layout.is_periodic(axis) else index

    def slice_at(self, field: Field, level: Int | int, where: Cell, offset: int = 0) -> Memory:
        """Where cell zero would be, of the slice that a step reads `offset` on from `where`."""
        code, layout, geometry, home = self.code, self.layout, self.layout.geometry, field.home
        per_step = geometry.lag_per_step(stream := geometry.stream)
        levels, kept, size = layout.levels(home), layout.slices_kept(home), layout.slice_bytes(home)
        number = level = code.int(0 if home.is_fixed else level + (levels - layout.depth))
        if stream is not None:
            number += (where[stream] + level * per_step + layout.margin(stream, 0)) * levels
        # A stage's reads of one field then share their division.
        slot = code.int(code.urem(number.value, code.int(kept).value)) * size
        if ahead := ((offset - field.delay * per_step) * levels - field.delay) % kept * size:
            slot += code.int(ahead).where(slot < kept * size - ahead, ahead - kept * size)
        start = self.scratch + layout.offsets[home] + slot
        origin = {axis: layout.padding(axis, 0) - self.owned[axis][0] for axis in geometry.inner}
        if geometry.band is not None and home in geometry.single_rows:
            origin[geometry.band] = 0 - where[geometry.band]
        return self.at(start.viewed_as(home.dtype), origin)

    def at(self, memory: Memory, cell: Mapping[int, Int | int]) -> Memory:
        """Move a pointer within a slice, along those of its axes that `cell` has."""
        inner = self.layout.geometry.inner
        return memory + sum(cell.get(axis, 0) * self.layout.stride(axis) for axis in inner)

    @contextlib.contextmanager
    def each(self, box: Box, axes: Sequence[int], start: Cell) -> Iterator[dict[int, Int]]:
        """Loop over `box` along those `axes` that `start` lacks. Yields it with them added."""
        axes = [axis for axis in axes if axis not in start]
        with contextlib.ExitStack() as loops:
            yield {
                **start,
                **{axis: loops.enter_context(self.code.loop(*box[axis])) for axis in axes},
            }

    def rows(self, box: Box, start: Cell) -> contextlib.AbstractContextManager[dict[int, Int]]:
        return self.each(box, self.layout.geometry.inner[:-1], start)


def within(index: Int, ends: tuple[Any, Any]) -> Int:
    return (index >= ends[0]) & (index < ends[1])


def _clipped(ends: tuple[Int, Int], bounds: tuple[int, int]) -> tuple[Int, Int]:
    return ends[0].max(bounds[0]), ends[1].min(bounds[1])
