"""How a recurrence is divided into vectors, tiles and tasks. No choice here changes a result."""

from __future__ import annotations

import dataclasses
import math

from jaxstencil._base.sizes import ceil_div, floor_power_of_two
from jaxstencil._compiler.scalar.recurrence import ScalarRecurrence
from jaxstencil._ir import graph
from jaxstencil._ir.program import Node, in_order
from jaxstencil._ir.recurrence import Recurrence
from jaxstencil.lowering.llvm import host, native
from jaxstencil.lowering.llvm.emit import STEADY

# A core finishes about this many independent operations in the time that one result takes.
_OPERATIONS_IN_FLIGHT = 8
_MOST_VECTORS = 8
# Past this many in a group's step, further vectors only add spills and time to compile.
_MOST_OPERATIONS = 256
# More rows than this at once, in all arrays, are more than the prefetchers and cache ways follow.
_MOST_ROWS = 16
# The buffers of one tile, which share the first-level cache with the rows that they mirror.
_TILE_BYTES = 8192
# Where lanes are contiguous, each step of a tile is a row of its own in every array.
_STEPS_ACROSS_ROWS = 4
_LARGE_STATE = 20
# A state of more values than this in registers takes LLVM many seconds.
_MOST_COMPILED = 400
_FREE_IN_VECTORS = STEADY | {"input", "is_finite", "xor"}
# What XLA takes to start on an operation, by the first word of its name, where that is much.
_TO_START = {"cond": 200, "dot": 200, "reduce": 25, "scan": 200, "while": 200}


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A *group* of vectors steps together, to hide the latency of each. A *block* of groups, side
    by side along `vector_axis`, goes through one *tile* of steps before it starts on the next.

    Where the lanes do not divide evenly, the last vector or group overlaps the one before. Both
    compute the same values, so nothing needs a mask.
    """

    vector_axis: int
    lanes: int
    computed_lanes: int
    group_axis: int
    vector_offsets: tuple[int, ...]  # along `group_axis`
    group_shape: tuple[int, ...]
    group_counts: tuple[int, ...]
    overlaps: bool
    block_groups: int
    tile_steps: int
    transposed: tuple[int, ...]  # the arrays whose time axis is the contiguous one
    tasks: int

    @property
    def block_counts(self) -> list[int]:
        counts = list(self.group_counts)
        counts[self.vector_axis] = ceil_div(counts[self.vector_axis], self.block_groups)
        return counts

    @property
    def group_lanes(self) -> int:
        return self.lanes * len(self.vector_offsets)


def is_faster_on_xla(recurrence: Recurrence, scalar: ScalarRecurrence, operations: int) -> bool:
    """Native vectors run along the lanes, and XLA's along a large state, which it need not move.

    These are nanoseconds for one step of one lane. With several lanes, XLA does copy the state.
    """
    lanes, state = math.prod(scalar.lanes), len(scalar.updates)
    if state > _MOST_COMPILED:
        return True
    steps = graph.steps_behind(recurrence.body)
    calls = sum(_TO_START.get(step.name.partition("_")[0], 0.5) for step in steps)
    xla = 25 + calls + 0.05 * operations + (0.1 if lanes == 1 else 0.5) * state
    return state >= _LARGE_STATE and xla < 0.4 * (
        state / min(lanes, 4) + operations / min(lanes, 8)
    )


def schedule(scalar: ScalarRecurrence, operations: int) -> Schedule:
    sizes, arrays = scalar.lanes, scalar.arrays
    widest = host.target().lanes(node.dtype for node in in_order(scalar.body))
    vector_axis = _vector_axis(scalar, widest)
    lanes = min(widest, sizes[vector_axis])
    along = [arrays[i] for i in scalar.streams if arrays[i].strides[vector_axis]]
    transposed = tuple(
        i
        for i in scalar.streams
        if arrays[i] in along and arrays[i].time_stride == arrays[i].item_size
    )
    if transposed:
        lanes = floor_power_of_two(lanes)

    work = math.prod(sizes) * scalar.length * (operations + 4 * len(scalar.streams))
    # A narrow vector takes as long as a full one.
    threads = native.task_count(work * widest / lanes, host.cores())
    widths = [lanes if axis == vector_axis else 1 for axis in range(len(sizes))]
    vectors = [ceil_div(size, width) for size, width in zip(sizes, widths)]
    wanted = min(_vectors_to_hide_latency(scalar, operations), math.prod(vectors) // threads)
    if transposed:
        wanted = min(wanted, _MOST_ROWS // (lanes * max(2, len(transposed))))
    wanted = max(1, wanted)
    group_axis = max(
        range(len(sizes)), key=lambda a: (min(vectors[a], wanted), a == vector_axis, a)
    )
    width, size = widths[group_axis], sizes[group_axis]
    groups = ceil_div(vectors[group_axis], wanted)
    offsets = tuple(
        min(k * width, size - width) for k in range(ceil_div(vectors[group_axis], groups))
    )
    group_shape = [*widths[:group_axis], offsets[-1] + width, *widths[group_axis + 1 :]]
    group_counts = [ceil_div(size, extent) for size, extent in zip(sizes, group_shape)]

    group_lanes = lanes * len(offsets)
    if transposed:
        block_groups = 1
        step_bytes = sum(arrays[i].item_size * arrays[i].dtype.itemsize for i in transposed)
        tile_steps = max(lanes, floor_power_of_two(_TILE_BYTES // (step_bytes * group_lanes)))
    else:
        state_bytes = group_lanes * sum(node.dtype.itemsize for node in scalar.updates.values())
        lines = [arrays[line.array] for line in scalar.lines]
        state_bytes += group_lanes * sum(x.item_size * x.dtype.itemsize for x in lines)
        block_groups = _block_groups(group_counts, vector_axis, state_bytes, threads)
        tile_steps = _STEPS_ACROSS_ROWS if block_groups > 1 else scalar.length
    plan = Schedule(
        vector_axis,
        lanes,
        lanes if lanes > 1 else _lanes_for_one(scalar),
        group_axis,
        offsets,
        tuple(group_shape),
        tuple(group_counts),
        math.prod(group_counts) * group_lanes > math.prod(sizes),
        block_groups,
        min(tile_steps, scalar.length),
        transposed,
        tasks=1,
    )
    tasks = native.task_count(work * widest / lanes, math.prod(plan.block_counts))
    return dataclasses.replace(plan, tasks=tasks)


def _lanes_for_one(scalar: ScalarRecurrence) -> int:
    """x86 chooses between two scalar floats with a branch, which data can make it mispredict."""
    nodes = in_order(scalar.body)
    has_choice = any(node.op == "select_n" and node.dtype.kind == "f" for node in nodes)
    if not has_choice or scalar.lines or any(node.op not in _FREE_IN_VECTORS for node in nodes):
        return 1
    return 16 // max(4, *(node.dtype.itemsize for node in nodes))


def _vector_axis(scalar: ScalarRecurrence, widest: int) -> int:
    """The lane axis with the cheapest steps, counting a gather as one operation for each lane."""

    def cost(axis: int) -> float:
        lanes, total = min(widest, scalar.lanes[axis]), 4.0 + len(scalar.updates)
        for array in (scalar.arrays[i] for i in scalar.streams):
            if array.strides[axis] > 1:
                is_row = array.time_stride == array.item_size
                total += array.item_size * (3 if is_row else 2 * lanes)
        return total / lanes

    return min(reversed(range(len(scalar.lanes))), key=cost)


def _vectors_to_hide_latency(scalar: ScalarRecurrence, operations: int) -> int:
    """Enough to keep the core busy while the longest chain from one state to the next runs."""
    depths: dict[Node, int] = {}
    for node in in_order(scalar.updates.values()):
        if node.op == "input" and node.params["label"] in scalar.updates:
            depths[node] = 0
        elif earlier := [depths[arg] for arg in node.args if arg in depths]:
            depths[node] = max(earlier) + 1
    # With several states, parts of that chain overlap with those of the next step.
    chain = max(depths.values(), default=0) / math.sqrt(max(1, len(scalar.updates)))
    busy = round(_OPERATIONS_IN_FLIGHT * chain / max(1, operations))
    return floor_power_of_two(min(busy, _MOST_VECTORS, _MOST_OPERATIONS // max(1, operations)))


def _block_groups(counts: list[int], vector_axis: int, state_bytes: int, threads: int) -> int:
    """Blocks as wide as the cache and the threads allow, since they then read long runs."""
    across = counts[vector_axis]
    fitting = max(1, host.cache_bytes(2) // 4 // max(1, state_bytes))
    blocks = max(ceil_div(across, fitting), ceil_div(threads * across, math.prod(counts)))
    return ceil_div(across, blocks)
