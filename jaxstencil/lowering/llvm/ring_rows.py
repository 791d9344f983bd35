"""A ring's inserts and reads, as one copy of bytes for each row."""

from __future__ import annotations

import math
from typing import Any

import jax

from jaxstencil._base.unsupported import Unsupported
from jaxstencil.lowering.llvm import native
from jaxstencil.lowering.llvm.builder import I1, I64, VOID
from jaxstencil.lowering.llvm.host import CACHE_LINE
from jaxstencil.lowering.llvm.memory import Memory

# A read asks for about this many cache lines before it needs them, and no more than half of them
# from one row: the processor follows a longer row by itself.
_LINES_AHEAD = 32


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


def read(storage: Any, slots: Any, *, masked: bool) -> Any:
    row_bytes = _bytes(storage.shape[1:], storage.dtype)
    tasks = native.task_count(slots.size * max(row_bytes, CACHE_LINE), slots.size)
    early = [*range(0, row_bytes, CACHE_LINE), row_bytes - 1][: _LINES_AHEAD // 2]

    def emit(task: native.Task) -> None:
        code = task.code
        source, target = task.operands[0].viewed_as("u1"), task.results[0].viewed_as("u1")
        with code.loop(*task.share(slots.size, tasks)) as row:
            ahead = (row + _LINES_AHEAD // len(early)).min(slots.size - 1)
            coming = (task.operands[1] + ahead).load_index()
            for offset in early:
                (source + coming * row_bytes + offset).prefetch()
            slot = (task.operands[1] + row).load_index()
            is_held = (slot >= 0) & (slot < len(storage))
            with code.when(is_held, likely=True):
                _copy(target + row * row_bytes, source + slot * row_bytes, row_bytes)
            with code.when(~is_held, likely=False):
                code.zero_bytes((target + row * row_bytes).pointer, row_bytes)

    result = jax.ShapeDtypeStruct((*slots.shape, *storage.shape[1:]), storage.dtype)
    return native.call(emit, [storage, slots], [result], tasks=tasks)[0]


def _bytes(shape: tuple[int, ...], dtype: Any) -> int:
    if dtype.kind != "b" and jax.dtypes.itemsize_bits(dtype) < 8:
        raise Unsupported(f"it copies whole bytes, and XLA packs several {dtype} into one")
    return math.prod(shape) * dtype.itemsize


def _copy(target: Memory, source: Memory, count: int) -> None:
    target.code.external(
        "llvm.memcpy.p0.p0.i64", VOID, target.pointer, source.pointer, I64(count), I1(0)
    )
