"""Computes one slice of the fields of one stage."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llvmlite import ir

from jaxstencil._base.sizes import round_up
from jaxstencil._ir.kernel import Point, Position, Within
from jaxstencil._ir.pipeline import Cell, Field, nodes_of
from jaxstencil._ir.program import BOOL, Node, labels
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.builder import I32, Int
from jaxstencil.lowering.llvm.emit import emit
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.wavefront.layout import Geometry
from jaxstencil.lowering.llvm.wavefront.tile import Box, Tile


class Stage:
    """`inside` is what `nodes` simplify to within the ranges `interior`, where every test holds."""

    def __init__(self, geometry: Geometry, fields: list[Field]):
        self.fields, self.nodes = fields, nodes_of(fields)
        program = geometry.pipeline.program
        points = [label for label in labels(self.nodes) if isinstance(label, Point)]
        tests = [point for point in points if isinstance(point.read, Within)]
        true = program.constant(True, BOOL)
        self.inside = program.substitute(self.nodes, {program.input(p, BOOL): true for p in tests})
        self.interior: dict[int, tuple[int, int]] = {}
        for test in (point.read for point in tests if isinstance(point.read, Within)):
            (span,) = test.spans
            low, high = self.interior.get(span.axis, (0, geometry.shape[span.axis]))
            self.interior[span.axis] = (
                max(low, test.low - span.start),
                min(high, test.high - span.start),
            )

    def emit(
        self,
        tile: Tile,
        level: Int,
        where: Mapping[int, Int],
        region: Box,
        known: Mapping[Node, Callable[[], Any]],
        before_row: Callable[[Mapping[int, Int]], None],
    ) -> list[Memory]:
        """`where` has the slice's index on each axis before its own. Returns the slices made."""
        code, geometry = tile.code, tile.layout.geometry
        lanes, last, stream = geometry.lanes, geometry.last, geometry.stream
        row = None if stream is None else where[stream]
        targets = [tile.slice_at(field, level, row) for field in self.fields]
        slices = {}
        for cell in (label for label in labels(self.nodes) if isinstance(label, Cell)):
            field, offset = cell.field, 0 if stream is None else cell.offsets[stream]
            if (field, offset) not in slices:
                slices[field, offset] = tile.slice_read(
                    field.home, level - field.delay, row, offset
                )
        start, stop = region[last][0] & -lanes, region[last][1]

        with tile.rows(region, where) as index:
            before_row(index)

            def vector(nodes: Sequence[Node], x: Int) -> None:
                reader = _Reader(tile, slices, {**index, last: x})
                store = lambda i, value: tile.at(targets[i], reader.cell).store(value)
                emit(code, lanes, nodes, reader.read, known=known, consume=store)

            if not self.interior:
                with code.loop(start, stop, lanes) as x:
                    vector(self.nodes, x)
                return targets
            fast_start, fast_stop = self._interior_vectors(geometry, index, start, stop)
            position = code.variable(start)
            with code.forever() as leave_unless:
                with code.when(position.get().equals(fast_start)):
                    with code.loop(fast_start, fast_stop, lanes) as x:
                        vector(self.inside, x)
                    position.set(fast_stop)
                x = position.get()
                leave_unless(x < stop)
                vector(self.nodes, x)
                position.set(x + lanes)
        return targets

    def _interior_vectors(
        self, geometry: Geometry, index: Mapping[int, Int], start: Int, stop: Int
    ) -> tuple[Int, Int]:
        first, end = start, (stop + (geometry.lanes - 1)) & -geometry.lanes
        if geometry.last in self.interior:
            low, high = self.interior[geometry.last]
            first = first.max(round_up(low, geometry.lanes))
            end = end.min(high // geometry.lanes * geometry.lanes).max(first)
        tests = [
            (index[axis] >= low) & (index[axis] < high)
            for axis, (low, high) in self.interior.items()
            if axis != geometry.last
        ]
        return first, end.where(functools.reduce(operator.and_, tests), first) if tests else end


class _Reader:
    """The inputs of one vector, which starts at `cell`."""

    def __init__(self, tile: Tile, slices: Mapping[Any, Memory], cell: Mapping[int, Int]):
        self.tile, self.slices, self.cell = tile, slices, cell
        self.geometry, self.code = tile.layout.geometry, tile.code
        self._loaded: dict[Any, Any] = {}

    def read(self, node: Node) -> Any:
        label = node.params["label"]
        return self._neighbour(label) if isinstance(label, Cell) else self._position(label.read)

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
            start = self.slices[cell.field, 0 if stream is None else offsets[stream]]
            memory = self.tile.at(self.tile.at(start, self.cell), dict(enumerate(offsets)))
            self._loaded[cell.field, offsets] = memory.load(self.geometry.lanes)
        return self._loaded[cell.field, offsets]

    def _position(self, read: Position | Within) -> Any:
        (span,), code, lanes = read.spans, self.code, self.geometry.lanes
        index, is_along = self.cell[span.axis], span.axis == self.geometry.last
        if isinstance(read, Within):
            low, high = read.low - span.start, read.high - span.start
            if is_along:
                return code.lanes_between(low - index, high - index, lanes).value
            return code.splat(((index >= low) & (index < high)).value, lanes)
        if is_along:
            indices = self.tile.in_grid(span.axis, index + code.lane_numbers(lanes)) + span.start
            return code.trunc(indices.value, ir.VectorType(I32, lanes))
        index = self.tile.in_grid(span.axis, index) + span.start
        return code.splat(code.trunc(index.value, I32), lanes)
