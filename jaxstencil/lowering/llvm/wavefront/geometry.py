"""The order in which a tile visits the cells of a pipeline, whatever the tile's size."""

from __future__ import annotations

import collections
import functools
import math

from jaxstencil._compiler.pipeline.skew import Skew, reach
from jaxstencil._ir.index import volume
from jaxstencil._ir.pipeline import Cell, Field, Pipeline


class Geometry:
    """No stencil moves along the `outer` axes. Up to `most_ticked` axes come next, along which the
    stages take turns: the `stream`, and then the `band`. A slice has the `inner` axes, which are
    all those after the stream, and vectors follow the last.

    Only a pass of one step may have a band. The `lanes` fill so many of the processor's `vectors`.
    """

    def __init__(self, pipeline: Pipeline, lanes: int, vectors: int, most_ticked: int):
        self.vectors = vectors
        self.pipeline, self.lanes, self.shape = pipeline, lanes, pipeline.shape
        axes = range(len(self.shape))
        self.cells = pipeline.cells
        self.readers: dict[Field, list[tuple[Cell, Field]]] = collections.defaultdict(list)
        self.ghosts: dict[tuple[Field, int, int], int] = {}
        for stage, cells in zip(pipeline.stages, self.cells):
            for cell in cells:
                self.readers[cell.field.home].append((cell, stage[0]))
                for axis, offset in enumerate(cell.offsets):
                    key = cell.field.home, axis, int(offset > 0)
                    self.ghosts[key] = max(self.ghosts.get(key, 0), abs(offset))
        self.reach = [max([0, *(r for key, r in self.ghosts.items() if key[1] == x)]) for x in axes]
        self.last = axes[-1]
        # A tile has totals of its own, so one that is a slice thick would save nothing by a sum.
        summed = {
            index.axis
            for reading in pipeline.readings
            for dim, index in enumerate(next(iter(reading.array.fields)))
            if dim in reading.axes
        }
        first = next(a for a in axes if self.reach[a] or a in summed or a >= self.last - 1)
        self.outer, self.ticked = axes[:first], axes[first : self.last][:most_ticked]
        self.stream, self.band = (*self.ticked, None, None)[:2]
        self.inner = axes[first + (self.stream is not None) :]
        self.skews = {
            (axis, side): Skew.of(pipeline, axis, side) for axis in axes for side in (0, 1)
        }
        self.wraps = pipeline.wraps
        self.levels_carried = {field.home: 0 for field in pipeline.carried}
        for field in pipeline.carried:
            self.levels_carried[field.home] = max(self.levels_carried[field.home], field.delay)

    @functools.cached_property
    def bytes_per_cell(self) -> tuple[int, int, int, int]:
        """What a pass reads of the state and writes back, and what it only reads. Then what each
        step reads from tables, and what it writes to them."""
        pipeline = self.pipeline
        whole = [f for f in pipeline.loaded if is_most_of(f, self.shape)]
        written = [f for x in pipeline.readings if x.is_whole for f in x.array.fields.values()]
        size = lambda fields: sum(field.dtype.itemsize for field in fields)
        fixed = size(f for f in whole if f.is_fixed)
        return size(pipeline.carried), fixed, size(whole) - fixed, size(written)

    def lag_per_step(self, axis: int | None) -> int:
        return 0 if axis is None else self.skews[axis, 1].per_step

    def lag(self, home: Field, axis: int) -> int:
        """At a tick, a field makes the slice or the row that is so far behind."""
        return self.skews[axis, 1].behind.get(home, 0)

    @functools.cached_property
    def lifetimes(self) -> dict[Field, tuple[int, int]]:
        """How many ticks after it is made a slice is last read, and then how many steps."""
        return {home: self._lifetime(home, self.stream) for home in self.pipeline.homes}

    @functools.cached_property
    def single_rows(self) -> set[Field]:
        """The fields of which each row is used up as soon as it is made."""
        is_brief = lambda home: not any(self._lifetime(home, axis)[0] for axis in self.ticked)
        return set() if self.band is None else set(filter(is_brief, self.pipeline.homes))

    def _lifetime(self, home: Field, axis: int | None) -> tuple[int, int]:
        def ticks(cell: Cell, reader: Field) -> int:
            if axis is None:
                return 0
            trail = self.lag(reader, axis) - self.lag(home, axis) + reach(cell, axis, 0)
            return cell.field.delay * self.lag_per_step(axis) + trail

        reads = [(ticks(cell, reader), cell.field.delay) for cell, reader in self.readers[home]]
        return max([(0, self.levels_carried.get(home, 0)), *reads])


def is_most_of(field: Field, shape: tuple[int, ...]) -> bool:
    """Whether it has values of its own at most cells of the grid."""
    is_spread = field.operand and sum(i.axis is not None for i in field.indices) < len(shape)
    return not is_spread and 2 * volume(field.box) > math.prod(shape)
