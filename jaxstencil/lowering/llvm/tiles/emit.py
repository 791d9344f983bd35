"""The code for one tile: copies of what it reads, and then a nest of loops for each stage."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxstencil._base.sizes import ceil_div, round_up, steps_of
from jaxstencil._ir.kernel import Point, Tap
from jaxstencil._ir.program import Counter, Node, Place
from jaxstencil.lowering import registry
from jaxstencil.lowering.llvm.boundary import both, has_source, source_index
from jaxstencil.lowering.llvm.builder import I32, Code, Int
from jaxstencil.lowering.llvm.emit import emit, emit_together
from jaxstencil.lowering.llvm.invariants import Invariants
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.native import Task
from jaxstencil.lowering.llvm.sweep import index_read
from jaxstencil.lowering.llvm.sweep_results import Results
from jaxstencil.lowering.llvm.tiles.chain import Chain, Stage
from jaxstencil.lowering.llvm.tiles.layout import Buffer, Layout, Reach


def run(chain: Chain, layout: Layout) -> list[Any]:
    registry.note(layout)
    is_whole = lambda label: isinstance(label, Point) and not label.read.spans
    invariants = {
        stage: Invariants.of(stage.scalar.writes + stage.scalar.interior_writes, is_whole)
        for stage in layout.regions
    }
    scratch_bytes = round_up(sum(x.scratch_bytes for x in invariants.values()), 64)
    kernel, sweep = chain.stages[-1].kernel, layout.sweep

    def emit_task(task: Task) -> None:
        code, given = task.code, dict(zip(chain.given, task.operands))
        # Otherwise LLVM spills vectors to slots that straddle cache lines.
        code.function.attributes.alignstack = 64
        known, scratch = {}, task.scratch + layout.scratch_bytes
        for stage, each in invariants.items():
            operands = [given.get(i) for i in stage.operands]
            each.store(scratch, lambda x, at=operands: at[x.read.operand] + x.element)  # type: ignore[misc]
            known[stage] = each.loads(scratch, layout.lanes[stage])
            scratch += each.scratch_bytes
        results = Results(task, kernel, sweep, scratch)
        with code.loop(*task.share(math.prod(layout.counts.values()), sweep.tasks)) as number:
            place = zip(layout.shape, code.unravel(number, list(layout.counts.values())))
            first = {axis: index * layout.tile[axis] for axis, index in place}
            cells = {a: (layout.shape[a] - i).min(layout.tile[a]) for a, i in first.items()}
            _Tile(layout, task.scratch, given, task.results, first, cells).sweep(known, results)

    arrays = [chain.arrays[i] for i in chain.given]
    return Results.call(emit_task, kernel, sweep, arrays, layout.scratch_bytes + scratch_bytes)


@dataclasses.dataclass(frozen=True)
class _Tile:
    """It has `cells` cells along each axis, from `first` on."""

    layout: Layout
    scratch: Memory
    given: Mapping[int, Memory]
    results: Sequence[Memory]
    first: Mapping[int, Int]
    cells: Mapping[int, Int]

    @property
    def code(self) -> Code:
        return self.scratch.code

    def start(self, axis: int, reach: Reach) -> Int:
        return self.first[axis] * reach.scale + reach.low

    def memory(self, buffer: Buffer, row: Mapping[int, Any]) -> Memory:
        memory = (self.scratch + buffer.start).viewed_as(buffer.dtype)
        for axis, step in buffer.steps.items():
            index = self.code.int(row[axis])
            memory += (index.modulo(buffer.ring) if axis == self.layout.down else index) * step
        return memory

    def sweep(self, known: Mapping[Stage, Mapping[Node, Any]], results: Results) -> None:
        layout, copied = self.layout, set[Buffer]()

        def copy(buffers: Iterable[Buffer], top: Int | None) -> None:
            for buffer in buffers:
                if buffer.rules is not None and buffer not in copied:
                    copied.add(buffer)
                    self.copy(buffer, top)

        def step(top: Int | None) -> None:
            for stage in layout.regions:
                copy(layout.buffers_read(stage), top)
                is_last = stage is layout.chain.stages[-1]
                self.compute(stage, top, known[stage], results if is_last else None)

        if layout.down < 0:
            return step(None)
        copy([x for x in layout.copies if layout.down not in x.reaches], None)
        regions = [*layout.regions.values(), *(x.reaches for x in layout.copies)]
        reaches = [region[layout.down] for region in regions if layout.down in region]
        lead = round_up(max(ceil_div(x.high - x.low, x.scale) for x in reaches), layout.step)
        with self.code.loop(-lead, self.cells[layout.down], layout.step) as top:
            step(top)

    @contextlib.contextmanager
    def rows(
        self, reaches: Mapping[int, Reach], top: Int | None, together: int = 1
    ) -> Iterator[dict[int, Int]]:
        """Loops over every axis but that of the vectors, counting from 0. Down the tile, it takes
        the rows that are new to the step from `top`. Some taken `together` may be spare."""
        layout, index = self.layout, {}
        with contextlib.ExitStack() as loops:
            for axis, reach in reaches.items():
                start, stop, step = 0, reach.count(self.cells[axis]), 1
                if axis == layout.down:
                    start, step = reach.count(top), together
                    stop = stop.min(start + layout.step * reach.scale)
                    start = start.max(start % step)
                if axis != layout.axis:
                    index[axis] = loops.enter_context(self.code.loop(start, stop, step))
            yield index

    def copy(self, buffer: Buffer, top: Int | None) -> None:
        assert buffer.rules is not None
        code, axis, shape = (
            self.code,
            self.layout.axis,
            self.layout.chain.arrays[buffer.array].shape,
        )
        places = dict(zip(buffer.reaches, _places(buffer, self.layout)))
        with code.loop(0, buffer.planes) as plane, self.rows(buffer.reaches, top) as row:
            source, present = self.given[buffer.array] + plane, None
            for other, index in row.items():
                k, index = places[other], self.start(other, buffer.reaches[other]) + index
                present = both(
                    present, has_source(index, shape[k], buffer.rules[k], (-1, shape[k]))
                )
                source += source_index(index, shape[k], buffer.rules[k]) * math.prod(shape[k + 1 :])
            target = self.memory(buffer, row) + plane * buffer.plane
            if axis not in places:
                target.store(source.load(1, present))
                return
            reach, k = buffer.reaches[axis], places[axis]
            line = _Line(
                source, shape[k], buffer.rules[k], self.layout.channels, math.prod(shape[k + 1 :])
            )
            line.copy(target, self.start(axis, reach), reach.count(self.cells[axis]), present)

    def fetch_ahead(
        self, stage: Stage, cell: Mapping[int, Int], element: Int, together: int
    ) -> None:
        """What the next step will copy and write, so that memory is busy while a stage computes."""
        layout, chain = self.layout, self.layout.chain
        if layout.down < 0:
            return
        last, ahead = chain.stages[-1], layout.step - layout.regions[stage][layout.down].high
        streams = [
            (self.given[x.array], chain.arrays[x.array].shape, x.reaches[layout.down].high)
            for x in layout.copies
            if [(a, reach.scale) for a, reach in x.reaches.items()]
            == [(a, 1) for a in layout.shape]
        ]
        streams += [(x, aval.shape, 0) for x, aval in zip(self.results, last.kernel.results)]
        for memory, shape, high in streams:
            steps = steps_of(shape)
            if len(shape) == len(last.kernel.shape) and steps[layout.axis] == layout.channels:
                memory += sum(index * steps[a] for a, index in cell.items()) + element
                for k in range(together):
                    (memory + (ahead + high + k) * steps[layout.down]).prefetch()

    def compute(
        self, stage: Stage, top: Int | None, known: Mapping[Node, Any], results: Results | None
    ) -> None:
        layout, code, region = self.layout, self.code, self.layout.regions[stage]
        axis, lanes, scalar = layout.axis, layout.lanes[stage], stage.scalar
        together = layout.step if stage.takes_rows_together else 1
        length = region[axis].count(self.cells[axis]) * layout.channels
        origin = self.start(axis, region[axis]) * layout.channels
        with self.rows(region, top, together) as row:
            cell = {a: self.start(a, region[a]) + index for a, index in row.items()}
            with code.loop(0, length, lanes) as x:
                vector = _Vector(self, stage, known, results, row, x, cell, origin + x, length - x)
                if stage is layout.busiest:
                    self.fetch_ahead(stage, cell, origin + x, together)
                if scalar.writes == scalar.interior_writes:
                    vector.emit(scalar.writes, together)
                else:
                    low, high = (end * layout.channels for end in scalar.interior[axis])
                    inside = (origin + x >= low) & (origin + x <= high - lanes)
                    for a, index in cell.items():
                        low, high = scalar.interior[a]
                        inside &= (index >= low) & (index <= high - together ** (a == layout.down))
                    with code.if_else(inside.value, likely=True) as (interior, border):
                        with interior:
                            vector.emit(scalar.interior_writes, together)
                        with border:
                            vector.emit(scalar.writes, together)
            if results is not None:
                results.finish_row(cell)


def _places(buffer: Buffer, layout: Layout) -> list[int]:
    """For each axis that a buffer has, which axis of its array that is."""
    tap = next(tap for (_, tap), each in layout.reads.items() if each is buffer)
    return [k for k, span in enumerate(tap.spans) if span.axis in buffer.reaches]


@dataclasses.dataclass(frozen=True)
class _Line:
    """`size` cells of an array, `step` elements apart. Each has `channels` evenly spaced ones."""

    memory: Memory
    size: int
    rules: tuple[str, str]
    channels: int
    step: int

    def copy(self, target: Memory, first: Int, count: Int, present: Int | None) -> None:
        code, cell_bytes = target.code, self.channels * target.dtype.itemsize
        start = (0 - first).max(0).min(count)
        stop = (self.size - first).max(start).min(count)
        if present is not None:
            start, stop = start.where(present, count), stop.where(present, count)
        if self.step == self.channels:
            source = self.memory + (first + start) * self.step
            code.copy_bytes(
                (target + start * self.channels).pointer,
                source.pointer,
                (stop - start) * cell_bytes,
            )
        else:
            with code.loop(start, stop) as k:
                self._copy_cell(target, k, first + k)
        for rule, (begin, end) in zip(self.rules, [(code.int(0), start), (stop, count)]):
            is_copied = None if rule == "zero" else (begin < end if present is None else present)
            if is_copied is not None:
                with code.when(is_copied), code.loop(begin, end) as k:
                    self._copy_cell(target, k, source_index(first + k, self.size, (rule, rule)))
            with code.when(begin < end if is_copied is None else ~is_copied & (begin < end)):
                code.zero_bytes(
                    (target + begin * self.channels).pointer, (end - begin) * cell_bytes
                )

    def _copy_cell(self, target: Memory, k: Int, index: Int) -> None:
        with target.code.loop(0, self.channels) as channel:
            source = self.memory + (index * self.step + channel * (self.step // self.channels))
            (target + (k * self.channels + channel)).store_scalar(source.load_scalar())


@dataclasses.dataclass(frozen=True)
class _Vector:
    """It is at `row` and `x` in its stage's part of the tile, and at `cell` and `element` in the
    stage's domain, or else some rows `below` that. `left` elements remain of its row."""

    tile: _Tile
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
        if together == 1:
            with self._writing(mask, self.left >= self.lanes) as write:
                options = {"known": self.known, "write": write, "counts": self.counts}
                emit(code, self.lanes, writes, self._load, active=mask.value, **options)  # type: ignore[arg-type]
            return
        vectors = [dataclasses.replace(self, below=k) for k in range(together)]
        loads, outputs = [x._load for x in vectors], [x.args[0] for x in writes]
        values = emit_together(
            code, self.lanes, outputs, loads, known=self.known, counts=self.counts
        )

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

    def _load(self, node: Node) -> Any:
        code, layout, lanes = self.tile.code, self.tile.layout, self.lanes
        label: Point | Place = node.params["label"]
        if isinstance(label, Place):
            return code.splat(code.trunc(code.int(self._at(label)).value, I32), lanes)
        read, (*offsets, element) = label.read, map(self._at, label.places)
        if not isinstance(read, Tap):
            sweep = dataclasses.replace(layout.sweep, lanes=lanes)
            return index_read(sweep, read, offsets[0], self._lowered(self.cell), self.element)
        if not read.spans:
            return (self.tile.given[self.stage.operands[read.operand]] + element).load(
                lanes, step=0
            )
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
