"""One tile of a band: its buffers are filled, its steps run, and its results are stored."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jaxstencil._base.sizes import ceil_div
from jaxstencil._compiler.scalar.sweep import ScalarSweep
from jaxstencil._ir.program import in_order
from jaxstencil.lowering.llvm.builder import Code, Int
from jaxstencil.lowering.llvm.host import CACHE_LINE
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.sweep.buffers import Buffer, Buffers
from jaxstencil.lowering.llvm.sweep.rows import Array, Band, Rows

# A larger body gains little from a second version without the tests of position.
_MOST_EMITTED_TWICE = 400


@dataclasses.dataclass(frozen=True)
class Tile:
    """The steps from `time` on. `operands` are numbered as taps number them."""

    band: Band
    scalar: ScalarSweep
    buffers: Buffers
    operands: Sequence[Array]
    results: Sequence[Array]
    scratch: Memory
    time: Int

    @property
    def code(self) -> Code:
        return self.scratch.code

    def at(self, buffer: Buffer, row: Any, step: Any, element: int = 0) -> Memory:
        """`step` counts from the tile's start."""
        slot = step - buffer.first
        slot = buffer.length - 1 - slot if self._is_backwards else slot
        return self._row(buffer, row) + (slot * buffer.elements + element) * buffer.lanes

    def forget(self) -> None:
        """Before a band's first step, its rows are outside the domain."""
        for history in self.buffers.histories:
            for row in history.rows if history.first else ():
                self.code.zero_bytes(*self._run(history, row, history.first, -history.first))

    def is_interior(self) -> Int | None:
        """Whether every cell is in the domain and passes every test. None if that is not asked."""
        plan = self.band.plan
        if len(in_order(self.scalar.values)) * plan.vectors > _MOST_EMITTED_TWICE:
            return None
        cells = (
            self.band.cell(0, self.time + plan.steps - 1),
            self.band.cell(plan.rows - 1, self.time),
        )
        tests = [
            (cell[axis] >= low) & (cell[axis] < high)
            for cell in cells
            for axis, (low, high) in enumerate(self.scalar.interior)
        ]
        return functools.reduce(Int.__and__, tests)

    def fill(self, is_interior: Int | None) -> None:
        code = self.code
        for stream in dict.fromkeys(self.buffers.streams.values()):
            buffer, stop = stream.buffer, code.int(stream.buffer.rows.stop)
            if is_interior is not None and not stream.is_read_inside:
                stop = stop.where(~is_interior, buffer.rows.start)
            with code.loop(buffer.rows.start, stop) as row:
                rows = self._rows(self.operands[stream.operand], stream.plane, buffer, row)
                rows.read(self._row(buffer, row), buffer.touched)
        for result, buffer in self.buffers.above.items():
            with code.loop(buffer.rows.start, 0) as row:
                rows = self._rows(self._last_rows(result), {}, buffer, row)
                rows.read_first(self._row(buffer, row), buffer.touched)

    def drain(self) -> None:
        code, plan = self.code, self.band.plan
        for result, history in enumerate(self.buffers.histories):
            if (kept := self.buffers.kept_rows(result)) is None:
                with code.loop(0, plan.vectors) as v:
                    rows = Rows(self.band, self.results[result], {}, v, self.time, plan.steps)
                    rows.write(self._lowest(history, v, 0, plan.steps))
            else:
                for row in range(plan.rows - kept, plan.rows):
                    self._store_row(result, row, row - plan.rows + kept)
            for row in history.rows if history.first else ():
                target, size = self._run(history, row, history.first, -history.first)
                source, _ = self._run(history, row, plan.steps + history.first, -history.first)
                code.copy_bytes(target, source, size)

    def following(self) -> list[tuple[Array, Memory]]:
        """Where the next tile begins in each array that it moves. It may be in the next band."""
        band, plan, buffers = self.band, self.band.plan, self.buffers
        streams = [x for x in dict.fromkeys(buffers.streams.values()) if x.is_read_inside]
        planes = [(self.operands[stream.operand], stream.plane) for stream in streams]
        planes += [(x, {}) for i, x in enumerate(self.results) if buffers.kept_rows(i) is None]
        time, last = self.time + plan.steps, list(plan.counts)[-1]
        is_in_band = time < plan.tiles * plan.steps
        further = band.corner[last] + (plan.rows if last == plan.row_axis else 1)
        corner = band.corner | {last: band.corner[last].where(is_in_band, further)}
        band, time = dataclasses.replace(band, corner=corner), time.where(is_in_band, 0)
        return [
            (array, Rows(band, array, plane, self.code.int(0), time, plan.steps).address())
            for array, plane in planes
            if plan.rows > 1 and plan.row_axis in array.sizes
        ]

    def prefetch(self, following: Sequence[tuple[Array, Memory]], step: Int) -> None:
        """Ask for one step's share of the next tile, so that memory works while the steps wait."""
        plan = self.band.plan
        for array, start in following:
            line = CACHE_LINE // start.dtype.itemsize
            share = plan.rows * array.strides[plan.column_axis]
            for k in range(ceil_div(share, line)):
                index = (step * share + k * line) // line
                row, column = index & (plan.rows - 1), index // plan.rows
                (start + row * self.band.row_stride(array) + column * line).prefetch()

    @property
    def _is_backwards(self) -> bool:
        return self.band.sign(self.band.plan.column_axis) < 0

    def _row(self, buffer: Buffer, row: Any) -> Memory:
        memory = (self.scratch + buffer.start).viewed_as(buffer.dtype)
        return memory + (row - buffer.rows.start) * buffer.row_size

    def _lowest(self, buffer: Buffer, row: Any, step: int, count: int) -> Memory:
        """Where `count` steps begin in memory."""
        return self.at(buffer, row, step + (count - 1) * self._is_backwards)

    def _run(self, buffer: Buffer, row: int, step: int, count: int) -> tuple[Any, int]:
        size = count * buffer.elements * buffer.lanes * buffer.dtype.itemsize
        return self._lowest(buffer, row, step, count).pointer, size

    def _rows(self, array: Array, plane: dict[int, int], buffer: Buffer, row: Int) -> Rows:
        return Rows(self.band, array, plane, row, self.time + buffer.first, buffer.length)

    def _last_rows(self, result: int) -> Array:
        """A result, as the band after sees it. The array may hold only each band's last rows."""
        array, kept = self.results[result], self.buffers.kept_rows(result)
        if kept is None:
            return array
        axis, plan = self.band.plan.row_axis, self.band.plan
        first, stride = self.band.corner[axis], array.strides[axis]
        sign, size = self.band.sign(axis), self.band.sweep.kernel.shape[axis]
        shift = first // plan.rows * kept - sign * self.band.index(axis, first)
        return dataclasses.replace(
            array,
            memory=array.memory + shift * stride,
            sizes=array.sizes | {axis: size},
            strides=array.strides | {axis: sign * stride},
        )

    def _store_row(self, result: int, row: int, place: int) -> None:
        """Into row `place` of those that the band keeps."""
        code, plan, history = self.code, self.band.plan, self.buffers.histories[result]
        array, (lane, vector) = self.results[result], divmod(row, plan.vectors)
        kept = self.band.corner[plan.row_axis] // plan.rows * self.buffers.above[result].rows.start
        start = row * plan.skew - self.time
        stop = (start + array.sizes[plan.column_axis]).min(plan.steps)
        with code.loop(start.max(0), stop) as step:
            cell = self.band.cell(row, self.time + step) | {plan.row_axis: place - kept}
            target = array.memory + sum(cell[a] * stride for a, stride in array.strides.items())
            for k in range(history.elements):
                (target + k).store_scalar((self.at(history, vector, step, k) + lane).load_scalar())
