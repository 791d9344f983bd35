"""Takes one block through the steps of one launch.

The block is flat, in row-major order. On an axis that wraps, it goes on past the ends of the grid.
On any other, its cells outside the grid hold nothing, and reads of them are sent elsewhere.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from jaxstencil._ir.kernel import Position, Within
from jaxstencil._ir.pipeline import Cell, Field, Operand, Parameter, nodes_of
from jaxstencil._ir.program import Node
from jaxstencil.lowering.triton.boundary import source_index
from jaxstencil.lowering.triton.emit import emit
from jaxstencil.lowering.triton.launch import Block
from jaxstencil.lowering.triton.memory import Memory, all_of
from jaxstencil.lowering.triton.source import Value
from jaxstencil.lowering.triton.step_tiling import StepTiling


class StepBlock:
    """The block's first operands are the state. Its results are the state, then the readings."""

    def __init__(
        self, block: Block, tiling: StepTiling, operands: Sequence[Memory], row_sizes: Sequence[int]
    ):
        self.block, self.code, self.tiling = block, block.code, tiling
        self.pipeline, self.operands, self.row_sizes = tiling.pipeline, operands, row_sizes
        self.size, self.wraps = math.prod(tiling.extents), tiling.pipeline.wrapped_axes()
        self.flat = self.code.arange(self.size)
        self.local = self.code.unravel(self.flat, tiling.extents)
        place = self.code.unravel(block.index, tiling.counts)
        self.cells = [
            i * owned - low + local
            for i, owned, (low, _), local in zip(place, tiling.owned, tiling.margins, self.local)
        ]

    def emit(self, steps: Value, first_row: Value, reverse: bool) -> None:
        code, pipeline, every_axis = self.code, self.pipeline, range(len(self.cells))
        state = {
            field: code.variable(self._load(memory, every_axis), [self.size])
            for field, memory in zip(pipeline.carried, self.block.operands)
        }
        fixed = {f: self._load_field(f, first_row) for f in pipeline.loaded if f.is_fixed}
        with code.loop(0, steps) as level:
            row = first_row - level if reverse else first_row + level
            values = {field: variable.get() for field, variable in state.items()} | fixed
            values |= {f: self._load_field(f, row) for f in pipeline.loaded if not f.is_fixed}
            for stage in pipeline.stages:
                read = lambda node: self._read(node, values, row)
                values.update(zip(stage, emit(code, [self.size], nodes_of(stage), read)))
            for reading, table in zip(pipeline.readings, self.block.results[len(state) :]):
                self._store(table + row * math.prod(pipeline.shape), values[reading.field])
            for field, variable in state.items():
                assert field.earlier is not None
                variable.set(values[field.earlier])
        for variable, memory in zip(state.values(), self.block.results):
            self._store(memory, variable.get())

    def _read(self, node: Node, values: Mapping[Field, Value], row: Value) -> Value:
        label = node.params["label"]
        if isinstance(label, Parameter):
            return (self._operand(label.operand, row) + label.element).load()
        if isinstance(label, Cell):
            return self._neighbour(values[label.field], label)
        read: Position | Within = label.read
        index = self._in_grid(read.spans[0].axis) + read.spans[0].start
        if isinstance(read, Position):
            return index.astype(np.int32)
        return (index >= read.low) & (index < read.high)

    def _neighbour(self, value: Value, cell: Cell) -> Value:
        if not any(cell.offsets):
            return value
        source, present = self.flat, None
        for axis, offset in enumerate(cell.offsets):
            moved: Value | int = offset
            if offset and axis not in self.wraps:
                size, rule = self.pipeline.shape[axis], cell.field.home.rules[axis, offset > 0]
                touched = offset, size - 1 + offset
                index, inside = source_index(self.cells[axis] + offset, size, (rule, rule), touched)
                moved = offset if rule == "zero" else index - self.cells[axis]
                present = all_of(present, inside)
            source += moved * math.prod(self.tiling.extents[axis + 1 :])
        # What comes round from the other end of the block lands only in its margins.
        found = value.broadcast_to([self.size]).gather(source & (self.size - 1), 0)
        return found if present is None else found.where(present, 0)

    def _in_grid(self, axis: int) -> Value:
        size = self.pipeline.shape[axis]
        return self.cells[axis].modulo(size) if axis in self.wraps else self.cells[axis]

    def _operand(self, operand: Operand, row: Value) -> Memory:
        memory = self.operands[operand.index]
        return memory + row * self.row_sizes[operand.index] if operand.timed else memory

    def _load_field(self, field: Field, row: Value) -> Value:
        assert field.operand is not None
        return self._load(self._operand(field.operand, row), field.axes)

    def _load(self, memory: Memory, axes: Sequence[int]) -> Value:
        sizes, mask = [self.pipeline.shape[axis] for axis in axes], None
        for k, axis in enumerate(axes):
            memory += self._in_grid(axis) * math.prod(sizes[k + 1 :])
            if axis not in self.wraps:
                mask = all_of(mask, self.cells[axis] >= 0, self.cells[axis] < sizes[k])
        return memory.load(mask)

    def _store(self, memory: Memory, value: Value) -> None:
        shape, mask = self.pipeline.shape, None
        for axis, (local, (low, _)) in enumerate(zip(self.local, self.tiling.margins)):
            memory += self.cells[axis] * math.prod(shape[axis + 1 :])
            is_owned = (local >= low) & (local < low + self.tiling.owned[axis])
            mask = all_of(mask, is_owned, self.cells[axis] < shape[axis])
        memory.store(value, mask)
