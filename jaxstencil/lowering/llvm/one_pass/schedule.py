"""How one pass of a stencil over its domain is divided into vectors, rows and tasks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jaxstencil._base.sizes import ceil_div
from jaxstencil._ir.kernel import Kernel, Span, Tap
from jaxstencil.lowering.llvm import host, native

_LONGEST_PIECE = 16384


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Vectors run along `axis`, and through the `merged` axes after it, which have no offsets.

    A *row* is the cells with the same index on every other axis. It is cut into `pieces`, and each
    task takes a run of those.
    """

    lanes: int
    axis: int
    merged: tuple[int, ...]
    channels: int
    row_length: int
    piece_length: int
    pieces: int
    tasks: int

    def __str__(self) -> str:
        along = f"axes {(self.axis, *self.merged)}" if self.merged else f"axis {self.axis}"
        return f"{self.lanes} lanes along {along}, {self.tasks} task{'s' * (self.tasks > 1)}"


def direction(
    kernels: Sequence[tuple[Kernel, Sequence[Any]]], lanes: int
) -> tuple[int, tuple[int, ...]]:
    """The `axis` and the `merged` axes for some kernels, each with its operands. The last leads."""
    shape = kernels[-1][0].shape
    axis = last = len(shape) - 1
    while axis > 0 and math.prod(shape[axis:]) < 16 * lanes:
        if not all(_can_merge(kernel, operands, axis) for kernel, operands in kernels):
            break
        axis -= 1
    # Gathering along a long axis beats leaving most lanes empty.
    if 4 * math.prod(shape[axis:]) <= min(lanes, max(shape)):
        return max(a for a in range(last + 1) if shape[a] >= min(lanes, max(shape))), ()
    return axis, tuple(range(axis + 1, last + 1))


def task_count(kernel: Kernel, work: float, units: int) -> int:
    tasks, cells = native.task_count(work, units), math.prod(kernel.shape)
    for result, kept in zip(kernel.results, kernel.kept):
        if len(kept) < len(kernel.shape):
            # Each task has its own copy of a sum, and the copies should not outgrow the domain.
            tasks = min(tasks, max(2, cells // max(math.prod(result.shape), 1)))
    return tasks


def schedule(kernel: Kernel, operands: Sequence[Any], operations: int) -> Schedule:
    shape = kernel.shape
    lanes = host.target().lanes(x.dtype for x in [*operands, *kernel.results])
    axis, merged = direction([(kernel, operands)], lanes)
    channels = math.prod(shape[a] for a in merged)
    row_length, cells = shape[axis] * channels, math.prod(shape)
    pieces = ceil_div(row_length, _LONGEST_PIECE)
    piece_length = ceil_div(row_length, pieces * lanes) * lanes
    tasks = task_count(kernel, cells * (operations + 4), cells // row_length * pieces)
    return Schedule(lanes, axis, merged, channels, row_length, piece_length, pieces, tasks)


def _can_merge(kernel: Kernel, operands: Sequence[Any], axis: int) -> bool:
    """Whether everything sees `axis` as consecutive channels of the cells of the axis before."""
    if any((axis in kept) != (axis - 1 in kept) for kept in kernel.kept):
        return False
    for read in kernel.reads:
        spans = {span.axis: span for span in read.spans}
        if not isinstance(read, Tap):
            if axis in spans or any(span.stride != 1 for span in read.spans):
                return False
        elif axis in spans or axis - 1 in spans:
            sizes = dict(zip(spans, operands[read.operand].shape))
            is_plain = spans.get(axis) == Span(axis) and sizes[axis] == kernel.shape[axis]
            if not is_plain or axis - 1 not in spans or spans[axis - 1].stride != 1:
                return False
    return True
