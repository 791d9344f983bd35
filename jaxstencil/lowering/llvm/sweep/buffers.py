"""The buffers of a tile, and where they lie in a thread's scratch memory."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxstencil._base.sizes import round_up
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.scalar.stencil import points_of
from jaxstencil._compiler.scalar.sweep import ScalarSweep
from jaxstencil._ir.kernel import Tap
from jaxstencil._ir.sweep import Sweep
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.sweep.schedule import Schedule

_MOST_STREAMS = 96


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """Cells of an array, for each of some rows, from time `first` of a tile on.

    A row stands for a vector, which begins with that row, unless `lanes` is 1. Times are in the
    order of the columns in memory, which is backwards in a sweep that goes backwards.
    """

    start: int
    dtype: np.dtype
    elements: int
    lanes: int
    rows: range
    first: int
    length: int
    touched: tuple[int, int]  # the least and greatest column that is read

    @property
    def row_size(self) -> int:
        return self.length * self.elements * self.lanes


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """What some taps read of one plane of an operand. `plane` has its offset on other axes."""

    operand: int
    plane: dict[int, int]
    buffer: Buffer
    is_read_inside: bool


class Buffers:
    """`histories` has each result for the tile and the steps just before. `above` has, for those
    that need it, the last rows of the band before. Other taps along the columns have `streams`.
    """

    def __init__(self, sweep: Sweep, scalar: ScalarSweep, plan: Schedule):
        self._sweep, self._plan, self.size = sweep, plan, 0
        taps = list(dict.fromkeys(tap for tap, _ in scalar.taps))
        inside = {point.read for point in points_of(scalar.interior_values)}
        self.near: dict[Any, int] = {}
        groups = collections.defaultdict(list)
        for tap in taps:
            if tap.operand in sweep.feeds and plan.is_near(sweep.offset(tap)):
                self.near[tap] = sweep.feeds[tap.operand]
            elif any(span.axis == plan.column_axis for span in tap.spans):
                plane = [s for s in tap.spans if s.axis not in (plan.row_axis, plan.column_axis)]
                groups[tap.operand, tuple(plane)].append(tap)

        self.streams: dict[Tap, Stream] = {}
        for (operand, spans), group in groups.items():
            array, offsets = scalar.operands[operand], {s.axis: s.start for s in spans}
            for close in self._clusters(group):
                ups, times = zip(*map(self.place, close))
                cell = array.dtype, math.prod(array.shape[len(close[0].spans) :])
                rows = range(min(ups), max(ups) + plan.vectors)
                buffer = self._add(*cell, plan.lanes, rows, (min(times), max(times)), close)
                stream = Stream(operand, offsets, buffer, not inside.isdisjoint(close))
                self.streams |= dict.fromkeys(close, stream)
        if (count := len(set(self.streams.values()))) > _MOST_STREAMS:
            raise Unsupported(f"it reads {count} planes, and the limit is {_MOST_STREAMS}")

        self.histories, self.above = list[Buffer](), dict[int, Buffer]()
        for result, value in enumerate(sweep.kernel.body):
            near = [tap for tap, read in self.near.items() if read == result]
            up, first = map(min, zip((0, 0), *map(self.place, near)))
            cell, rows = (value.aval.dtype, value.aval.size), range(plan.vectors)
            self.histories.append(self._add(*cell, plan.lanes, rows, (first, 0), ()))
            if up:
                self.above[result] = self._add(*cell, 1, range(up, 0), (first, 0), near)
        buffers = [*self.histories, *(stream.buffer for stream in self.streams.values())]
        self.staging = self.size
        self.size += max(x.row_size * x.dtype.itemsize for x in buffers)

    def place(self, tap: Tap) -> tuple[int, int]:
        """How many rows down it reads, and how many steps ahead that row is at that cell."""
        offset = dict(zip((span.axis for span in tap.spans), self._sweep.offset(tap)))
        down = offset.get(self._plan.row_axis, 0)
        return down, offset[self._plan.column_axis] + self._plan.skew * down

    def kept_rows(self, result: int) -> int | None:
        """How many of each band's last rows must reach memory, or None if all must."""
        streamed = (self._sweep.feeds.get(stream.operand) for stream in self.streams.values())
        if result < self._sweep.shown or result in streamed:
            return None
        return len(self.above[result].rows) if result in self.above else 0

    def _clusters(self, taps: Sequence[Tap]) -> Iterator[list[Tap]]:
        for rows in _runs(taps, lambda tap: self.place(tap)[0], self._plan.vectors):
            yield from _runs(rows, lambda tap: self.place(tap)[1], self._plan.steps // 2)

    def _add(
        self,
        dtype: Any,
        elements: int,
        lanes: int,
        rows: range,
        ahead: tuple[int, int],
        taps: Sequence[Tap],
    ) -> Buffer:
        """For reads from `ahead[0]` to `ahead[1]` steps ahead. It is copied in whole vectors."""
        plan, shape = self._plan, self._sweep.kernel.shape
        length = round_up(plan.steps + ahead[1] - ahead[0], host.target().lanes([]))
        spans = [span for tap in taps for span in tap.spans if span.axis == plan.column_axis]
        ends = [0, *(end for span in spans for end in span.touched(shape))]
        first, touched = ahead[1] + plan.steps - length, (min(ends), max(ends))
        buffer = Buffer(self.size, np.dtype(dtype), elements, lanes, rows, first, length, touched)
        self.size += round_up(len(rows) * buffer.row_size * buffer.dtype.itemsize, 64)
        return buffer


def _runs(taps: Sequence[Tap], key: Callable[[Tap], int], gap: int) -> list[list[Tap]]:
    runs: list[list[Tap]] = []
    for tap in sorted(taps, key=key):
        if not runs or key(tap) - key(runs[-1][-1]) > gap:
            runs.append([])
        runs[-1].append(tap)
    return runs
