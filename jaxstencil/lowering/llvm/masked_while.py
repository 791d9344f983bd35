"""Masked loops, and branches that hold them. A few vectors of lanes run until they finish."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from jaxstencil._base.sizes import ceil_div, floor_power_of_two
from jaxstencil._compiler.scalar.masked_while import FlatFlow, lower_with
from jaxstencil._ir import jaxprs
from jaxstencil._ir.control.flow import Flow, Loop, Rewind
from jaxstencil._ir.control.lanes import Lanes
from jaxstencil._ir.program import Node, chain_of, in_order
from jaxstencil.lowering import registry
from jaxstencil.lowering.llvm import host, native
from jaxstencil.lowering.llvm.builder import Int
from jaxstencil.lowering.llvm.emit import check_size, emit_together
from jaxstencil.lowering.llvm.invariants import Invariants

# Trip counts are not known, so the work is sized as if there were this many.
_TYPICAL_TRIPS = 64
_SMALL_PROGRAM, _LARGE_PROGRAM, _SLOW_TO_COMPILE = 100, 1000, 12_000
_FEW_LANES, _FEW_VALUES, _MANY_VALUES = 8, 12, 48


@dataclasses.dataclass(frozen=True)
class Schedule:
    lanes: int
    vectors: int
    tasks: int

    @classmethod
    def of(cls, flat: FlatFlow) -> Schedule:
        operations = check_size(flat.outputs)
        if operations > (_LARGE_PROGRAM if flat.count < _FEW_LANES else _SLOW_TO_COMPILE):
            registry.prefer_another(f"XLA compiles these {operations} operations far sooner")
        lanes = host.target().lanes(node.dtype for node in in_order(flat.outputs))
        lanes = min(lanes, floor_power_of_two(flat.count))
        # More vectors fill one another's waits, until they run out of registers.
        has_room = host.target().vector_bits == 512 or _is_one_chain(flat.outputs)
        is_small = has_room and operations <= _SMALL_PROGRAM
        vectors = 4 if is_small else 2 if operations <= _LARGE_PROGRAM else 1
        vectors = min(vectors, flat.count // lanes)
        work = flat.count * operations * _TYPICAL_TRIPS
        return cls(lanes, vectors, native.task_count(work, flat.count // (lanes * vectors)))


def _is_one_chain(outputs: Sequence[Node]) -> bool:
    """Whether most operations in the loops wait for the one before, and so need few registers."""
    count, depth = chain_of(node for node in in_order(outputs) if node.loops and node.args)
    return count < 2.5 * depth


def lower(*arrays: Any, flow: Flow, lanes: Lanes) -> list[Any]:
    _check_worthwhile(flow, math.prod(lanes.shape()))
    return lower_with(_call, "llvm", arrays, flow, lanes)


def _check_worthwhile(flow: Flow, count: int) -> None:
    """XLA fills its vectors from a lane's own arrays, if they are large or the lanes are few."""
    nested = (eqn.params.get("flow") for eqn in jaxprs.equations(flow.jaxprs))
    for loop in (x for x in [flow, *nested] if isinstance(x, Loop)):
        size = sum(aval.size for aval in loop.results)
        size += sum(aval.size for aval in loop.state) if isinstance(loop, Rewind) else 0
        if size > (_FEW_VALUES if count < _FEW_LANES else _MANY_VALUES):
            registry.prefer_another(f"XLA is faster on {count} lanes of {size} values")


def _call(flat: FlatFlow) -> list[Any]:
    schedule = Schedule.of(flat)
    registry.note(schedule)
    invariants = Invariants.of(flat.outputs, lambda element: element.step == 0)
    return native.call(
        lambda task: _emit_task(task, flat, schedule, invariants),
        flat.operands,
        flat.results,
        tasks=schedule.tasks,
        scratch_bytes=invariants.scratch_bytes,
        may_be_long=schedule.tasks > 1,
    )


def _emit_task(
    task: native.Task, flat: FlatFlow, schedule: Schedule, invariants: Invariants
) -> None:
    code, lanes, group = task.code, schedule.lanes, schedule.lanes * schedule.vectors
    address = lambda x: task.operands[x.array] + x.offset
    known = invariants.emit(task.scratch, lanes, address)

    def load(first: Int, node: Node) -> Any:
        x = node.params["label"]
        return (task.operands[x.array] + first * x.step + x.offset).load(lanes, step=x.step)

    # The last task also takes what is left over, as a group that overlaps the one before it.
    start, stop = task.share(flat.count // group, schedule.tasks)
    stop = stop.where(stop < flat.count // group, ceil_div(flat.count, group))
    with code.loop(start, stop) as index:
        first = (index * group).min(flat.count - group)
        firsts = [first + i * lanes for i in range(schedule.vectors)]
        loads = [functools.partial(load, first) for first in firsts]
        results = emit_together(code, lanes, flat.outputs, loads, known=known, address=address)
        for x, vectors in zip(flat.places, results):
            for first, vector in zip(firsts, vectors):
                (task.results[x.array] + first * x.step + x.offset).store(vector, step=x.step)
