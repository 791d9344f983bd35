"""What each stage needs of a tile, the shape of the tiles, and where all that lies in memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxstencil._base.sizes import ceil_div, round_up
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._ir.kernel import Extension, Span, Tap, box_shape
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.one_pass.schedule import Schedule, direction, task_count
from jaxstencil.lowering.llvm.tiles.chain import Chain, Stage

# In vector operations: starting a row of a stage, and a row of an array in main memory.
_COST_OF_ROW = 10
_COST_OF_FAR_ROW = 150
_COST_OF_TILE = 200
_PENALTY_BEYOND_CACHE = 1.6
_WORK_FOR_THREADS = 1 << 17
_ALWAYS_COPIED = 1 << 16
_ROWS_TOGETHER = 4
# More operations than this take seconds to compile, if each is repeated for those rows.
_MOST_REPEATED = 256


class TooSparse(Unsupported):
    """The taps lie so far apart that the box round them is mostly unread."""


class Reach(NamedTuple):
    """Along one axis: the indices from `scale * first + low` to `scale * last + high`, for a tile
    with those first and last cells."""

    scale: int
    low: int
    high: int

    def count(self, cells: Any) -> Any:
        return (cells - 1) * self.scale + (self.high - self.low + 1)

    def through(self, span: Span) -> Reach:
        low, high = span.reach
        return Reach(
            self.scale * span.stride, self.low * span.stride + low, self.high * span.stride + high
        )


@dataclasses.dataclass(eq=False)
class Buffer:
    """Part of an array. It has a plane for each trailing element, and vectors run along its rows.

    `rules` are None if a stage fills it, and it is not a copy. `ring` is the number of rows that it
    keeps along the axis that the stages go down.
    """

    array: int
    dtype: np.dtype
    planes: int
    reaches: dict[int, Reach]
    rules: Extension | None
    ring: int = 0
    start: int = 0
    plane: int = 0
    steps: dict[int, int] = dataclasses.field(default_factory=dict)


class Layout:
    def __init__(self, chain: Chain):
        self.chain, last = chain, chain.stages[-1]
        self.lanes = {
            stage: host.target().vector_bits // (8 * stage.widest_bytes) for stage in chain.stages
        }
        kernels = [(x.kernel, [chain.arrays[i] for i in x.operands]) for x in chain.stages]
        self.axis, merged = direction(kernels, host.target().lanes([]))
        self.channels = math.prod(last.kernel.shape[axis] for axis in merged)
        self.shape = {a: size for a, size in enumerate(last.kernel.shape) if a not in merged}
        self.regions: dict[Stage, dict[int, Reach]] = {}
        self.reads: dict[tuple[Stage, Tap], Buffer] = {}
        self.written: dict[int, Buffer] = {}
        self._find_regions()
        self.down, self.step = self._direction()
        self._size_rings()
        self.busiest = max(self.regions, key=lambda stage: stage.operations)
        self.tile = self._best_tile()
        self.counts = {a: ceil_div(size, self.tile[a]) for a, size in self.shape.items()}
        self.scratch_bytes = self._place(self.tile)
        tiles, lanes = math.prod(self.counts.values()), self.lanes[last]
        tasks = task_count(last.kernel, 16 * self._work(self.tile) * tiles, tiles)
        row, piece = (x[self.axis] * self.channels for x in (self.shape, self.tile))
        self.plan = Schedule(
            lanes, self.axis, merged, self.channels, row, piece, self.counts[self.axis], tasks
        )

    def __str__(self) -> str:
        passes = f"{len(self.regions)} passes over " if len(self.regions) > 1 else ""
        return f"{passes}tiles of {tuple(self.tile.values())}, {self.plan}"

    def buffers_read(self, stage: Stage) -> list[Buffer]:
        return list(dict.fromkeys(self.reads[stage, tap] for tap in stage.taps))

    def _find_regions(self) -> None:
        stages, copies = self.chain.stages, dict[Any, Buffer]()
        made = {array for stage in stages for array in stage.results}
        self.regions[stages[-1]] = dict.fromkeys(self.shape, Reach(1, 0, 0))
        for stage in reversed(stages):
            if stage is not stages[-1]:
                if not (read := [self.written[i] for i in stage.results if i in self.written]):
                    continue
                self.regions[stage] = _union([buffer.reaches for buffer in read])
                for buffer in read:
                    buffer.reaches = self.regions[stage]
            for tap in stage.taps:
                spans = [span for span in tap.spans if span.axis in self.shape]
                reaches = {s.axis: self.regions[stage][s.axis].through(s) for s in spans}
                array = stage.operands[tap.operand]
                aval, rules = self.chain.arrays[array], stage.kernel.extensions[tap.operand]
                planes = math.prod(aval.shape[len(tap.spans) :])
                new = Buffer(array, aval.dtype, planes, reaches, None if array in made else rules)
                key = array, rules, *((axis, reach.scale) for axis, reach in reaches.items())
                buffer = (
                    self.written.setdefault(array, new)
                    if array in made
                    else copies.setdefault(key, new)
                )
                buffer.reaches = _union([buffer.reaches, reaches])
                self.reads[stage, tap] = buffer
        self.regions = {stage: self.regions[stage] for stage in stages if stage in self.regions}
        self.copies = list(copies.values())

    def _direction(self) -> tuple[int, int]:
        """The axis with the widest halo but that of the vectors, or -1, and the rows in a step."""
        regions = [*self.regions.values(), *(copy.reaches for copy in self.copies)]
        halo = lambda a: max(x[a].high - x[a].low for x in regions if a in x)
        axes = [a for a, size in self.shape.items() if a != self.axis and size > 1]
        down = max(axes, key=lambda a: (halo(a), self.shape[a]), default=-1)
        repeated = sum(len(stage.ops) for stage in self.regions if stage.takes_rows_together)
        is_grouped = 0 < repeated <= _MOST_REPEATED
        return down, _ROWS_TOGETHER if is_grouped and self.shape.get(down, 0) >= 8 else 1

    def _size_rings(self) -> None:
        for (stage, tap), buffer in self.reads.items():
            for span in (span for span in tap.spans if span.axis == self.down):
                own, reader = buffer.reaches[self.down], self.regions[stage][self.down]
                oldest = (reader.high - reader.scale + 1) * span.stride + span.reach[0]
                rows = (self.step - 1) * own.scale + own.high - oldest + 1
                buffer.ring = max(buffer.ring, rows, self.step * own.scale)
                # A loop that moves from row to row takes a remainder on each trip.
                if span.size and self.step > 1:
                    buffer.ring = 1 << (buffer.ring - 1).bit_length()

    def _outlives_step(self, buffer: Buffer) -> bool:
        if self.down not in buffer.reaches:
            return self.down >= 0
        return buffer.ring > self.step * buffer.reaches[self.down].scale

    def _best_tile(self) -> dict[int, int]:
        """The best on the way to the whole domain, doubling the side that gains most."""
        lanes = self.lanes[self.chain.stages[-1]]
        unit = lanes // math.gcd(lanes, self.channels)

        def even(axis: int, wanted: int) -> int:
            size = self.shape[axis]
            side = ceil_div(size, ceil_div(size, wanted))
            return min(size, round_up(side, unit)) if axis == self.axis else side

        evened = lambda wanted: {axis: even(axis, side) for axis, side in wanted.items()}
        wanted = {axis: unit if axis == self.axis else 1 for axis in self.shape}
        best = self._cost(evened(wanted)), evened(wanted)
        while growing := [axis for axis, side in wanted.items() if side < self.shape[axis]]:
            options = [wanted | {axis: 2 * wanted[axis]} for axis in reversed(growing)]
            cost, wanted = min(((self._cost(evened(x)), x) for x in options), key=lambda x: x[0])
            if cost < best[0]:
                best = cost, evened(wanted)
        self._check_density(best[1])
        return best[1]

    def _check_density(self, tile: Mapping[int, int]) -> None:
        read = sum(
            math.prod(box_shape(tap)) * math.prod(r.count(tile[a]) for a, r in region.items())
            for stage, region in self.regions.items()
            for taps in stage.kernel.taps
            for tap in taps
        )
        for buffer in self.copies:
            copied = math.prod(reach.count(tile[axis]) for axis, reach in buffer.reaches.items())
            if copied > max(_ALWAYS_COPIED, 2 * read):
                raise TooSparse

    def _cost(self, tile: Mapping[int, int]) -> float:
        tiles = math.prod(ceil_div(size, tile[axis]) for axis, size in self.shape.items())
        cost = float(self._work(tile) * tiles)
        if cost > _WORK_FOR_THREADS:
            cost *= 1 + 1 / tiles
        fits = self._place(tile) <= 0.6 * host.cache_bytes(2)
        return cost if fits else cost * _PENALTY_BEYOND_CACHE

    def _work(self, tile: Mapping[int, int]) -> int:
        work = (
            _COST_OF_TILE + self._rows(dict.fromkeys(tile, Reach(1, 0, 0)), tile) * _COST_OF_FAR_ROW
        )
        for stage, region in self.regions.items():
            vectors = ceil_div(self._row_length(region, tile), self.lanes[stage])
            work += self._rows(region, tile) * (vectors * stage.operations + _COST_OF_ROW)
        for copy in self.copies:
            lines = ceil_div(self._row_length(copy.reaches, tile) * copy.dtype.itemsize, 64)
            work += copy.planes * self._rows(copy.reaches, tile) * (4 * lines + _COST_OF_FAR_ROW)
        return work

    def _rows(self, reaches: Mapping[int, Reach], tile: Mapping[int, int]) -> int:
        return math.prod(r.count(tile[axis]) for axis, r in reaches.items() if axis != self.axis)

    def _row_length(self, reaches: Mapping[int, Reach], tile: Mapping[int, int]) -> int:
        if self.axis not in reaches:
            return 1
        return reaches[self.axis].count(tile[self.axis]) * self.channels

    def _place(self, tile: Mapping[int, int]) -> int:
        """A buffer takes the first gap that it fits in, until its last reader is done."""
        last_readers = {x: stage for stage in self.regions for x in self.buffers_read(stage)}
        taken: dict[Buffer, tuple[int, int]] = {}
        most = 0
        for buffer in filter(self._outlives_step, list(last_readers)):
            buffer.start, most = most, most + self._shaped(buffer, tile)
            del last_readers[buffer]
        kept = most
        for stage in self.regions:
            written = [self.written[i] for i in stage.results if i in self.written]
            used = [*self.buffers_read(stage), *written]
            for buffer in [x for x in used if x in last_readers and x not in taken]:
                size, buffer.start = self._shaped(buffer, tile), kept
                for start, stop in sorted(taken.values()):
                    if buffer.start + size > start:
                        buffer.start = max(buffer.start, stop)
                taken[buffer] = buffer.start, buffer.start + size
                most = max(most, buffer.start + size)
            taken = {x: place for x, place in taken.items() if last_readers[x] is not stage}
        return most

    def _shaped(self, buffer: Buffer, tile: Mapping[int, int]) -> int:
        """Its bytes. Stages work in whole vectors, so a row has room for one more."""
        size, itemsize = 1, buffer.dtype.itemsize
        if self.axis in buffer.reaches:
            spare = max(self.lanes.values()) * buffer.reaches[self.axis].scale
            row = round_up((self._row_length(buffer.reaches, tile) + spare) * itemsize, 64)
            # An odd number of cache lines keeps the rows of a window out of one another's sets.
            size = (row | 64) // itemsize
        for axis, reach in reversed(buffer.reaches.items()):
            if axis != self.axis:
                rows = buffer.ring if axis == self.down else reach.count(tile[axis])
                buffer.steps[axis], size = size, size * rows
        buffer.plane = size
        return round_up(size * buffer.planes * itemsize, 64)


def _union(regions: Sequence[Mapping[int, Reach]]) -> dict[int, Reach]:
    return {
        axis: Reach(
            reach.scale,
            min(region[axis].low for region in regions),
            max(region[axis].high for region in regions),
        )
        for axis, reach in regions[0].items()
    }
