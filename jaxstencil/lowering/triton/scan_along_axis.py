"""A recurrence as one kernel, in which each thread keeps one lane's state in registers.

Steps go in tiles whose inputs are all loaded first, so that a thread waits for memory once for each
tile. Where time is the contiguous axis, a tile also uses the whole of each sector that it fetches.
A large state is updated where it ends up, in the results.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jaxstencil._base.sizes import ceil_div
from jaxstencil._compiler.scalar.recurrence import Element, ScalarRecurrence, scalarize_recurrence
from jaxstencil._ir.recurrence import Recurrence
from jaxstencil.lowering import registry
from jaxstencil.lowering.storage import on_plain_recurrence
from jaxstencil.lowering.triton import launch
from jaxstencil.lowering.triton.emit import check_size, emit
from jaxstencil.lowering.triton.memory import Memory
from jaxstencil.lowering.triton.source import Value

_WARP = 32
_MOST_STEPS = 8
# What one tile may hold, so that it stays in registers and compiles quickly.
_MOST_LOADS, _MOST_OPERATIONS = 32, 256


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A program is one warp, so lanes spread over as many multiprocessors as they can."""

    programs: int
    tile_steps: int


@on_plain_recurrence
def lower(*arrays: Any, recurrence: Recurrence, interpret: bool) -> list[Any]:
    scalar = scalarize_recurrence(recurrence, arrays, "triton")
    plan = _schedule(scalar, check_size(scalar.body))
    registry.note(plan)
    results = launch.call(
        lambda block: _emit_block(block, scalar, plan),
        scalar.operands,
        recurrence.results,
        name="scan_along_axis",
        programs=plan.programs,
        interpret=interpret,
        warps=1,
        # A step must round alike in a tile and after the last one, wherever a chunk ends.
        fuses_products=False,
        largest_index=max(scalar.length, math.prod(scalar.lanes)),
    )
    return scalar.finished(results)


def _schedule(scalar: ScalarRecurrence, operations: int) -> Schedule:
    loads = sum(1 for x in scalar.inputs if scalar.arrays[x.array].time_stride)
    steps = min(_MOST_STEPS, _MOST_LOADS // max(1, loads), _MOST_OPERATIONS // max(1, operations))
    return Schedule(ceil_div(math.prod(scalar.lanes), _WARP), max(1, min(steps, scalar.length)))


def _emit_block(block: launch.Block, scalar: ScalarRecurrence, plan: Schedule) -> None:
    code, count = block.code, math.prod(scalar.lanes)
    lane = block.index * _WARP + code.arange(_WARP)
    # Threads past the last lane repeat its work, so their loads are safe and their loops end.
    is_real, coordinates = lane < count, code.unravel(lane.min(count - 1), scalar.lanes)
    origins = [
        memory + sum(i * stride for i, stride in zip(coordinates, array.strides) if stride)
        for memory, array in zip([*block.operands, *block.results], scalar.arrays)
    ]

    def address(element: Element, time: Value | int = 0) -> Memory:
        stride = scalar.arrays[element.array].time_stride
        return origins[element.array] + (time * stride + element.offset)

    streamed = [x for x in scalar.inputs if scalar.arrays[x.array].time_stride]
    constants = {x: address(x).load() for x in scalar.inputs if x not in streamed}
    state = {x: code.variable(address(x).load(), (_WARP,)) for x in scalar.updates}
    lines = {line.array: origins[line.final] for line in scalar.lines}
    for array, kept in lines.items():
        with code.loop(0, scalar.arrays[array].item_size) as k:
            (kept + k).store((origins[array] + k).load(), is_real)

    def advance(steps: Sequence[Value]) -> None:
        times = [scalar.length - 1 - step if scalar.reverse else step for step in steps]
        loaded = [{x: address(x, time).load() for x in streamed} for time in times]
        known = {**constants, **{x: variable.get() for x, variable in state.items()}}
        for time, inputs in zip(times, loaded):
            known.update(inputs)
            values = emit(
                code,
                (_WARP,),
                scalar.body,
                lambda node: known[node.params["label"]],
                active=is_real if lines else None,
                address=lambda element: lines.get(element.array) or address(element),
            )
            for line, index, value in scalar.writes(values):
                (lines[line.array] + index).store(value, is_real)
            known.update(zip(state, values))
            for element, value in zip(scalar.outputs, values[len(state) :]):
                address(element, time).store(value, is_real)
        for element, variable in state.items():
            variable.set(known[element])

    whole = scalar.length - scalar.length % plan.tile_steps
    with code.loop(0, whole, plan.tile_steps) as first:
        advance([first + k for k in range(plan.tile_steps)])
    if whole < scalar.length:
        with code.loop(whole, scalar.length) as step:
            advance([step])
    for element, final in scalar.finals.items():
        address(final).store(state[element].get(), is_real)
