"""Copies between the skewed rows of a band in an array, and the vectors in a buffer."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

from jaxstencil._ir.sweep import Sweep
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.boundary import has_source, source_index
from jaxstencil.lowering.llvm.builder import I1, Code, Int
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

    def offset(self, cell: Mapping[int, Int]) -> tuple[Any, Int]:
        """Where the rules lead from these indices, and whether to a cell and not a zero."""
        offset: Any = 0
        present = Int(self.memory.code, I1(1))
        for axis in sorted(cell.keys() & self.sizes.keys()):
            side = cell[axis], self.sizes[axis], self.rules[axis]
            offset += source_index(*side) * self.strides[axis]
            if (exists := has_source(*side, _ANYWHERE)) is not None:
                present &= exists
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

    It is transposed straight from or to the array if that is safe, and otherwise goes through the
    staging area. A read may run on into the next row, since the cells that matter are mended after.
    """

    band: Band
    array: Array
    plane: Mapping[int, int]
    row: Int
    time: Int
    length: int

    def read(self, buffer: Memory, touched: tuple[int, int]) -> None:
        """Only the columns in `touched`, the least and the greatest, need their right values."""
        code, lanes = buffer.code, self.band.plan.lanes
        room = math.prod(self.array.sizes.values()) * self._elements - self._size
        is_direct = self._has_rows()
        for offset in self._offset(0), self._offset(lanes - 1):
            is_direct &= (offset >= 0) & (offset <= room)
        with code.when(~is_direct), code.loop(0, lanes) as lane:
            self._copy_row(lane, self._staged(lane))
        move = functools.partial(_to_vectors, lanes, self._size)
        call_as_function(code, move, *self._source(is_direct), buffer)
        with code.when(~self._has_columns()), code.loop(0, lanes) as lane:
            self._extend_row(lane, buffer + lane, lanes, touched)

    def read_first(self, target: Memory, touched: tuple[int, int]) -> None:
        """The first row alone."""
        self._copy_row(0, target)
        self._extend_row(0, target, 1, touched)

    def write(self, buffer: Memory) -> None:
        code, lanes = buffer.code, self.band.plan.lanes
        is_direct = self._has_rows() & self._has_columns()
        move = functools.partial(_to_rows, lanes, self._size)
        call_as_function(code, move, *self._source(is_direct), buffer)
        with code.when(~is_direct), code.loop(0, lanes) as lane:
            row, first, present = self._row(lane)
            with code.when(present):
                code.copy_bytes(*self._overlap(row, first, self._staged(lane)))

    def address(self) -> Memory:
        """Of the first row's lowest cell, wherever that is."""
        return self.array.memory + self._offset(0)

    @property
    def _elements(self) -> int:
        return self.array.strides[self.band.plan.column_axis]

    @property
    def _size(self) -> int:
        return self.length * self._elements

    @property
    def _width(self) -> int:
        return self.array.sizes[self.band.plan.column_axis]

    def _lowest(self, lane: Int | int) -> dict[int, Int]:
        band, plan = self.band, self.band.plan
        time = self.time + (self.length - 1) * (band.sign(plan.column_axis) < 0)
        cell = band.cell(self.row + lane * plan.vectors, time)
        return {axis: index + self.plane.get(axis, 0) for axis, index in cell.items()}

    def _offset(self, lane: int) -> Any:
        cell = self._lowest(lane)
        return sum(cell[axis] * stride for axis, stride in self.array.strides.items())

    def _has_rows(self) -> Int:
        sizes = self.array.sizes.items()
        return self._within({a: n - 1 for a, n in sizes if a != self.band.plan.column_axis})

    def _has_columns(self) -> Int:
        return self._within({self.band.plan.column_axis: self._width - self.length})

    def _within(self, greatest: Mapping[int, int]) -> Int:
        result = Int(self.row.code, I1(1))
        for cell in self._lowest(0), self._lowest(self.band.plan.lanes - 1):
            for axis, most in greatest.items():
                result &= (cell[axis] >= 0) & (cell[axis] <= most)
        return result

    def _row(self, lane: Int | int) -> tuple[Memory, Int, Int]:
        """Where a lane's row begins, its lowest column, and whether there is such a row."""
        cell = self._lowest(lane)
        first = cell.pop(self.band.plan.column_axis)
        offset, present = self.array.offset(cell)
        return self.array.memory + offset, first, present

    def _overlap(self, row: Memory, first: Int, copy: Memory) -> tuple[Any, Any, Int]:
        """Where the columns that exist begin in a row and in its copy, and their size in bytes."""
        start, stop = ((end - first).max(0).min(self.length) for end in (0, self._width))
        here, there = row + (first + start) * self._elements, copy + start * self._elements
        return here.pointer, there.pointer, (stop - start) * self._elements * row.dtype.itemsize

    def _copy_row(self, lane: Int | int, target: Memory) -> None:
        code, (row, first, present) = target.code, self._row(lane)
        with code.when(present):
            source, copy, size = self._overlap(row, first, target)
            code.copy_bytes(copy, source, size)
        with code.when(~present):
            code.zero_bytes(target.pointer, self._size * target.dtype.itemsize)

    def _extend_row(
        self, lane: Int | int, target: Memory, step: int, touched: tuple[int, int]
    ) -> None:
        code, (row, first, present) = target.code, self._row(lane)
        outside = (touched[0], 0), (self._width, touched[1] + 1)
        for rule, (low, high) in zip(self.array.rules[self.band.plan.column_axis], outside):
            if low >= high:
                continue
            start, stop = (low - first).max(0), (high - first).min(self.length)
            with code.when(present), code.loop(start, stop) as k:
                source = row + source_index(first + k, self._width, (rule, rule)) * self._elements
                for element in range(self._elements):
                    value = (source + element).load_scalar()
                    place = target + (k * self._elements + element) * step
                    place.store_scalar(value.type(None) if rule == "zero" else value)

    def _staged(self, lane: Int | int) -> Memory:
        return self.band.staging.viewed_as(self.array.memory.dtype) + lane * self._size

    def _source(self, is_direct: Int) -> tuple[Memory, Int]:
        """The first row and the step to the next, in the array or else in the staging area."""
        code, staged = is_direct.code, self._staged(0)
        pointer = code.select(is_direct.value, self.address().pointer, staged.pointer)
        stride = code.int(self.band.plan.vectors * self.band.row_stride(self.array))
        return Memory(code, pointer, staged.dtype), stride.where(is_direct, self._size)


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
