"""A recurrence as vector code, with one lane of the recurrence in each lane of a vector.

    for block in this task's blocks:
        for tile in time:
            for group in block:
                transpose the tile's inputs into a buffer, if time is their contiguous axis
                for step in tile: ...
                transpose its outputs back

Every step of every lane runs the same operations, with none fused or reordered. That is why the
result is the same to the bit wherever a chunk or a tile ends.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir

from jaxstencil._base.sizes import ceil_div, round_up
from jaxstencil._compiler.scalar.recurrence import Element, ScalarRecurrence, scalarize_recurrence
from jaxstencil._ir.recurrence import Recurrence
from jaxstencil.lowering import registry
from jaxstencil.lowering.llvm import native
from jaxstencil.lowering.llvm.builder import I32, Int
from jaxstencil.lowering.llvm.emit import check_size, emit
from jaxstencil.lowering.llvm.host import CACHE_LINE
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.recurrence_schedule import (
    Schedule,
    is_faster_on_xla,
    schedule,
)
from jaxstencil.lowering.llvm.transpose import Tile
from jaxstencil.lowering.storage import on_plain_recurrence


@on_plain_recurrence
def lower(*arrays: Any, recurrence: Recurrence) -> list[Any]:
    scalar = scalarize_recurrence(recurrence, arrays, "llvm")
    if is_faster_on_xla(recurrence, scalar, operations := check_size(scalar.body)):
        registry.prefer_another("each step rewrites a large state, which XLA does better")
    plan = schedule(scalar, operations)
    registry.note(plan)
    places, scratch_bytes = _lay_out_scratch(scalar, plan)
    results = native.call(
        lambda task: _emit_task(task, scalar, plan, places),
        scalar.operands,
        recurrence.results,
        tasks=plan.tasks,
        scratch_bytes=scratch_bytes,
        aliases={} if plan.overlaps else _reused_memory(recurrence, arrays),
    )
    return scalar.finished(results)


def _reused_memory(recurrence: Recurrence, arrays: Sequence[Any]) -> dict[int, int]:
    """Pairs spent operands with outputs that lie just as they do, which saves the page faults."""
    aliases: dict[int, int] = {}
    for operand in recurrence.spent:
        own = recurrence.layouts[operand], arrays[operand].shape, arrays[operand].dtype
        for number, (layout, x) in enumerate(zip(recurrence.result_layouts, recurrence.results)):
            if (layout, x.shape, x.dtype) == own and number not in aliases.values():
                aliases.setdefault(operand, number)
    return aliases


def _lay_out_scratch(scalar: ScalarRecurrence, plan: Schedule) -> tuple[dict[Any, int], int]:
    """The offset of each transposed array's tile and of each state's block, and the total size."""
    counts: dict[Any, tuple[int, int]] = {
        **{i: (i, plan.tile_steps * scalar.arrays[i].item_size) for i in plan.transposed},
        **{element: (element.array, plan.block_groups) for element in scalar.updates},
        **{
            line.array: (line.array, plan.block_groups * scalar.arrays[line.array].item_size)
            for line in scalar.lines
        },
    }
    places, total = {}, 0
    for key, (array, count) in counts.items():
        size = count * plan.group_lanes * scalar.arrays[array].dtype.itemsize
        places[key], total = total, total + round_up(size, CACHE_LINE)
    return places, total


def _emit_task(
    task: native.Task, scalar: ScalarRecurrence, plan: Schedule, places: dict[Any, int]
) -> None:
    code, axis = task.code, plan.vector_axis
    with code.loop(*task.share(math.prod(plan.block_counts), plan.tasks)) as block:
        coordinates = code.unravel(block, plan.block_counts)
        first = coordinates[axis] * plan.block_groups
        count = (plan.group_counts[axis] - first).min(plan.block_groups)

        def groups() -> Iterator[_Group]:
            with code.loop(0, count) as slot:
                numbers = [*coordinates[:axis], first + slot, *coordinates[axis + 1 :]]
                corner = [
                    (number * extent).min(size - extent)
                    for number, extent, size in zip(numbers, plan.group_shape, scalar.lanes)
                ]
                yield _Group(task, scalar, plan, places, corner, slot)

        for group in groups():
            group.start()
        with code.loop(0, scalar.length, plan.tile_steps) as done:
            steps = (scalar.length - done).min(plan.tile_steps)
            for group in groups():
                group.run_tile(scalar.length - done - steps if scalar.reverse else done, steps)
        for group in groups():
            group.finish()


@dataclasses.dataclass(frozen=True)
class _Lines(Memory):
    """A line of `size` elements for each lane, one after another. A lane's offset is in its own."""

    size: int

    def _address(self, offset: Int) -> Any:
        if isinstance(kind := offset.value.type, ir.VectorType):
            starts = self.code.lane_numbers(kind.count) * self.size
            offset = starts + Int(self.code, self.code.sext(offset.value, starts.value.type))
        return super()._address(offset)


