"""The rows of one stage, a vector at a time."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxstencil._ir.kernel import Point, Tap
from jaxstencil._ir.program import Counter, Node, Place
from jaxstencil.lowering.llvm.builder import I32, Int
from jaxstencil.lowering.llvm.emit import emit, emit_together
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.one_pass.emit import index_read
from jaxstencil.lowering.llvm.one_pass.results import Results
from jaxstencil.lowering.llvm.tiles.chain import Stage
from jaxstencil.lowering.llvm.tiles.copies import fetch_ahead
from jaxstencil.lowering.llvm.tiles.tile import Tile


def compute(
    tile: Tile, stage: Stage, top: Int | None, known: Mapping[Node, Any], results: Results | None
) -> None:
    layout, code, region = tile.layout, tile.code, tile.layout.regions[stage]
    axis, lanes, scalar = layout.axis, layout.lanes[stage], stage.scalar
    together = layout.step if stage.takes_rows_together else 1
    length = region[axis].count(tile.cells[axis]) * layout.channels
    origin = tile.start(axis, region[axis]) * layout.channels
    with tile.rows(region, top, together) as row:
        cell = {a: tile.start(a, region[a]) + index for a, index in row.items()}
        with code.loop(0, length, lanes) as x:
            vector = _Vector(tile, stage, known, results, row, x, cell, origin + x, length - x)
            if stage is layout.busiest:
                fetch_ahead(tile, stage, cell, origin + x, together)
            if scalar.writes == scalar.interior_writes:
                vector.emit(scalar.writes, together)
            else:
                low, high = (end * layout.channels for end in scalar.interior[axis])
                inside = (origin + x >= low) & (origin + x <= high - lanes)
                for a, index in cell.items():
                    low, high = scalar.interior[a]
                    inside &= (index >= low) & (
                        index <= high - (together if a == layout.down else 1)
                    )
                with code.if_else(inside.value, likely=True) as (interior, border):
                    with interior:
                        vector.emit(scalar.interior_writes, together)
                    with border:
                        vector.emit(scalar.writes, together)
        if results is not None:
            results.finish_row(cell)


@dataclasses.dataclass(frozen=True)
class _Vector:
    """It is at `row` and `x` in its stage's part of the tile, and at `cell` and `element` in the
    stage's domain, or else some rows `below` that. `left` elements remain of its row."""

    tile: Tile
    stage: Stage
    known: Mapping[Node, Any]
    results: Results | None
    row: dict[int, Int]
    x: Int
    cell: dict[int, Int]
    element: Int
    left: Int
    below: int = 0
    counts: dict[Counter, Int] = dataclasses.field(default_factory=dict)

    @property
    def lanes(self) -> int:
        return self.tile.layout.lanes[self.stage]

    def emit(self, writes: Sequence[Node], together: int) -> None:
        """With the vectors under it, that makes `together`."""
        code, down = self.tile.code, self.tile.layout.down
        mask = code.lanes_between(None, self.left, self.lanes)
        options: Any = {"known": self.known, "counts": self.counts, "address": self._address}
        if together == 1:
            with self._writing(mask, self.left >= self.lanes) as write:
                emit(
                    code, self.lanes, writes, self._load, active=mask.value, write=write, **options
                )
            return
        vectors = [dataclasses.replace(self, below=k) for k in range(together)]
        loads, outputs = [x._load for x in vectors], [x.args[0] for x in writes]
        values = emit_together(code, self.lanes, outputs, loads, **options)

        def write_row(k: int, mask: Int | None) -> None:
            with vectors[k]._writing(mask) as write:
                for node, own in zip(writes, values):
                    write(node, own[k])

        if self.results is None:
            for k in range(together):
                write_row(k, None)
            return
        # With a test for each row, LLVM would move the work of each behind its test.
        rows_left = self.tile.cells[down] - self.row[down]
        is_whole = (rows_left >= together) & (self.left >= self.lanes)
        with code.if_else(is_whole.value, likely=True) as (whole, partial):
            with whole:
                for k in range(together):
                    write_row(k, None)
            with partial:
                for k in range(together):
                    with code.when(rows_left > k):
                        write_row(k, mask)

    @contextlib.contextmanager
    def _writing(
        self, mask: Int | None, is_whole: Int | None = None
    ) -> Iterator[Callable[[Node, Any], None]]:
        if self.results is None:
            yield self._keep
            return
        with self.results.writing(self._lowered(self.cell), self.element, mask, is_whole) as write:
            yield lambda x, value: write(x.params["result"], self._at(x.params["label"]), value)

    def _lowered(self, index: Mapping[int, Int]) -> dict[int, Int]:
        return {a: i + self.below * (a == self.tile.layout.down) for a, i in index.items()}

    def _keep(self, write: Node, vector: Any) -> None:
        if buffer := self.tile.layout.written.get(self.stage.results[write.params["result"]]):
            (self.tile.memory(buffer, self._lowered(self.row)) + self.x).store(vector)

    def _at(self, place: Place) -> Any:
        table = lambda: self.tile.given[self.stage.operands[len(self.stage.kernel.extensions)]]
        return place.at(self.counts, lambda entry: (table() + entry).load_index())

    def _address(self, point: Point) -> Memory:
        assert isinstance(point.read, Tap)
        return self.tile.given[self.stage.operands[point.read.operand]]

    def _load(self, node: Node) -> Any:
        code, layout, lanes = self.tile.code, self.tile.layout, self.lanes
        label: Point | Place = node.params["label"]
        if isinstance(label, Place):
            return code.splat(code.trunc(code.int(self._at(label)).value, I32), lanes)
        read, (*offsets, element) = label.read, map(self._at, label.places)
        if not isinstance(read, Tap):
            plan = dataclasses.replace(layout.plan, lanes=lanes)
            return index_read(plan, read, offsets[0], self._lowered(self.cell), self.element)
        if not read.spans:
            return (self._address(label) + element).load(lanes, step=0)
        buffer, region = layout.reads[self.stage, read], layout.regions[self.stage]
        row, shift, step = {}, element * buffer.plane, 0
        for span, offset in zip(read.spans, offsets):
            if span.axis not in region:
                continue
            offset += region[span.axis].low * span.stride - buffer.reaches[span.axis].low
            if span.axis == layout.axis:
                shift, step = self.x * span.stride + (offset * layout.channels + shift), span.stride
            else:
                offset += self.below * span.stride * (span.axis == layout.down)
                row[span.axis] = self.row[span.axis] * span.stride + offset
        return (self.tile.memory(buffer, row) + shift).load(lanes, step=step)
