"""A sweep as one kernel. Each program takes some entries of the batch through every wavefront.

A front reads earlier ones from the results in memory, which a barrier makes visible to the other
threads of the program. Programs cannot wait for one another, so one grid runs on one
multiprocessor.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstencil._base.sizes import ceil_div, steps_of
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.scalar.sweep import PRESENT, ScalarSweep, scalarize_sweep
from jaxstencil._ir.kernel import Point, Position, Within
from jaxstencil._ir.program import Node
from jaxstencil._ir.sweep import Sweep
from jaxstencil.lowering import registry
from jaxstencil.lowering.fronts import Fronts
from jaxstencil.lowering.storage import on_plain_sweep
from jaxstencil.lowering.triton import launch
from jaxstencil.lowering.triton.boundary import source_index
from jaxstencil.lowering.triton.emit import check_size, emit
from jaxstencil.lowering.triton.memory import Memory, all_of
from jaxstencil.lowering.triton.source import Value, power_of_two

_WARP, _MOST_THREADS = 32, 256
_MOST_LOADS = 400


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A program has `entries` of the batch, each with `width` cells in a front."""

    fronts: Fronts
    width: int
    entries: int
    threads: int
    programs: int

    def __str__(self) -> str:
        return f"{self.fronts}, in {self.programs} programs of {self.threads} threads"


@on_plain_sweep
def lower(*arrays: Any, sweep: Sweep, interpret: bool) -> list[Any]:
    scalar = scalarize_sweep(sweep, arrays, "triton")
    check_size(scalar.values)
    if (loads := len(scalar.taps)) > _MOST_LOADS:
        raise Unsupported(f"it unrolls to {loads} loads, and the limit is {_MOST_LOADS}")
    plan = _schedule(sweep)
    registry.note(plan)
    results = launch.call(
        lambda block: _emit_block(block, sweep, scalar, plan),
        [x for i, x in enumerate(scalar.operands) if i not in sweep.feeds],
        sweep.kernel.results,
        name="sweep",
        programs=plan.programs,
        interpret=interpret,
        warps=plan.threads // _WARP,
        # An error in the last bit is handed on, and can flip a later cell's decision.
        fuses_products=False,
        largest_index=max(plan.fronts.count, sweep.kernel.largest_index),
    )
    return results[: sweep.shown]


def _schedule(sweep: Sweep) -> Schedule:
    fronts = Fronts.of(sweep)
    batch = math.prod(fronts.sizes[axis] for axis in sweep.free_axes)
    width = math.prod(fronts.widths) // batch
    threads = min(max(power_of_two(width), _WARP), _MOST_THREADS)
    entries = min(max(threads // width, 1), batch)
    return Schedule(fronts, width, entries, threads, ceil_div(batch, entries))


def _emit_block(block: launch.Block, sweep: Sweep, scalar: ScalarSweep, plan: Schedule) -> None:
    code, shape, free = block.code, sweep.kernel.shape, sweep.free_axes
    memory = list(block.operands)
    memory[sweep.count : sweep.count] = [block.results[i] for i in sweep.fed]
    axes = [*free, *(axis for axis in range(len(shape)) if axis not in free)]
    widths = [plan.fronts.widths[axis] for axis in axes]
    share = plan.entries * plan.width
    start = block.index * share
    last = (start + share).min(math.prod(widths)) - 1

    with code.loop(0, plan.fronts.count) as time:
        with code.loop(0, share, plan.threads) as first:
            # Threads past the last cell repeat its work, so their loads are safe and loops end.
            lane = (start + first + code.arange(plan.threads)).min(last)
            places = dict(zip(axes, code.unravel(lane, widths)))
            cell = plan.fronts.cell(time, [places[a] for a in sorted(axes)], Value.min, Value.max)

            def load(node: Node) -> Value:
                if (label := node.params["label"]) is PRESENT:
                    return code.constant(True, bool)
                return _read(label, cell, sweep, scalar, memory)

            address = lambda point: memory[point.read.operand]
            values = emit(code, (plan.threads,), scalar.values, load, address=address)
            flat = sum(index * step for index, step in zip(cell, steps_of(shape)))
            for (result, element), value in zip(scalar.places, values):
                size = sweep.kernel.body[result].aval.size
                (block.results[result] + (flat * size + element)).store(value)
        code.line("tl.debug_barrier()")


def _read(
    point: Point, cell: Sequence[Value], sweep: Sweep, scalar: ScalarSweep, memory: Sequence[Memory]
) -> Value:
    read = point.read
    indices = [cell[span.axis] + span.start for span in read.spans]
    if isinstance(read, Position):
        return indices[0].astype(np.int32)
    if isinstance(read, Within):
        return (indices[0] >= read.low) & (indices[0] < read.high)
    shape, address, mask = scalar.operands[read.operand].shape, memory[read.operand], None
    for k, (span, index, step) in enumerate(zip(read.spans, indices, steps_of(shape))):
        rules, touched = sweep.kernel.extensions[read.operand][k], span.touched(sweep.kernel.shape)
        source, present = source_index(index, shape[k], rules, touched)
        address, mask = address + source * step, all_of(mask, present)
    return (address + point.element).load(mask)
