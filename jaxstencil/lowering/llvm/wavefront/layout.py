"""Where each slice of each field lives while a tile is being swept."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection

from jaxstencil._base.sizes import ceil_div, round_up
from jaxstencil._ir.pipeline import Field
from jaxstencil.lowering.llvm.wavefront.geometry import Geometry

LINE = 64
# Rows that are a multiple of this many cells apart fall on few of a cache's sets.
_CLASHING_CELLS = 256


@dataclasses.dataclass(frozen=True)
class Layout:
    """Rings for `depth` steps, on tiles of the shape `tile`.

    A field has one ring for all its steps, in which slices lie in the order that they are made. So
    each takes the place of one that has only just been read, and is still in the nearest cache.
    """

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
        geometry = self.geometry
        needs_far_end_first = axis == geometry.band and axis in geometry.wraps
        return axis in geometry.inner and self.counts[axis] == 1 and not needs_far_end_first

    def is_periodic(self, axis: int) -> bool:
        """Whether tiles go on past the ends of the axis, computing the cells from the other end."""
        return axis in self.geometry.wraps and not self.is_whole(axis)

    def margin(self, axis: int, side: int) -> int:
        skew = self.geometry.skews[axis, side]
        return 0 if self.is_whole(axis) else skew.widest_margin(self.depth)

    def padding(self, axis: int, side: int) -> int:
        """Any other read past the end of a row or a slice is not used, and may land on the next."""
        has_ghosts = axis in self.geometry.wraps and self.is_whole(axis)
        cells = self.geometry.reach[axis] if has_ghosts else self.margin(axis, side)
        return round_up(cells, self.geometry.lanes if axis == self.geometry.last else 1)

    @functools.cached_property
    def extents(self) -> dict[int, int]:
        geometry = self.geometry
        extents = {
            axis: self.tile[axis] + self.padding(axis, 0) + self.padding(axis, 1)
            for axis in geometry.inner
        }
        row = round_up(extents[geometry.last], geometry.lanes)
        return extents | {geometry.last: row + geometry.lanes * (row % _CLASHING_CELLS == 0)}

    def stride(self, axis: int) -> int:
        return math.prod(size for later, size in self.extents.items() if later > axis)

    def slice_bytes(self, home: Field) -> int:
        """An odd number of cache lines, so that slices do not fight over the same sets."""
        geometry = self.geometry
        cells = self.stride(geometry.inner[0] - (home not in geometry.single_rows))
        return (ceil_div(cells * home.dtype.itemsize, LINE) | 1) * LINE

    def levels(self, home: Field) -> int:
        """How many slices of a field are made at each tick."""
        return 1 if home.is_fixed else self.depth + self.geometry.levels_carried.get(home, 0)

    def slices_kept(self, home: Field) -> int:
        geometry = self.geometry
        ticks, steps = geometry.lifetimes[home]
        if home.is_fixed:
            ticks += (self.depth - 1) * geometry.lag_per_step(geometry.stream)
        return ticks * self.levels(home) + steps + 1

    @functools.cached_property
    def ring_bytes(self) -> dict[Field, int]:
        return {x: self.slices_kept(x) * self.slice_bytes(x) for x in self.geometry.pipeline.homes}

    @functools.cached_property
    def _guard_bytes(self) -> int:
        """Room before the first ring and after the last, for the reads that are not used."""
        geometry = self.geometry
        cells = sum(geometry.reach[axis] * self.stride(axis) for axis in geometry.inner)
        widest = max(home.dtype.itemsize for home in geometry.pipeline.homes)
        return round_up((cells + geometry.lanes) * widest, LINE)

    @functools.cached_property
    def offsets(self) -> dict[Field, int]:
        """Where each ring starts."""
        starts = itertools.accumulate(self.ring_bytes.values(), initial=self._guard_bytes)
        return dict(zip(self.ring_bytes, starts))

    @property
    def scratch_bytes(self) -> int:
        return sum(self.ring_bytes.values()) + 2 * self._guard_bytes

    def can_overwrite(self, old: Collection[Field], new: Collection[Field]) -> bool:
        """Whether a pass of one step may store fields in the array that it loads others from."""
        geometry = self.geometry
        is_shared = lambda axis: self.counts[axis] > 1 or self.is_periodic(axis)
        skews = [skew for (axis, _), skew in geometry.skews.items() if is_shared(axis)]
        has_margins = any(x.behind.get(field, x.last) < x.last for x in skews for field in old)
        return not has_margins and all(
            geometry.lag(before, axis) <= geometry.lag(after, axis)
            for axis in geometry.ticked
            for before in old
            for after in new
        )

    def __str__(self) -> str:
        stages = len(self.geometry.pipeline.stages)
        return (
            f"{stages} stage{'s' * (stages > 1)}, on {self.tiles} tile{'s' * (self.tiles > 1)} of "
            f"{self.tile}, with {ceil_div(self.scratch_bytes, 1024)} KiB of rings and "
            f"{self.geometry.lanes} lanes"
        )
