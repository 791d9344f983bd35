"""One pass of a small stencil over its domain, reading the arrays where they lie.

The body is emitted twice. The interior version has plain loads and no boundary arithmetic. The
border version is right for any vector, and serves the ends of rows and the outer rows.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from jaxstencil._base.sizes import round_up
from jaxstencil._compiler.scalar.stencil import ScalarKernel
from jaxstencil._ir.kernel import Kernel, Point, Position, Span, Tap, Within
from jaxstencil._ir.program import Node
from jaxstencil.lowering import registry
from jaxstencil.lowering.llvm import native
from jaxstencil.lowering.llvm.boundary import Line, both, has_source, source_index
from jaxstencil.lowering.llvm.builder import I32, Int
from jaxstencil.lowering.llvm.emit import check_size, emit
from jaxstencil.lowering.llvm.invariants import Invariants
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.one_pass.results import Results
from jaxstencil.lowering.llvm.one_pass.schedule import Schedule, schedule


def run(kernel: Kernel, arrays: Sequence[Any], scalar: ScalarKernel) -> list[Any]:
    check_size(scalar.writes)
    arrays = [*arrays, *scalar.shared]
    plan = schedule(kernel, arrays, check_size(scalar.interior_writes))
    registry.note(plan)
    nodes = scalar.writes + scalar.interior_writes
    invariants = Invariants.of(nodes, lambda point: not point.read.spans)
    emit_task = lambda task: _emit_task(task, kernel, arrays, scalar, plan, invariants)
    return Results.call(emit_task, kernel, plan, arrays, invariants.scratch_bytes)


def _emit_task(
    task: native.Task,
    kernel: Kernel,
    arrays: Sequence[Any],
    scalar: ScalarKernel,
    plan: Schedule,
    invariants: Invariants,
) -> None:
    code, lanes = task.code, plan.lanes
    address = lambda point: task.operands[point.read.operand] + point.element
    known = invariants.emit(task.scratch, lanes, address)
    results = Results(task, kernel, plan, task.scratch + invariants.scratch_bytes)
    counts = [1 if axis in plan.merged else size for axis, size in enumerate(kernel.shape)]
    counts[plan.axis] = plan.pieces

    with code.loop(*task.share(math.prod(counts), plan.tasks)) as unit:
        cell = dict(enumerate(code.unravel(unit, counts)))
        start = cell.pop(plan.axis) * plan.piece_length
        stop = (start + plan.piece_length).min(plan.row_length)
        cell = {axis: index for axis, index in cell.items() if axis not in plan.merged}
        row = _Row(task, kernel, arrays, plan, cell)

        def vector(writes: Sequence[Node], x: Int, mask: Int | None) -> None:
            with results.writing(row.cell, x, mask) as write:
                emit(
                    code,
                    lanes,
                    writes,
                    lambda node: row.read(node.params["label"], x, mask),
                    active=None if mask is None else mask.value,
                    known=known,
                    address=address,
                    write=lambda node, value: write(
                        node.params["result"], node.params["label"].first, value
                    ),
                )

        fast_start, fast_stop = _interior_vectors(scalar.interior, plan, row.cell, start, stop)
        position = code.variable(start)
        with code.forever() as leave_unless:
            if fast_start is not None:
                with code.when(position.get().equals(fast_start)):
                    with code.loop(fast_start, fast_stop, lanes) as x:
                        vector(scalar.interior_writes, x, None)
                    position.set(fast_stop)
            x = position.get()
            leave_unless(x < stop)
            vector(scalar.writes, x, code.lanes_between(None, stop - x, lanes))
            position.set(x + lanes)
        results.finish_row(row.cell)


def _interior_vectors(
    interior: Sequence[tuple[int, int]], plan: Schedule, cell: dict[int, Int], start: Int, stop: Int
) -> tuple[Any, Any]:
    """The range of a piece that whole interior vectors cover, or Nones if no row has any."""
    low, high = (end * plan.channels for end in interior[plan.axis])
    low, high = round_up(low, plan.lanes), high // plan.lanes * plan.lanes
    if low >= high or any(begin >= end for begin, end in interior):
        return None, None
    first = start.max(low)
    last = stop.min(high).max(first)
    for axis, index in cell.items():
        last = last.where((index >= interior[axis][0]) & (index < interior[axis][1]), first)
    return first, last


def index_read(
    plan: Schedule, read: Position | Within, start: Any, cell: dict[int, Int], x: Int
) -> Any:
    """For the vector at `x` in a row, with `start` in place of that of the read's span."""
    (span,), code, lanes = read.spans, x.code, plan.lanes
    if span.axis != plan.axis:
        index = cell[span.axis] * span.stride + start
        if isinstance(read, Position):
            return code.splat(code.trunc(index.value, I32), lanes)
        return code.splat(((index >= read.low) & (index < read.high)).value, lanes)
    if isinstance(read, Position):
        indices = (x + code.lane_numbers(lanes)) // plan.channels * span.stride + start
        return code.trunc(indices.value, ir.VectorType(I32, lanes))

    def first_at(end: int) -> Int:
        """The first element of the row whose index is at least `end`."""
        return (code.int(end - start).max(0) + (span.stride - 1)) // span.stride * plan.channels

    return code.lanes_between(first_at(read.low) - x, first_at(read.high) - x, lanes).value