@dataclasses.dataclass(frozen=True)
class _Group:
    """The vectors whose first lane is at `corner`. Between tiles, their state is in `slot`."""

    task: native.Task
    scalar: ScalarRecurrence
    plan: Schedule
    places: dict[Any, int]
    corner: list[Int]
    slot: Int

    @property
    def vectors(self) -> range:
        return range(len(self.plan.vector_offsets))

    def start(self) -> None:
        for vector in self.vectors:
            for element in self.scalar.updates:
                self._saved(element, vector).store(self._load(element, vector))
            for line in self.scalar.lines:
                for given, kept, size in self._each_lane(line.array, line.array, vector):
                    self.task.code.copy_bytes(kept, given, size)

    def finish(self) -> None:
        for vector in self.vectors:
            for element, final in self.scalar.finals.items():
                self._store(final, vector, self._saved(element, vector).load(self.plan.lanes))
            for line in self.scalar.lines:
                for final, kept, size in self._each_lane(line.final, line.array, vector):
                    self.task.code.copy_bytes(final, kept, size)

    def run_tile(self, start: Int, steps: Int) -> None:
        """Advance through the times from `start` up to `start + steps`, in either direction."""
        code, scalar, lanes = self.task.code, self.scalar, self.plan.lanes
        is_input = lambda array: array < len(self.task.operands)
        for array in filter(is_input, self.plan.transposed):
            for tile in self._tiles(array, start, steps):
                tile.read()
        states = [
            {
                x: code.variable(self._widened(self._saved(x, vector).load(lanes)))
                for x in scalar.updates
            }
            for vector in self.vectors
        ]
        fixed = [x for x in scalar.inputs if not scalar.arrays[x.array].time_stride]
        constants = [{x: self._load(x, vector) for x in fixed} for vector in self.vectors]
        with code.loop(0, steps) as done:
            for array in self.plan.transposed:
                self._prefetch(array, start, done)
            step = steps - 1 - done if scalar.reverse else done
            for vector in self.vectors:
                self._step(vector, states[vector], constants[vector], start, step)
        for vector in self.vectors:
            for element, variable in states[vector].items():
                self._put(self._saved(element, vector), variable.get())
        for array in self.plan.transposed:
            if not is_input(array):
                for tile in self._tiles(array, start, steps):
                    tile.write()

    def _step(
        self,
        vector: int,
        state: dict[Element, Any],
        constants: dict[Element, Any],
        start: Int,
        step: Int,
    ) -> None:
        scalar, plan = self.scalar, self.plan

        def load(element: Element) -> Any:
            if element in constants:
                return constants[element]
            if element.array in plan.transposed:
                return self._buffered(element, vector, step).load(plan.lanes)
            return self._load(element, vector, start + step)

        value_of = lambda x: state[x].get() if x in state else self._widened(load(x))
        lines = {line.array: self._lines(line.array, vector) for line in scalar.lines}
        values = emit(
            self.task.code,
            plan.computed_lanes,
            scalar.body,
            lambda x: value_of(x.params["label"]),
            address=lambda x: lines.get(x.array, self.task.operands[x.array]),
        )
        for line, index, value in scalar.writes(values):
            lines[line.array].scatter(value, Int(self.task.code, index))
        for variable, value in zip(state.values(), values):
            variable.set(value)
        for element, value in zip(scalar.outputs, values[len(state) :]):
            if element.array in plan.transposed:
                self._put(self._buffered(element, vector, step), value)
            else:
                self._store(element, vector, value, start + step)

    def _widened(self, vector: Any) -> Any:
        spare = self.plan.computed_lanes - self.plan.lanes
        return (
            self.task.code.shuffle(vector, vector.type(None), [0] + [1] * spare)
            if spare
            else vector
        )

    def _put(self, memory: Memory, vector: Any, step: int = 1) -> None:
        if vector.type.count == self.plan.lanes:
            memory.store(vector, step=step)
        else:
            # Not by a shuffle: LLVM aborts on one of a select whose test it has made a scalar.
            memory.store_scalar(self.task.code.extract_element(vector, I32(0)))

    def _prefetch(self, number: int, start: Int, done: Int) -> None:
        """Ask for one step's share of the next tile, so that memory works while the steps wait."""
        scalar, plan, array = self.scalar, self.plan, self.scalar.arrays[number]
        following = start - plan.tile_steps if scalar.reverse else start + plan.tile_steps
        has_next = start > 0 if scalar.reverse else following < scalar.length
        # After its last tile, a task goes on to the first tile of the next group.
        first = (scalar.length - plan.tile_steps) * array.time_stride if scalar.reverse else 0
        next_group = first + plan.group_shape[-1] * array.strides[-1]
        ahead = (following * array.time_stride).where(has_next, next_group)
        line = CACHE_LINE // array.dtype.itemsize
        count = ceil_div(plan.lanes * array.item_size, line)
        share = done * (plan.lanes * array.item_size) // line
        for vector in self.vectors:
            rows = self._address(Element(number, 0), vector) + ahead
            for index in (share + k for k in range(count)):
                row, column = index & (plan.lanes - 1), index // plan.lanes
                (rows + row * array.strides[plan.vector_axis] + column * line).prefetch()

    def _tiles(self, number: int, start: Int, steps: Int) -> Iterator[Tile]:
        array, plan, first = self.scalar.arrays[number], self.plan, Element(number, 0)
        for vector in self.vectors:
            yield Tile(
                self._address(first, vector, start),
                array.strides[plan.vector_axis],
                self._buffered(first, vector, 0),
                plan.group_lanes,
                plan.lanes,
                steps * array.item_size,
            )

    def _load(self, element: Element, vector: int, time: Int | int = 0) -> Any:
        stride = self.scalar.arrays[element.array].strides[self.plan.vector_axis]
        return self._address(element, vector, time).load(self.plan.lanes, step=stride)

    def _store(self, element: Element, vector: int, value: Any, time: Int | int = 0) -> None:
        stride = self.scalar.arrays[element.array].strides[self.plan.vector_axis]
        self._put(self._address(element, vector, time), value, stride or 1)

    def _address(self, element: Element, vector: int, time: Int | int = 0) -> Memory:
        array, plan = self.scalar.arrays[element.array], self.plan
        memory = [*self.task.operands, *self.task.results][element.array]
        for index, stride in zip([*self.corner, time], [*array.strides, array.time_stride]):
            memory += index * stride if stride else 0
        offset = plan.vector_offsets[vector] * array.strides[plan.group_axis]
        return memory + (offset + element.offset)

    def _lines(self, array: int, vector: int) -> _Lines:
        size, plan = self.scalar.arrays[array].item_size, self.plan
        first = self._scratch(array, array, self.slot * size, 0) + vector * plan.lanes * size
        return _Lines(first.code, first.pointer, first.dtype, size)

    def _each_lane(self, array: int, line: int, vector: int) -> Iterator[tuple[Any, Any, int]]:
        """Where a lane's item of an array is, where its line is, and their size in bytes."""
        lines, stride = self._lines(line, vector), self.scalar.arrays[array].strides
        with self.task.code.loop(0, self.plan.lanes) as lane:
            item = self._address(Element(array, 0), vector) + lane * stride[self.plan.vector_axis]
            yield (
                item.pointer,
                (lines + lane * lines.size).pointer,
                lines.size * item.dtype.itemsize,
            )

    def _saved(self, element: Element, vector: int) -> Memory:
        return self._scratch(element, element.array, self.slot, vector)

    def _buffered(self, element: Element, vector: int, step: Int | int) -> Memory:
        column = step * self.scalar.arrays[element.array].item_size + element.offset
        return self._scratch(element.array, element.array, column, vector)

    def _scratch(self, key: Any, array: int, column: Int | int, vector: int) -> Memory:
        memory = (self.task.scratch + self.places[key]).viewed_as(self.scalar.arrays[array].dtype)
        return memory + column * self.plan.group_lanes + vector * self.plan.lanes
