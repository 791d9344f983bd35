"""A ring's inserts and reads, as one copy of bytes for each row."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import jax

from jaxstencil._base.sizes import steps_of
from jaxstencil._base.unsupported import Unsupported
from jaxstencil.lowering.llvm import native
from jaxstencil.lowering.llvm.builder import Int
from jaxstencil.lowering.llvm.host import CACHE_LINE
from jaxstencil.lowering.llvm.mappable import Call, mappable
from jaxstencil.lowering.llvm.memory import Memory

# A read asks for about this many cache lines before it needs them, and for only the first few
# of each row: the processor follows a longer row by itself.
_LINES_AHEAD, _LINES_OF_A_ROW = 256, 16


def insert(storage: Any, rows: Any, slots: Any, *, masked: bool) -> Any:
    per_ring, capacity = slots.shape[-1], storage.shape[slots.ndim - 1]
    row_bytes = _bytes(storage.shape[slots.ndim :], storage.dtype)
    tasks = native.task_count(slots.size * row_bytes, slots.size)

    def emit(task: native.Task) -> None:
        source, target = task.operands[1].viewed_as("u1"), task.results[0].viewed_as("u1")
        with task.code.loop(*task.share(slots.size, tasks)) as row:
            slot = (task.operands[2] + row).load_index()
            with task.code.when((slot >= 0) & (slot < capacity), likely=True):
                place = row // per_ring * capacity + slot
                _copy(target + place * row_bytes, source + row * row_bytes, row_bytes)

    return native.call(emit, [storage, rows, slots], [storage], tasks=tasks, aliases={0: 0})[0]


@mappable
def read(*arrays: Any, rank: int, masked: bool) -> Call:
    places, leaves = arrays[:rank], arrays[rank:]
    count, sizes = places[0].size, leaves[0].shape[:rank]
    widths = [_bytes(leaf.shape[rank:], leaf.dtype) for leaf in leaves]
    work = count * sum(max(width, CACHE_LINE) for width in widths)
    tasks = native.task_count(work, count)
    early = [_line_offsets(width)[:_LINES_OF_A_ROW] for width in widths]
    lead = max(1, _LINES_AHEAD // sum(map(len, early)))

    def emit(task: native.Task) -> None:
        code, (start, stop) = task.code, task.share(count, tasks)
        sources = [leaf.viewed_as("u1") for leaf in task.operands[rank:]]
        targets = [result.viewed_as("u1") for result in task.results]

        def locate(row: Int) -> tuple[Int, Int]:
            indices = [(place + row).load_index() for place in task.operands[:rank]]
            inside = [(i >= 0) & (i < size) for i, size in zip(indices, sizes)]
            cell = sum((i * step for i, step in zip(indices, steps_of(sizes))), code.int(0))
            return cell, functools.reduce(operator.and_, inside)

        with code.loop(start - lead, stop) as row:
            coming, _ = locate((row + lead).min(count - 1))
            for source, width, offsets in zip(sources, widths, early):
                for offset in offsets:
                    (source + coming * width + offset).prefetch()
            with code.when(row >= start, likely=True):
                cell, is_held = locate(row)
                with code.when(is_held, likely=True):
                    for source, target, width in zip(sources, targets, widths):
                        _copy(target + row * width, source + cell * width, width)
                with code.when(~is_held, likely=False):
                    for target, width in zip(targets, widths):
                        code.zero_bytes((target + row * width).pointer, width)

    results = [jax.ShapeDtypeStruct(places[0].shape + x.shape[rank:], x.dtype) for x in leaves]
    return Call(emit, results, tasks, work)


@mappable
def zeros(zero: Any, *, shape: tuple[int, ...]) -> Call:
    """In huge pages, as every native result is. Random reads then wait for fewer translations."""
    size = _bytes(shape, zero.dtype)
    tasks = native.task_count(size, size)

    def emit(task: native.Task) -> None:
        start, stop = task.share(size, tasks)
        task.code.zero_bytes((task.results[0].viewed_as("u1") + start).pointer, stop - start)

    return Call(emit, [jax.ShapeDtypeStruct(shape, zero.dtype)], tasks, size)


@mappable
def pass_through(*arrays: Any) -> Call:
    """A call that XLA cannot see into, and that leaves each array where it is."""
    return Call(lambda task: None, arrays, in_place=len(arrays))


def _line_offsets(width: int) -> list[int]:
    """A byte in each cache line that a row may touch. Storage starts on a line."""
    can_straddle = CACHE_LINE % width and width % CACHE_LINE
    return [*range(0, width, CACHE_LINE), *([width - 1] if can_straddle else [])]


def _bytes(shape: tuple[int, ...], dtype: Any) -> int:
    if dtype.kind != "b" and jax.dtypes.itemsize_bits(dtype) < 8:
        raise Unsupported(f"it copies whole bytes, and XLA packs several {dtype} into one")
    return math.prod(shape) * dtype.itemsize


def _copy(target: Memory, source: Memory, count: int) -> None:
    target.code.copy_bytes(target.pointer, source.pointer, count)
