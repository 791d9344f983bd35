"""Computes one slice of the fields of one stage."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llvmlite import ir

from jaxstencil._base.sizes import round_up
from jaxstencil._compiler.pipeline.versions import Version
from jaxstencil._ir.pipeline import (
    Below,
    Cell,
    Coordinate,
    Field,
    Parameter,
    Pipeline,
    cells_read,
    nodes_of,
)
from jaxstencil._ir.program import BOOL, Node, in_order
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.builder import I32, Code, Int, scalar_type
from jaxstencil.lowering.llvm.emit import check_size, emit
from jaxstencil.lowering.llvm.invariants import Invariants
from jaxstencil.lowering.llvm.memory import Memory, call_as_function
from jaxstencil.lowering.llvm.wavefront.tile import Box, Tile

# Past this many operations, a version must save a good share of them to be worth compiling.
_FEW_OPERATIONS, _LEAST_SAVING = 100, 0.2

# Emits what precedes the row at an index, and gives what to emit before each of its vectors.
BeforeRow = Callable[[Mapping[int, Int]], Callable[[Int], None]]


class Stage:
    """Its code has up to three versions: for the `inside`, for the `row_ends`, and `anywhere`."""

    def __init__(self, pipeline: Pipeline, fields: list[Field]):
        self.fields, program, box = fields, pipeline.program, fields[0].box
        last = len(box) - 1
        self.anywhere = Version(nodes_of(fields), {})
        self.row_ends = self.anywhere.settled(program, box, range(last))
        self.inside = self.row_ends.settled(program, box, [last])
        if not _is_worth_compiling(self.inside, self.anywhere):
            self.inside = self.anywhere
        if last not in self.inside.ranges or not _is_worth_compiling(self.row_ends, self.anywhere):
            self.row_ends = self.anywhere
        self.operations = check_size(self.inside.nodes)
        self._cells = cells_read(self.anywhere.nodes)
        nodes = [*self.anywhere.nodes, *self.row_ends.nodes, *self.inside.nodes]
        self.invariants = Invariants.of(nodes, lambda label: isinstance(label, Parameter))
        looked_up = (x.args[0].params["label"] for x in in_order(nodes) if x.op == "look_up")
        self.tables: list[Parameter] = list(dict.fromkeys(looked_up))

    def slices(self, stream: int | None) -> list[tuple[Field, int]]:
        """The fields that it reads, each with an offset along the stream."""
        keys = ((x.field, 0 if stream is None else x.offsets[stream]) for x in self._cells)
        return list(dict.fromkeys(keys))

    def emit(
        self,
        tile: Tile,
        level: Int,
        where: Mapping[int, Int],
        region: Box,
        slots: Memory,
        tables: Sequence[Memory],
        before_row: BeforeRow | None,
    ) -> list[Memory]:
        """`where` has the index on each axis that is outer or ticked. Returns the slices made.

        With nothing to do before its rows, it is a function, which stages that are alike can share.
        """
        keys = self.slices(tile.layout.geometry.stream)
        sources = [tile.slice_at(field, level, where, offset) for field, offset in keys]
        targets = [tile.slice_at(field, level, where) for field in self.fields]

        def rows(code: Code, sources: list[Memory], *others: Any) -> None:
            inner = dataclasses.replace(tile, code=code)
            self._rows(inner, before_row or _nothing, dict(zip(keys, sources)), *others)

        arguments = sources, targets, where, region, slots, tables
        if before_row is None:
            call_as_function(tile.code, rows, *arguments)
        else:
            rows(tile.code, *arguments)
        return targets

    def _rows(
        self,
        tile: Tile,
        before_row: BeforeRow,
        slices: Mapping[Any, Memory],
        targets: Sequence[Memory],
        where: Mapping[int, Int],
        region: Box,
        slots: Memory,
        tables: Sequence[Memory],
    ) -> None:
        code, lanes, last = tile.code, tile.layout.geometry.lanes, tile.layout.geometry.last
        start, stop = region[last][0] & -lanes, region[last][1]
        known, address = self.invariants.loads(slots, lanes), dict(zip(self.tables, tables))
        with tile.rows(region, where) as index:
            before_vector = before_row(index)

            def vectors(version: Version, first: Int, end: Int) -> None:
                with code.loop(first, end, lanes) as x:
                    before_vector(x)
                    # Otherwise LLVM takes seconds to weigh ways of stepping so many pointers.
                    along = code.opaque(x)
                    in_row = lambda memory: tile.at(memory, index) + along
                    reader = _Reader(tile, slices, {**index, last: x}, in_row)
                    store = lambda i, value: in_row(targets[i]).store(value)
                    emit(
                        code,
                        lanes,
                        version.nodes,
                        reader.read,
                        known=known,
                        consume=store,
                        address=address.__getitem__,
                    )

            self._row(tile, index, vectors, start, stop)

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


def _nothing(index: Mapping[int, Int]) -> Callable[[Int], None]:
    return lambda x: None


def _is_worth_compiling(special: Version, general: Version) -> bool:
    ours, theirs = check_size(special.nodes), check_size(general.nodes)
    return ours < theirs and (ours < 2 * _FEW_OPERATIONS or ours < (1 - _LEAST_SAVING) * theirs)


class _Reader:
    """The inputs of one vector, which starts at `cell`, and so at `in_row(slice)`."""

    def __init__(
        self,
        tile: Tile,
        slices: Mapping[Any, Memory],
        cell: Mapping[int, Int],
        in_row: Callable[[Memory], Memory],
    ):
        self.tile, self.slices, self.cell = tile, slices, cell
        self.geometry, self.code = tile.layout.geometry, tile.code
        self.in_row = in_row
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
        if not shift or host.target().vector_bits < 512 or cell.field.dtype.itemsize < 4:
            bits = self._load(cell, along)
        else:
            pair = self._load(cell, along - shift), self._load(cell, along - shift + lanes)
            bits = self.code.shuffle(*pair, range(shift, shift + lanes))
        kind = ir.VectorType(scalar_type(cell.field.dtype), lanes)
        return (self.code.trunc if cell.field.dtype == BOOL else self.code.bitcast)(bits, kind)

    def _load(self, cell: Cell, along: int) -> Any:
        """As integers, which LLVM shifts in one instruction. A bool in a ring is 0 or 1."""
        offsets, stream = (*cell.offsets[:-1], along), self.geometry.stream
        if (cell.field, offsets) not in self._loaded:
            if (key := (cell.field, 0 if stream is None else offsets[stream])) not in self._starts:
                self._starts[key] = self.in_row(self.slices[key])
            memory = self.tile.at(self._starts[key], dict(enumerate(offsets)))
            bits = memory.viewed_as(f"u{memory.dtype.itemsize}")
            self._loaded[cell.field, offsets] = bits.load(self.geometry.lanes)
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
