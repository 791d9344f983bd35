"""One pass of a stencil over its domain.

The body is emitted twice. The interior version has plain loads and no boundary arithmetic. The
border version is right for any vector, and serves the ends of rows and the outer rows.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
from llvmlite import ir

from jaxstencil._base.sizes import round_up
from jaxstencil._compiler.scalar.stencil import ScalarKernel, points_of, scalarize_kernel
from jaxstencil._ir.kernel import Kernel, Point, Position, Span, Tap
from jaxstencil._ir.kernel_view import on_kernel
from jaxstencil._ir.program import Node
from jaxstencil.lowering import registry
from jaxstencil.lowering.llvm import native
from jaxstencil.lowering.llvm.boundary import Line, both, has_source, source_index
from jaxstencil.lowering.llvm.builder import I32, Int
from jaxstencil.lowering.llvm.emit import check_size, emit
from jaxstencil.lowering.llvm.invariants import Invariants
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.sweep_results import Results
from jaxstencil.lowering.llvm.sweep_schedule import Sweep, schedule
from jaxstencil.lowering.llvm.sweep_staging import RowCopy, Staging


@on_kernel
def lower(*arrays: Any, kernel: Kernel) -> list[Any]:
    scalar = scalarize_kernel(kernel, arrays, "llvm")
    border, interior = _flat(scalar.results), _flat(scalar.interior_results)
    check_size(border)
    sweep = schedule(kernel, arrays, check_size(interior))
    registry.note(sweep)
    invariants = Invariants.of(border + interior, lambda point: not point.read.spans)
    staging = Staging.of(points_of(border), arrays, sweep)
    is_sum = [len(kept) < len(kernel.shape) for kept in kernel.kept]
    shapes = [
        jax.ShapeDtypeStruct((sweep.tasks,) * summed + result.shape, result.dtype)
        for result, summed in zip(kernel.results, is_sum)
    ]
    results = native.call(
        lambda task: _emit_task(task, kernel, arrays, scalar, sweep, invariants, staging),
        arrays,
        shapes,
        tasks=sweep.tasks,
        scratch_bytes=invariants.scratch_bytes
        + staging.scratch_bytes
        + Results.scratch_bytes(kernel, sweep),
    )
    return [x.sum(0, dtype=x.dtype) if summed else x for x, summed in zip(results, is_sum)]


def _flat(results: Sequence[Sequence[Node]]) -> list[Node]:
    return [node for result in results for node in result]


def _emit_task(
    task: native.Task,
    kernel: Kernel,
    arrays: Sequence[Any],
    scalar: ScalarKernel,
    sweep: Sweep,
    invariants: Invariants,
    staging: Staging,
) -> None:
    code, lanes = task.code, sweep.lanes
    known = invariants.emit(
        task.scratch, lanes, lambda point: task.operands[point.read.operand] + point.element
    )
    scratch = task.scratch + invariants.scratch_bytes
    results = Results(task, kernel, sweep, scratch + staging.scratch_bytes)
    counts = [1 if axis in sweep.merged else size for axis, size in enumerate(kernel.shape)]
    counts[sweep.axis] = sweep.pieces

    with code.loop(*task.share(math.prod(counts), sweep.tasks)) as unit:
        cell = dict(enumerate(code.unravel(unit, counts)))
        start = cell.pop(sweep.axis) * sweep.piece_length
        stop = (start + sweep.piece_length).min(sweep.row_length)
        cell = {axis: index for axis, index in cell.items() if axis not in sweep.merged}
        row = _Row(task, kernel, arrays, sweep, cell, staging, scratch)

        def vector(nodes: Sequence[Sequence[Node]], x: Int, mask: Int | None) -> None:
            emit(
                code,
                lanes,
                _flat(nodes),
                lambda node: row.read(node.params["label"], x, mask),
                active=None if mask is None else mask.value,
                known=known,
                consume=results.writer(row.cell, x, mask),
            )

        fast_start, fast_stop = _interior_vectors(scalar.interior, sweep, row.cell, start, stop)
        position = code.variable(start)
        with code.forever() as leave_unless:
            if fast_start is not None:
                with code.when(position.get().equals(fast_start)):
                    with code.loop(fast_start, fast_stop, lanes) as x:
                        vector(scalar.interior_results, x, None)
                    position.set(fast_stop)
            x = position.get()
            leave_unless(x < stop)
            vector(scalar.results, x, code.lanes_between(None, stop - x, lanes))
            position.set(x + lanes)
        results.finish_row(row.cell)


def _interior_vectors(
    interior: Sequence[tuple[int, int]], sweep: Sweep, cell: dict[int, Int], start: Int, stop: Int
) -> tuple[Any, Any]:
    """The range of a piece that whole interior vectors cover, or Nones if no row has any."""
    low, high = (end * sweep.channels for end in interior[sweep.axis])
    low, high = round_up(low, sweep.lanes), high // sweep.lanes * sweep.lanes
    if low >= high or any(begin >= end for begin, end in interior):
        return None, None
    first = start.max(low)
    last = stop.min(high).max(first)
    for axis, index in cell.items():
        last = last.where((index >= interior[axis][0]) & (index < interior[axis][1]), first)
    return first, last


@dataclasses.dataclass
class _Row:
    """Reads for the vectors of one row. `cell` has its index on the other axes."""

    task: native.Task
    kernel: Kernel
    arrays: Sequence[Any]
    sweep: Sweep
    cell: dict[int, Int]
    staging: Staging
    scratch: Memory
    _copies: dict[RowCopy, Memory] = dataclasses.field(default_factory=dict)
    _starts: dict[Any, tuple[Memory, Int | None]] = dataclasses.field(default_factory=dict)

    def read(self, point: Point, x: Int, mask: Int | None) -> Any:
        """A mask of None means an interior vector."""
        read, code, sweep = point.read, self.task.code, self.sweep
        if isinstance(read, Tap):
            return self._tap(read, point.element, x, mask, self.staging.copies.get(point))
        (span,) = read.spans
        if span.axis != sweep.axis:
            index = self._index(span)
            if isinstance(read, Position):
                return code.splat(code.trunc(index.value, I32), sweep.lanes)
            return code.splat(((index >= read.low) & (index < read.high)).value, sweep.lanes)
        if isinstance(read, Position):
            indices = (
                x + code.lane_numbers(sweep.lanes)
            ) // sweep.channels * span.stride + span.start
            return code.trunc(indices.value, ir.VectorType(I32, sweep.lanes))
        low, high = (
            -((span.start - end) // span.stride) * sweep.channels for end in (read.low, read.high)
        )
        return code.lanes_between(low - x, high - x, sweep.lanes).value

    def _index(self, span: Span) -> Int:
        return self.cell[span.axis] * span.stride + span.start

    def _tap(self, tap: Tap, element: int, x: Int, mask: Int | None, copy: RowCopy | None) -> Any:
        sweep, shape = self.sweep, self.arrays[tap.operand].shape
        memory, present = self._row_start(tap, is_interior=mask is None)
        memory += element
        along = next((k for k, span in enumerate(tap.spans) if span.axis == sweep.axis), None)
        if along is None:
            value = memory.load(sweep.lanes, step=0)
            return (
                value
                if present is None
                else memory.code.select(present.value, value, value.type(None))
            )
        span, step = tap.spans[along], math.prod(shape[along + 1 :]) // sweep.channels
        first = x * span.stride + span.start * sweep.channels
        if mask is None:
            return (memory + first * step).load(sweep.lanes, step=step * span.stride)
        rules = self.kernel.extensions[tap.operand][along]
        line = Line(
            memory, shape[along], rules, span.touched(self.kernel.shape), sweep.channels, step
        )
        if copy is None:
            mask = mask if present is None else mask & present
            return line.load(first, sweep.lanes, mask, span.stride)
        skipped = (span.start - copy.low) * sweep.channels
        if copy not in self._copies:
            touched = copy.low, line.touched[1] + copy.high - span.start
            line = dataclasses.replace(line, touched=touched)
            self._copies[copy] = copy.fill(
                self.scratch, line, first - skipped, sweep.lanes, present
            )
        return (self._copies[copy] + skipped).load(sweep.lanes, step=span.stride)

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
