"""Computes one slice of the fields of one stage."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llvmlite import ir

from jaxstencil._base.sizes import round_up
from jaxstencil._compiler.pipeline.versions import Version
from jaxstencil._ir.pipeline import Below, Cell, Coordinate, Field, cells_read, nodes_of
from jaxstencil._ir.program import Node
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.builder import I32, Int
from jaxstencil.lowering.llvm.emit import check_size, emit
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.wavefront.layout import Geometry
from jaxstencil.lowering.llvm.wavefront.tile import Box, Tile

# Past this many operations, a version must save a good share of them to be worth compiling.
_FEW_OPERATIONS, _LEAST_SAVING = 100, 0.2


class Stage:
    """Its code has up to three versions: for the `inside`, for the `row_ends`, and `anywhere`."""

    def __init__(self, geometry: Geometry, fields: list[Field]):
        self.fields, program, box = fields, geometry.pipeline.program, fields[0].box
        self.anywhere = Version(nodes_of(fields), {})
        self.row_ends = self.anywhere.settled(program, box, range(geometry.last))
        self.inside = self.row_ends.settled(program, box, [geometry.last])
        if not _is_worth_compiling(self.inside, self.anywhere):
            self.inside = self.anywhere
        if geometry.last not in self.inside.ranges or not _is_worth_compiling(
            self.row_ends, self.anywhere
        ):
            self.row_ends = self.anywhere
        self.operations = check_size(self.inside.nodes)

    @property
    def nodes(self) -> list[Node]:
        return [*self.anywhere.nodes, *self.row_ends.nodes, *self.inside.nodes]

    def emit(
        self,
        tile: Tile,
        level: Int,
        where: Mapping[int, Int],
        region: Box,
        known: Mapping[Node, Callable[[], Any]],
        before_row: Callable[[Mapping[int, Int]], Callable[[Int], None]],
    ) -> list[Memory]:
        """`where` has the slice's index on each axis before its own. Returns the slices made."""
        code, geometry = tile.code, tile.layout.geometry
        lanes, last, stream = geometry.lanes, geometry.last, geometry.stream
        row = None if stream is None else where[stream]
        targets = [tile.slice_at(field, level, row) for field in self.fields]
        slices = {}
        for cell in cells_read(self.anywhere.nodes):
            field, offset = cell.field, 0 if stream is None else cell.offsets[stream]
            if (field, offset) not in slices:
                read = None if row is None else row + offset
                slices[field, offset] = tile.slice_at(field.home, level - field.delay, read)
        start, stop = region[last][0] & -lanes, region[last][1]

        with tile.rows(region, where) as index:
            before_vector = before_row(index)

            def vectors(version: Version, first: Int, end: Int) -> None:
                with code.loop(first, end, lanes) as x:
                    before_vector(x)
                    reader = _Reader(tile, slices, {**index, last: x})
                    store = lambda i, value: (targets[i] + reader.place).store(value)
                    emit(code, lanes, version.nodes, reader.read, known=known, consume=store)

            self._row(tile, index, vectors, start, stop)
        return targets

    def _row(
        self, tile: Tile, index: Mapping[int, Int], vectors: Any, start: Int, stop: Int
    ) -> None:
        code, last = tile.code, tile.layout.geometry.last
        if self.inside is self.anywhere:
            return vectors(self.anywhere, start, stop)
        low, high = self._inner_vectors(tile, start, stop)
        with contextlib.ExitStack() as inner_rows:
            is_inner = self._is_inner_row(tile, index)
            if (
                is_inner is not None
                and self.row_ends is self.anywhere
                and last in self.inside.ranges
            ):
                high = high.where(is_inner, low)  # The ends then take the whole of an outer row.
            elif is_inner is not None:
                inner, outer = inner_rows.enter_context(code.if_else(is_inner.value))
                with outer:
                    vectors(self.anywhere, start, stop)
                inner_rows.enter_context(inner)
            if last not in self.inside.ranges:
                return vectors(self.inside, start, stop)
            if self.operations < _FEW_OPERATIONS:
                # With a loop of its own for each end, LLVM often knows which lanes are outside.
                vectors(self.row_ends, start, low)
                vectors(self.inside, low, high)
                return vectors(self.row_ends, high, stop)
            vectors(self.inside, low, high)
            with code.loop(0, 2) as side:
                is_low = side.equals(0)
                vectors(self.row_ends, start.where(is_low, high), low.where(is_low, stop))

    def _is_inner_row(self, tile: Tile, index: Mapping[int, Int]) -> Int | None:
        def is_in(axis: int, ranges: Sequence[tuple[int, int]]) -> Int:
            place = tile.in_grid(axis, index[axis])
            return functools.reduce(operator.or_, ((place >= a) & (place < b) for a, b in ranges))

        tests = [is_in(axis, x) for axis, x in self.inside.ranges.items() if axis in index]
        return functools.reduce(operator.and_, tests) if tests else None

    def _inner_vectors(self, tile: Tile, start: Int, stop: Int) -> tuple[Int, Int]:
        """The part of a row that whole vectors of the inside cover. It may be empty."""
        lanes, last = tile.layout.geometry.lanes, tile.layout.geometry.last
        first, limit = self.fields[0].box[last]
        low, high = self.inside.ranges.get(last, [(first, limit)])[0]
        if not tile.layout.is_periodic(last):
            # Lanes that are outside the stage's box hold nothing that is used.
            low = low // lanes * lanes if low == first else low
            high = round_up(high, lanes) if high == limit else high
        stop = (stop + (lanes - 1)) & -lanes
        begin = start.max(round_up(low, lanes)).min(stop).max(start)
        return begin, stop.min(high // lanes * lanes).max(begin)


def _is_worth_compiling(special: Version, general: Version) -> bool:
    ours, theirs = check_size(special.nodes), check_size(general.nodes)
    return ours < theirs and (ours < 2 * _FEW_OPERATIONS or ours < (1 - _LEAST_SAVING) * theirs)


class _Reader:
    """The inputs of one vector, which starts at `cell`, and so at `place` in each slice."""

    def __init__(self, tile: Tile, slices: Mapping[Any, Memory], cell: Mapping[int, Int]):
        self.tile, self.slices, self.cell = tile, slices, cell
        self.geometry, self.code = tile.layout.geometry, tile.code
        self.place = tile.place(cell)
        self._loaded: dict[Any, Any] = {}
        self._starts: dict[Any, Memory] = {}
        self._coordinates: dict[int, Int] = {}

    def read(self, node: Node) -> Any:
        label = node.params["label"]
        if isinstance(label, Cell):
            return self._neighbour(label)
        assert isinstance(label, (Below, Coordinate))
        found = self._coordinate(label.axis)
        found = found < label.bound if isinstance(label, Below) else found
        is_along = label.axis == self.geometry.last
        return found.value if is_along else self.code.splat(found.value, self.geometry.lanes)

    def _neighbour(self, cell: Cell) -> Any:
        lanes, along = self.geometry.lanes, cell.offsets[-1]
        shift = along % lanes
        # A 512-bit load that is not aligned always takes two cache lines, and a shift takes none.
        if not shift or host.target().vector_bits < 512:
            return self._load(cell, along)
        pair = self._load(cell, along - shift), self._load(cell, along - shift + lanes)
        return self.code.shuffle(*pair, range(shift, shift + lanes))

    def _load(self, cell: Cell, along: int) -> Any:
        offsets, stream = (*cell.offsets[:-1], along), self.geometry.stream
        if (cell.field, offsets) not in self._loaded:
            if (key := (cell.field, 0 if stream is None else offsets[stream])) not in self._starts:
                self._starts[key] = self.slices[key] + self.place
            memory = self.tile.at(self._starts[key], dict(enumerate(offsets)))
            self._loaded[cell.field, offsets] = memory.load(self.geometry.lanes)
        return self._loaded[cell.field, offsets]

    def _coordinate(self, axis: int) -> Int:
        """As int32: a vector along the last axis, and otherwise a scalar."""
        code, lanes = self.code, self.geometry.lanes
        if axis not in self._coordinates:
            place = Int(code, code.trunc(self.tile.in_grid(axis, self.cell[axis]).value, I32))
            if axis == self.geometry.last:
                place += Int(code, ir.VectorType(I32, lanes)(list(range(lanes))))
                if self.tile.layout.is_periodic(axis):
                    size = self.geometry.shape[axis]
                    place = (
                        place % size if size < lanes else place.where(place < size, place - size)
                    )
            self._coordinates[axis] = place
        return self._coordinates[axis]
