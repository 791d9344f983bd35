"""Takes one block through the steps of one launch.

The block is flat, in row-major order. On an axis that wraps, it goes on past the ends of the grid.
On any other, its cells outside the grid hold nothing, and reads of them are never used.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from jaxstencil._ir.index import Indices
from jaxstencil._ir.pipeline import Cell, Field, Operand, Parameter, Planes, nodes_of
from jaxstencil._ir.program import Node
from jaxstencil.lowering.triton import cells as at
from jaxstencil.lowering.triton.emit import emit
from jaxstencil.lowering.triton.launch import Block
from jaxstencil.lowering.triton.memory import Memory, all_of
from jaxstencil.lowering.triton.source import Value
from jaxstencil.lowering.triton.step_tiling import StepTiling


class StepBlock:
    """The block's first operands are the state. Its results are the state, then the readings."""

    def __init__(self, block: Block, tiling: StepTiling, operands: Sequence[Memory]):
        self.block, self.code, self.tiling = block, block.code, tiling
        self.pipeline, self.operands = tiling.pipeline, operands
        self.size = math.prod(tiling.extents)
        self.flat = self.code.arange(self.size)
        self.local = self.code.unravel(self.flat, tiling.extents)
        place = self.code.unravel(block.index, tiling.counts)
        self.cells = [
            i * owned - low + local
            for i, owned, (low, _), local in zip(place, tiling.owned, tiling.margins, self.local)
        ]
        self.in_grid = [
            cell.modulo(size) if axis in self.pipeline.wraps else cell
            for axis, (cell, size) in enumerate(zip(self.cells, self.pipeline.shape))
        ]

    def emit(self, steps: Value, first_row: Value, reverse: bool) -> None:
        code, pipeline = self.code, self.pipeline
        state = {
            field: code.variable(self._load(memory, planes.shape, indices, field), [self.size])
            for planes, memory in zip(pipeline.state, self.block.operands)
            for indices, field in planes.fields.items()
        }
        fixed = {f: self._load_field(f, first_row) for f in pipeline.loaded if f.is_fixed}
        with code.loop(0, steps) as level:
            row = first_row - level if reverse else first_row + level
            values = {field: variable.get() for field, variable in state.items()} | fixed
            values |= {f: self._load_field(f, row) for f in pipeline.loaded if not f.is_fixed}
            for stage in pipeline.stages:
                read = lambda node: self._read(node, values, row)
                address = lambda label: self._operand(label.operand, row)
                made = emit(code, [self.size], nodes_of(stage), read, address=address)
                values.update(zip(stage, made))
            for reading, table in zip(pipeline.readings, self.block.results[len(pipeline.state) :]):
                self._store(table + row * math.prod(reading.array.shape), reading.array, values)
            for field, variable in state.items():
                assert field.earlier is not None
                variable.set(values[field.earlier])
        last = {field: variable.get() for field, variable in state.items()}
        for planes, memory in zip(pipeline.state, self.block.results):
            self._store(memory, planes, last)

    def _read(self, node: Node, values: Mapping[Field, Value], row: Value) -> Value:
        label = node.params["label"]
        if isinstance(label, Parameter):
            return (self._operand(label.operand, row) + label.element).load()
        if not isinstance(label, Cell):
            return at.position(label, self.in_grid)
        if not any(label.offsets):
            return values[label.field]
        extents = self.tiling.extents
        source = self.flat + sum(
            k * math.prod(extents[a + 1 :]) for a, k in enumerate(label.offsets)
        )
        # What comes round from the other end of the block lands only in its margins.
        return values[label.field].broadcast_to([self.size]).gather(source & (self.size - 1), 0)

    def _operand(self, operand: Operand, row: Value) -> Memory:
        memory = self.operands[operand.index]
        return memory + row * math.prod(operand.shape) if operand.timed else memory

    def _load_field(self, field: Field, row: Value) -> Value:
        assert field.operand is not None
        return self._load(
            self._operand(field.operand, row), field.operand.shape, field.indices, field
        )

    def _load(self, array: Memory, shape: Sequence[int], indices: Indices, field: Field) -> Value:
        memory = at.address(array, shape, indices, self.in_grid)
        return memory.load(at.is_in(field.box, self.in_grid))

    def _store(self, array: Memory, planes: Planes, values: Mapping[Field, Value]) -> None:
        owned = [(low, low + n) for (low, _), n in zip(self.tiling.margins, self.tiling.owned)]
        mask = all_of(at.is_in(tuple(owned), self.local), at.is_in(planes.box, self.cells))
        for indices, field in planes.fields.items():
            at.address(array, planes.shape, indices, self.cells).store(values[field], mask)
