"""Where each slice of each field lives while a tile is being swept."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math

from jaxstencil._base.sizes import ceil_div, round_up
from jaxstencil._compiler.pipeline.skew import Skew, reach
from jaxstencil._ir.index import volume
from jaxstencil._ir.pipeline import Cell, Field, Pipeline
from jaxstencil.lowering.llvm import host

LINE = 64
# A cautious guess at what these cores can keep of a cache that they may share with other machines.
SHARED_CACHE = 16 << 20


class Geometry:
    """What follows from the pipeline alone.

    No stencil moves along the `outer` axes. The `stream`, if there is one, comes next, and a slice
    has the `inner` axes, of which vectors follow the last.
    """

    def __init__(self, pipeline: Pipeline, lanes: int):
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
        self.stream = first if first < self.last else None
        self.outer, self.inner = axes[:first], axes[min(first + 1, self.last) :]
        self.skews = {
            (axis, side): Skew.of(pipeline, axis, side) for axis in axes for side in (0, 1)
        }
        self.wraps = pipeline.wraps
        self.levels_carried = {field.home: 0 for field in pipeline.carried}
        for field in pipeline.carried:
            self.levels_carried[field.home] = max(self.levels_carried[field.home], field.delay)

    @functools.cached_property
    def bytes_per_cell(self) -> tuple[int, int, int]:
        """What a pass reads of the state and writes back, what it only reads, and what each step
        reads from a table or writes to one."""
        pipeline = self.pipeline
        whole = [f for f in pipeline.loaded if is_most_of(f, self.shape)]
        tabled = [field for field in whole if not field.is_fixed]
        tabled += [f for x in pipeline.readings if x.is_whole for f in x.array.fields.values()]
        size = lambda fields: sum(field.dtype.itemsize for field in fields)
        return size(pipeline.carried), size(f for f in whole if f.is_fixed), size(tabled)

    @property
    def is_cached(self) -> bool:
        carried, fixed, tabled = self.bytes_per_cell
        return not tabled and (2 * carried + fixed) * math.prod(self.shape) <= SHARED_CACHE

    @property
    def lag_per_step(self) -> int:
        return 0 if self.stream is None else self.skews[self.stream, 1].per_step

    def lag(self, home: Field) -> int:
        return 0 if self.stream is None else self.skews[self.stream, 1].behind.get(home, 0)

    def slices_kept(self, home: Field, depth: int) -> int:
        """The length of a ring. A field that never changes has one ring, for all the steps."""
        if self.stream is None:
            return 1
        more = (depth - 1) * self.lag_per_step if home.is_fixed else 0
        return 1 + more + self._oldest_read[home]

    @functools.cached_property
    def _oldest_read(self) -> dict[Field, int]:
        """How many ticks after it is made a slice is last read."""
        age = lambda cell, reader: (
            cell.field.delay * self.lag_per_step
            + self.lag(reader)
            + reach(cell, self.stream or 0, 0)
        )
        return {
            home: max((age(*each) - self.lag(home) for each in self.readers[home]), default=0)
            for home in self.pipeline.homes
        }

    def rings(self, home: Field, depth: int) -> int:
        return 1 if home.is_fixed else depth + self.levels_carried.get(home, 0)


def is_most_of(field: Field, shape: tuple[int, ...]) -> bool:
    """Whether it has values of its own at most cells of the grid."""
    is_spread = field.operand and sum(i.axis is not None for i in field.indices) < len(shape)
    return not is_spread and 2 * volume(field.box) > math.prod(shape)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Rings for `depth` steps, on tiles of the shape `tile`."""

    geometry: Geometry
    depth: int
    tile: tuple[int, ...]

    @functools.cached_property
    def counts(self) -> list[int]:
        return [ceil_div(size, tile) for size, tile in zip(self.geometry.shape, self.tile)]

    @property
    def tiles(self) -> int:
        return math.prod(self.counts)

    def is_whole(self, axis: int) -> bool:
        """Whether a slice spans the axis, so that ghost cells serve it with no overlap."""
        return axis in self.geometry.inner and self.counts[axis] == 1

    def is_periodic(self, axis: int) -> bool:
        """Whether tiles go on past the ends of the axis, computing the cells from the other end."""
        return axis in self.geometry.wraps and not self.is_whole(axis)

    def margin(self, axis: int, side: int) -> int:
        skew = self.geometry.skews[axis, side]
        return 0 if self.is_whole(axis) else skew.widest_margin(self.depth)

    def padding(self, axis: int, side: int) -> int:
        unit = self.geometry.lanes if axis == self.geometry.last else 1
        return round_up(self.margin(axis, side), unit) + round_up(self.geometry.reach[axis], unit)

    @functools.cached_property
    def extents(self) -> dict[int, int]:
        geometry = self.geometry
        return {
            axis: round_up(self.tile[axis], geometry.lanes if axis == geometry.last else 1)
            + self.padding(axis, 0)
            + self.padding(axis, 1)
            for axis in geometry.inner
        }

    def stride(self, axis: int) -> int:
        return math.prod(size for later, size in self.extents.items() if later > axis)

    def slice_bytes(self, itemsize: int) -> int:
        """An odd number of cache lines, so that slices do not fight over the same sets."""
        return (round_up(math.prod(self.extents.values()) * itemsize, LINE) // LINE | 1) * LINE

    def ring_bytes(self, home: Field) -> int:
        return self.geometry.slices_kept(home, self.depth) * self.slice_bytes(home.dtype.itemsize)

    @functools.cached_property
    def offsets(self) -> dict[Field | None, int]:
        """Where the rings of each field start. None has where they all end."""
        offsets: dict[Field | None, int] = {}
        end = 0
        for home in self.geometry.pipeline.homes:
            offsets[home] = end
            end += self.geometry.rings(home, self.depth) * self.ring_bytes(home)
        return {**offsets, None: end}

    @property
    def scratch_bytes(self) -> int:
        return self.offsets[None]

    @property
    def is_near(self) -> bool:
        """Whether the rings stay in the core's own cache."""
        return self.scratch_bytes <= 0.75 * host.cache_bytes(2)

    def __str__(self) -> str:
        stages = len(self.geometry.pipeline.stages)
        steps = f"{self.depth} step{'s' * (self.depth > 1)} per pass"
        return (
            f"{steps if self.geometry.pipeline.state else 'a pass'}, of {stages} "
            f"stage{'s' * (stages > 1)}, on {self.tiles} tile{'s' * (self.tiles > 1)} of "
            f"{self.tile}, with {self.scratch_bytes // 1024} KiB of rings and "
            f"{self.geometry.lanes} lanes"
        )