@dataclasses.dataclass
class _Row:
    """Reads for the vectors of one row. `cell` has its index on the other axes."""

    task: native.Task
    kernel: Kernel
    arrays: Sequence[Any]
    plan: Schedule
    cell: dict[int, Int]
    _starts: dict[Any, tuple[Memory, Int | None]] = dataclasses.field(default_factory=dict)

    def read(self, point: Point, x: Int, mask: Int | None) -> Any:
        """A mask of None means an interior vector."""
        read = point.read
        if isinstance(read, Tap):
            return self._tap(read, point.element, x, mask)
        (span,) = read.spans
        return index_read(self.plan, read, span.start, self.cell, x)

    def _index(self, span: Span) -> Int:
        return self.cell[span.axis] * span.stride + span.start

    def _tap(self, tap: Tap, element: int, x: Int, mask: Int | None) -> Any:
        plan, shape = self.plan, self.arrays[tap.operand].shape
        memory, present = self._row_start(tap, is_interior=mask is None)
        memory += element
        along = next((k for k, span in enumerate(tap.spans) if span.axis == plan.axis), None)
        if along is None:
            value = memory.load(plan.lanes, step=0)
            return (
                value
                if present is None
                else memory.code.select(present.value, value, value.type(None))
            )
        span, step = tap.spans[along], math.prod(shape[along + 1 :]) // plan.channels
        first = x * span.stride + span.start * plan.channels
        if mask is None:
            return (memory + first * step).load(plan.lanes, step=step * span.stride)
        rules = self.kernel.extensions[tap.operand][along]
        line = Line(
            memory, shape[along], rules, span.touched(self.kernel.shape), plan.channels, step
        )
        mask = mask if present is None else mask & present
        return line.load(first, plan.lanes, mask, span.stride)

    def _row_start(self, tap: Tap, *, is_interior: bool) -> tuple[Memory, Int | None]:
        """Where the row that a tap reads begins, and whether there is one and not just zeros."""
        key = tap.operand, is_interior, tuple(s for s in tap.spans if s.axis in self.cell)
        if key not in self._starts:
            memory, present = self.task.operands[tap.operand], None
            shape = self.arrays[tap.operand].shape
            for k, (span, rules) in enumerate(zip(tap.spans, self.kernel.extensions[tap.operand])):
                if span.axis in self.cell:
                    index, touched = self._index(span), span.touched(self.kernel.shape)
                    if not is_interior and (touched[0] < 0 or touched[1] >= shape[k]):
                        present = both(present, has_source(index, shape[k], rules, touched))
                        index = source_index(index, shape[k], rules)
                    memory += index * math.prod(shape[k + 1 :])
            self._starts[key] = memory, present
        return self._starts[key]
