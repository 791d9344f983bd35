"""The steps of a tile, in each of which every row computes one cell."""

from __future__ import annotations

import functools
from typing import Any

from llvmlite import ir

from jaxstencil._compiler.scalar.stencil import points_of
from jaxstencil._compiler.scalar.sweep import PRESENT
from jaxstencil._ir.kernel import Point, Position, Tap, Within
from jaxstencil._ir.program import Node
from jaxstencil.lowering.llvm.builder import I32, I64, Int
from jaxstencil.lowering.llvm.emit import emit_together
from jaxstencil.lowering.llvm.sweep.tile import Tile


class Steps:
    """In the `interior`, every lane has a cell and every test of its position is true."""

    def __init__(self, tile: Tile, *, interior: bool):
        self.tile, self.plan, self.code = tile, tile.band.plan, tile.code
        self.interior, self.vectors = interior, range(self.plan.vectors)
        self.outputs = tile.scalar.interior_values if interior else tile.scalar.values
        largest = max(tile.band.sweep.kernel.largest_index, self.plan.tiles * self.plan.steps)
        self.index_type = I32 if largest < 2**29 else I64

    def emit(self) -> None:
        tile, code, plan = self.tile, self.code, self.plan
        rows = [code.lane_numbers(plan.lanes) * plan.vectors + v for v in self.vectors]
        times = Int(code, code.splat(tile.time.value, plan.lanes))
        cells = [tile.band.cell(row, times) for row in rows]
        self.starts = [{a: self._narrow(x) for a, x in cell.items()} for cell in cells]
        moving = tile.buffers.near.keys() | tile.buffers.streams.keys()
        self.fixed = {
            (point, v): self._along_no_column(point, cells[v])
            for point in points_of(self.outputs)
            if isinstance(point.read, Tap) and point.read not in moving
            for v in self.vectors
        }
        # What the next step waits for stays in registers.
        histories = tile.buffers.histories
        self.latest = {
            (result, k, v): code.variable(tile.at(histories[result], v, -1, k).load(plan.lanes))
            for result, k in tile.scalar.places
            if histories[result].first
            for v in self.vectors
        }
        following = tile.following()
        with code.loop(0, plan.steps) as step:
            tile.prefetch(following, step)
            self._step(step)

    def _step(self, step: Int) -> None:
        tile, lanes = self.tile, self.plan.lanes
        loads = [functools.partial(self._load, step, v) for v in self.vectors]
        address = lambda point: tile.operands[point.read.operand].memory
        values = emit_together(self.code, lanes, self.outputs, loads, address=address)
        for (result, element), vectors in zip(tile.scalar.places, values):
            for v, value in enumerate(vectors):
                if (latest := self.latest.get((result, element, v))) is not None:
                    value = self.code.select(self._present(step, v), value, value.type(None))
                    latest.set(value)
                tile.at(tile.buffers.histories[result], v, step, element).store(value)

    def _load(self, step: Int, v: int, node: Node) -> Any:
        point, buffers = node.params["label"], self.tile.buffers
        if point is PRESENT:
            return self._present(step, v)
        if isinstance(read := point.read, Position | Within):
            index = self._index(read.spans[0].axis, step, v) + read.spans[0].start
            if isinstance(read, Position):
                return self.code.trunc(index.value, ir.VectorType(I32, self.plan.lanes))
            return ((index >= read.low) & (index < read.high)).value
        if (point, v) in self.fixed:
            return self.fixed[point, v]
        down, ahead = buffers.place(read)
        if read in buffers.near:
            return self._recent(buffers.near[read], point.element, v + down, step, ahead)
        place = self.tile.at(buffers.streams[read].buffer, v + down, step + ahead, point.element)
        return place.load(self.plan.lanes)

    def _recent(self, result: int, element: int, row: int, step: Int, ahead: int) -> Any:
        """A vector that begins above the band is one of the band's own, moved up some lanes."""
        tile, code, lanes = self.tile, self.code, self.plan.lanes
        moved, v = -(row // self.plan.vectors), row % self.plan.vectors
        if ahead == -1:
            value = self.latest[result, element, v].get()
        else:
            value = tile.at(tile.buffers.histories[result], v, step + ahead, element).load(lanes)
        if moved:
            value = code.shuffle(value, value, [max(k - moved, 0) for k in range(lanes)])
        for lane in range(min(moved, lanes)):
            above = tile.buffers.above[result], row + lane * self.plan.vectors
            single = tile.at(*above, step + ahead, element).load(lanes, step=0)
            value = code.shuffle(value, single, [k + lanes * (k == lane) for k in range(lanes)])
        return value

    def _along_no_column(self, point: Point, cell: dict[int, Int]) -> Any:
        assert isinstance(point.read, Tap)
        array, lanes = self.tile.operands[point.read.operand], self.plan.lanes
        if not point.read.spans:
            return (array.memory + point.element).load(lanes, step=0)
        offset, present = array.offset({s.axis: cell[s.axis] + s.start for s in point.read.spans})
        return array.memory.gather(
            self.code.lane_numbers(lanes) * 0 + offset + point.element, present
        )

    def _present(self, step: Int, v: int) -> Any:
        if self.interior:
            return self.code.constant(True, bool, self.plan.lanes)
        shape, axes = self.tile.band.sweep.kernel.shape, (self.plan.row_axis, self.plan.column_axis)
        down, along = (
            (index >= 0) & (index < shape[axis])
            for axis in axes
            for index in [self._index(axis, step, v)]
        )
        return (down & along).value

    def _index(self, axis: int, step: Int, v: int) -> Int:
        if axis != self.plan.column_axis:
            return self.starts[v][axis]
        return self.starts[v][axis] + self._narrow(step * self.tile.band.sign(axis))

    def _narrow(self, index: Int) -> Int:
        code, lanes = self.code, self.plan.lanes
        if isinstance(index.value.type, ir.VectorType):
            return Int(code, code.trunc(index.value, ir.VectorType(self.index_type, lanes)))
        return Int(code, code.splat(code.trunc(index.value, self.index_type), lanes))
