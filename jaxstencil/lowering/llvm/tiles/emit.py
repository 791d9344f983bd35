"""The code for one tile: copies of what it reads, and then a nest of loops for each stage."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxstencil._base.sizes import round_up
from jaxstencil._ir.kernel import Point, Tap
from jaxstencil._ir.program import Counter, Node, Place
from jaxstencil.lowering import registry
from jaxstencil.lowering.llvm.boundary import both, has_source, source_index
from jaxstencil.lowering.llvm.builder import I32, Code, Int
from jaxstencil.lowering.llvm.emit import emit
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
        slots, scratch = {}, task.scratch + layout.scratch_bytes
        for stage, each in invariants.items():
            operands = [given.get(i) for i in stage.operands]
            each.store(scratch, lambda x, at=operands: at[x.read.operand] + x.element)  # type: ignore[misc]
            slots[stage], scratch = scratch, scratch + each.scratch_bytes
        results = Results(task, kernel, sweep, scratch)
        with code.loop(*task.share(math.prod(layout.counts.values()), sweep.tasks)) as number:
            place = zip(layout.shape, code.unravel(number, list(layout.counts.values())))
            first = {axis: index * layout.tile[axis] for axis, index in place}
            cells = {a: (layout.shape[a] - i).min(layout.tile[a]) for a, i in first.items()}
            tile, copied = _Tile(layout, task.scratch, given, first, cells), set()
            for stage in layout.regions:
                for buffer in layout.buffers_read(stage):
                    if buffer.rules is not None and buffer not in copied:
                        copied.add(buffer)
                        tile.copy(buffer)
                known = invariants[stage].loads(slots[stage], layout.lanes[stage])
                tile.compute(stage, known, results if stage is chain.stages[-1] else None)

    arrays = [chain.arrays[i] for i in chain.given]
    return Results.call(emit_task, kernel, sweep, arrays, layout.scratch_bytes + scratch_bytes)


@dataclasses.dataclass(frozen=True)
class _Tile:
    """It has `cells` cells along each axis, from `first` on."""

    layout: Layout
    scratch: Memory
    given: Mapping[int, Memory]
    first: Mapping[int, Int]
    cells: Mapping[int, Int]

    @property
    def code(self) -> Code:
        return self.scratch.code

    def start(self, axis: int, reach: Reach) -> Int:
        return self.first[axis] * reach.scale + reach.low

    def memory(self, buffer: Buffer, row: Mapping[int, Any]) -> Memory:
        memory = (self.scratch + buffer.start).viewed_as(buffer.dtype)
        return memory + sum(row[axis] * step for axis, step in buffer.steps.items())

    @contextlib.contextmanager
    def rows(self, reaches: Mapping[int, Reach]) -> Iterator[dict[int, Int]]:
        """Loops over every axis but that of the vectors, counting from 0."""
        with contextlib.ExitStack() as loops:
            yield {
                axis: loops.enter_context(self.code.loop(0, reach.count(self.cells[axis])))
                for axis, reach in reaches.items()
                if axis != self.layout.axis
            }

    def copy(self, buffer: Buffer) -> None:
        assert buffer.rules is not None
        code, axis, shape = (
            self.code,
            self.layout.axis,
            self.layout.chain.arrays[buffer.array].shape,
        )
        places = dict(zip(buffer.reaches, _places(buffer, self.layout)))
        with code.loop(0, buffer.planes) as plane, self.rows(buffer.reaches) as row:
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

    def compute(self, stage: Stage, known: Mapping[Node, Any], results: Results | None) -> None:
        layout, code, region = self.layout, self.code, self.layout.regions[stage]
        axis, lanes, scalar = layout.axis, layout.lanes[stage], stage.scalar
        length = region[axis].count(self.cells[axis]) * layout.channels
        origin = self.start(axis, region[axis]) * layout.channels
        with self.rows(region) as row:
            cell = {a: self.start(a, region[a]) + index for a, index in row.items()}
            with code.loop(0, length, lanes) as x:
                vector = _Vector(self, stage, known, results, row, x, cell, origin + x, length - x)
                if scalar.writes == scalar.interior_writes:
                    vector.emit(scalar.writes)
                else:
                    low, high = (end * layout.channels for end in scalar.interior[axis])
                    inside = (origin + x >= low) & (origin + x <= high - lanes)
                    for a, index in cell.items():
                        inside &= (index >= scalar.interior[a][0]) & (index < scalar.interior[a][1])
                    with code.if_else(inside.value, likely=True) as (interior, border):
                        with interior:
                            vector.emit(scalar.interior_writes)
                        with border:
                            vector.emit(scalar.writes)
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
    stage's domain. `left` elements remain of its row."""

    tile: _Tile
    stage: Stage
    known: Mapping[Node, Any]
    results: Results | None
    row: dict[int, Int]
    x: Int
    cell: dict[int, Int]
    element: Int
    left: Int
    counts: dict[Counter, Int] = dataclasses.field(default_factory=dict)

    def emit(self, writes: Sequence[Node]) -> None:
        code, lanes = self.tile.code, self.tile.layout.lanes[self.stage]
        mask = code.lanes_between(None, self.left, lanes)
        writing: contextlib.AbstractContextManager[Callable[[int, Any, Any], None]] = (
            self.results.writing(self.cell, self.element, mask, self.left >= lanes)
            if self.results
            else contextlib.nullcontext(self._keep)
        )
        with writing as write:
            emit(
                code,
                lanes,
                writes,
                lambda node: self._load(node.params["label"], lanes),
                active=mask.value,
                known=self.known,
                write=lambda x, value: write(
                    x.params["result"], self._at(x.params["label"]), value
                ),
                counts=self.counts,
            )

    def _keep(self, result: int, _: Any, vector: Any) -> None:
        if buffer := self.tile.layout.written.get(self.stage.results[result]):
            (self.tile.memory(buffer, self.row) + self.x).store(vector)

    def _at(self, place: Place) -> Any:
        table = lambda: self.tile.given[self.stage.operands[len(self.stage.kernel.extensions)]]
        return place.at(self.counts, lambda entry: (table() + entry).load_index())

    def _load(self, label: Point | Place, lanes: int) -> Any:
        code, layout = self.tile.code, self.tile.layout
        if isinstance(label, Place):
            return code.splat(code.trunc(code.int(self._at(label)).value, I32), lanes)
        read, (*offsets, element) = label.read, map(self._at, label.places)
        if not isinstance(read, Tap):
            sweep = dataclasses.replace(layout.sweep, lanes=lanes)
            return index_read(sweep, read, offsets[0], self.cell, self.element)
        if not read.spans:
            return (self.tile.given[self.stage.operands[read.operand]] + element).load(
                lanes, step=0
            )
        buffer, region = layout.reads[self.stage, read], layout.regions[self.stage]
        memory, shift, step = self.tile.memory(buffer, dict.fromkeys(buffer.steps, 0)), 0, 0
        for span, offset in zip(read.spans, offsets):
            if span.axis not in region:
                continue
            offset += region[span.axis].low * span.stride - buffer.reaches[span.axis].low
            if span.axis == layout.axis:
                memory, step = memory + self.x * span.stride, span.stride
                shift += offset * layout.channels
            else:
                memory += self.row[span.axis] * (span.stride * buffer.steps[span.axis])
                shift += offset * buffer.steps[span.axis]
        return (memory + (shift + element * buffer.plane)).load(lanes, step=step)
