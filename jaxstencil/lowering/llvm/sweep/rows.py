"""Copies between the skewed rows of a band in an array, and the vectors in a buffer."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from jaxstencil._ir.sweep import Sweep
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.boundary import Line, both, has_source, source_index
from jaxstencil.lowering.llvm.builder import Code, Int
from jaxstencil.lowering.llvm.memory import Memory, call_as_function
from jaxstencil.lowering.llvm.sweep.schedule import Schedule
from jaxstencil.lowering.llvm.transpose import transposed

_ANYWHERE = (-(2**62), 2**62)


@dataclasses.dataclass(frozen=True)
class Array:
    """Its size, stride and boundary rules along each axis of the domain that it has."""

    memory: Memory
    sizes: dict[int, int]
    strides: dict[int, int]
    rules: dict[int, tuple[str, str]]

    def offset(self, cell: Mapping[int, Int]) -> tuple[Any, Int | None]:
        """Where the rules lead from these indices, and whether to a cell (None: always)."""
        offset: Any = 0
        present = None
        for axis in cell.keys() & self.sizes.keys():
            side = cell[axis], self.sizes[axis], self.rules[axis]
            offset += source_index(*side) * self.strides[axis]
            present = both(present, has_source(*side, _ANYWHERE))
        return offset, present


@dataclasses.dataclass(frozen=True)
class Band:
    """`corner` counts cells in the direction of travel, on every axis but that of the columns."""

    sweep: Sweep
    plan: Schedule
    corner: dict[int, Int]
    staging: Memory

    def sign(self, axis: int) -> int:
        return -1 if self.sweep.reverse[axis] else 1

    def index(self, axis: int, travelled: Any) -> Any:
        last = self.sweep.kernel.shape[axis] - 1
        return last - travelled if self.sweep.reverse[axis] else travelled

    def cell(self, row: Any, time: Any) -> dict[int, Any]:
        """The indices of the cell that one of its rows is at, at that time."""
        plan = self.plan
        travelled = self.corner | {
            plan.row_axis: self.corner[plan.row_axis] + row,
            plan.column_axis: time - row * plan.skew,
        }
        return {axis: self.index(axis, x) for axis, x in travelled.items()}

    def row_stride(self, array: Array) -> int:
        """From one row's cell to the next's, at the same time."""
        down, along = (
            self.sign(axis) * array.strides.get(axis, 0)
            for axis in (self.plan.row_axis, self.plan.column_axis)
        )
        return down - self.plan.skew * along


@dataclasses.dataclass(frozen=True)
class Rows:
    """The vector that begins with `row`, for `length` steps from `time`, in a plane of an array.

    Where that is all inside the array, it is transposed straight from or to it. Otherwise the rows
    go through the staging area, one at a time and with masks.
    """

    band: Band
    array: Array
    plane: Mapping[int, int]
    row: Int
    time: Int
    length: int

    def read(self, buffer: Memory, reach: int) -> None:
        """No cell is more than `reach` columns outside the domain."""
        code, lanes = buffer.code, self.band.plan.lanes
        is_inside = self._is_inside()
        with code.when(~is_inside), code.loop(0, lanes) as lane:
            self.read_row(lane, self._staged(lane), reach)
        move = functools.partial(_to_vectors, lanes, self._size)
        call_as_function(code, move, *self._source(is_inside), buffer)

    def read_row(self, lane: Int | int, target: Memory, reach: int) -> None:
        code, array, column = target.code, self.array, self.band.plan.column_axis
        cell = self._lowest(lane)
        first, (offset, present) = cell.pop(column) * self._elements, array.offset(cell)
        touched = -reach, self.band.sweep.kernel.shape[column] + reach
        rules = array.rules[column]
        line = Line(array.memory + offset, array.sizes[column], rules, touched, self._elements)
        every = code.lanes_between(None, self._width, self._width)
        with code.loop(0, self._size, self._width) as k:
            (target + k).store(
                line.load(first + k, self._width, every if present is None else every & present)
            )

    def write(self, buffer: Memory) -> None:
        code, lanes, column = buffer.code, self.band.plan.lanes, self.band.plan.column_axis
        is_inside = self._is_inside()
        move = functools.partial(_to_rows, lanes, self._size)
        call_as_function(code, move, *self._source(is_inside), buffer)
        with code.when(~is_inside), code.loop(0, lanes) as lane:
            cell = self._lowest(lane)
            first, (offset, present) = cell.pop(column) * self._elements, self.array.offset(cell)
            assert present is not None
            end = self.array.sizes[column] * self._elements
            with code.when(present), code.loop(0, self._size, self._width) as k:
                mask = code.lanes_between(0 - first - k, end - first - k, self._width)
                value = (self._staged(lane) + k).load(self._width)
                (self.array.memory + offset + first + k).store(value, mask)

    def address(self) -> Memory:
        """Of the first row's lowest cell, wherever that is."""
        cell, array = self._lowest(0), self.array
        return array.memory + sum(cell[axis] * stride for axis, stride in array.strides.items())

    @property
    def _elements(self) -> int:
        return self.array.strides[self.band.plan.column_axis]

    @property
    def _width(self) -> int:
        return host.target().lanes([self.array.memory.dtype])

    @property
    def _size(self) -> int:
        return self.length * self._elements

    def _lowest(self, lane: Int | int) -> dict[int, Int]:
        band, plan = self.band, self.band.plan
        time = self.time + (self.length - 1) * (band.sign(plan.column_axis) < 0)
        cell = band.cell(self.row + lane * plan.vectors, time)
        return {axis: index + self.plane.get(axis, 0) for axis, index in cell.items()}

    def _is_inside(self) -> Int:
        plan, tests = self.band.plan, []
        for cell in self._lowest(0), self._lowest(plan.lanes - 1):
            for axis, size in self.array.sizes.items():
                room = size - self.length if axis == plan.column_axis else size - 1
                tests += [cell[axis] >= 0, cell[axis] <= room]
        return functools.reduce(Int.__and__, tests)

    def _staged(self, lane: Int | int) -> Memory:
        return self.band.staging.viewed_as(self.array.memory.dtype) + lane * self._size

    def _source(self, is_inside: Int) -> tuple[Memory, Int]:
        """The first row and the step to the next, in the array or else in the staging area."""
        code, staged = is_inside.code, self._staged(0)
        pointer = code.select(is_inside.value, self.address().pointer, staged.pointer)
        stride = code.int(self.band.plan.vectors * self.band.row_stride(self.array))
        return Memory(code, pointer, staged.dtype), stride.where(is_inside, self._size)


def _to_vectors(lanes: int, size: int, code: Code, rows: Memory, stride: Int, out: Memory) -> None:
    width = lanes if lanes > 1 else host.target().lanes([rows.dtype])
    with code.loop(0, size, width) as k:
        square = [(rows + stride * lane + k).load(width) for lane in range(lanes)]
        for i, vector in enumerate(transposed(code, square)):
            (out + (k + i) * lanes).store(vector)


def _to_rows(lanes: int, size: int, code: Code, rows: Memory, stride: Int, held: Memory) -> None:
    width = lanes if lanes > 1 else host.target().lanes([rows.dtype])
    with code.loop(0, size, width) as k:
        square = [(held + (k + i) * lanes).load(width) for i in range(lanes)]
        for lane, vector in enumerate(transposed(code, square)):
            (rows + stride * lane + k).store(vector)
