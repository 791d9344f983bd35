"""Strided reads and writes, as a nest of loops that copies between the array and the view."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._base.sizes import ceil_div
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._ir.layout import Layout
from jaxstencil.lowering import offsets, registry
from jaxstencil.lowering.copy_nest import Loop, Nest
from jaxstencil.lowering.llvm import host, native
from jaxstencil.lowering.llvm.builder import Code, Int
from jaxstencil.lowering.llvm.memory import Memory

_ELEMENTS_PER_UNIT = 16384
_MOST_UNROLLED = 16
# Moving an element costs about as much as this many of the operations that tasks are sized by.
_WORK_PER_ELEMENT = 8

# `transfer(array, view, lanes, step)` moves `lanes` elements, which are `step` apart in the view.
_Transfer = Callable[[Memory, Memory, int, int], None]


@dataclasses.dataclass(frozen=True)
class _Schedule:
    """A unit of work is one trip of each loop before `split`, and `piece` trips of that loop."""

    split: int
    piece: int
    counts: tuple[int, ...]
    tasks: int


def as_strided(x: Any, *offset: Any, layout: Layout, batch_rank: int) -> Any:
    batch = np.broadcast_shapes(x.shape[:batch_rank], *(each.shape for each in offset))
    result = jax.ShapeDtypeStruct(batch + layout.shape, x.dtype)
    clamped = offsets.clamped(offset, layout, x.shape[batch_rank:])
    nest = Nest.of(layout, batch_rank, x, result.shape, offset)
    return _run(nest, len(nest.loops), _load, [x], clamped, result)


def strided_set(x: Any, values: Any, *offset: Any, layout: Layout, batch_rank: int) -> Any:
    clamped = offsets.clamped(offset, layout, x.shape[batch_rank:])
    nest = Nest.of(layout, batch_rank, x, values.shape, offset).in_array_order()
    return _run(nest, len(nest.loops), _store, [x, values], clamped, x)


def strided_add(x: Any, values: Any, *offset: Any, layout: Layout, batch_rank: int) -> Any:
    clamped = offsets.clamped(offset, layout, x.shape[batch_rank:])
    nest = Nest.of(layout, batch_rank, x, values.shape, offset).in_array_order()
    return _run(nest, nest.independent(), _add, [x, values], clamped, x)


def _load(array: Memory, view: Memory, lanes: int, step: int) -> None:
    view.store(array.load(lanes))


def _store(array: Memory, view: Memory, lanes: int, step: int) -> None:
    array.store(view.load(lanes, step=step))


def _add(array: Memory, view: Memory, lanes: int, step: int) -> None:
    array.store(array.combined("add", array.load(lanes), view.load(lanes, step=step)))


def _element_type(dtype: Any, is_added: bool) -> tuple[np.dtype, int]:
    """The type that an element is moved as, and how many of those it takes."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.finfo(dtype).dtype, 2
    if jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_:
        if dtype.kind in "biu" or dtype in (np.float32, np.float64):
            return dtype, 1
        if dtype.itemsize == 2 and not is_added:
            return np.dtype(np.uint16), 1
    raise Unsupported(f"it has no code for values of type {dtype}")


def _schedule(nest: Nest, independent: int) -> _Schedule:
    sizes = [loop.size for loop in nest.loops]
    if independent == 0:
        return _Schedule(0, sizes[0], (1,), 1)
    split = 0
    while split + 1 < independent and math.prod(sizes[split + 1 :]) > _ELEMENTS_PER_UNIT:
        split += 1
    piece = min(sizes[split], max(1, _ELEMENTS_PER_UNIT // math.prod(sizes[split + 1 :])))
    counts = (*sizes[:split], ceil_div(sizes[split], piece))
    tasks = native.task_count(nest.size * _WORK_PER_ELEMENT, math.prod(counts))
    return _Schedule(split, piece, counts, tasks)


def _run(
    nest: Nest,
    independent: int,
    transfer: _Transfer,
    arrays: Sequence[Any],
    offset: Sequence[Any],
    result: Any,
) -> Any:
    x, is_read = arrays[0], transfer is _load
    dtype, parts = _element_type(x.dtype, transfer is _add)
    schedule = _schedule(nest, independent)
    registry.note(schedule)

    def emit_task(task: native.Task) -> None:
        array, view = (
            (task.operands[0], task.results[0]) if is_read else (task.results[0], task.operands[1])
        )
        origins = task.operands[-1] if offset else None
        copy = _Copy(
            task.code, array.viewed_as(dtype), view.viewed_as(dtype), origins, parts, transfer
        )
        with task.code.loop(*task.share(math.prod(schedule.counts), schedule.tasks)) as unit:
            *outer, piece = task.code.unravel(unit, schedule.counts)
            place = _Place(task.code.int(nest.origin), task.code.int(0), task.code.int(0))
            for loop, index in zip(nest.loops, outer):
                place = place.advanced(loop, index)
            loop, *inner = nest.loops[schedule.split :]
            start = piece * schedule.piece
            count = (loop.size - start).min(schedule.piece)
            copy.emit(place.advanced(loop, start), loop, count, inner)

    aliases = {} if is_read else {0: 0}
    operands = [*arrays, *offset]
    return native.call(emit_task, operands, [result], tasks=schedule.tasks, aliases=aliases)[0]


@dataclasses.dataclass(frozen=True)
class _Place:
    array: Int
    view: Int
    offsets: Int

    def advanced(self, loop: Loop, trips: Int | int) -> _Place:
        return _Place(
            self.array + trips * loop.array,
            self.view + trips * loop.view,
            self.offsets + trips * loop.offsets,
        )


@dataclasses.dataclass(frozen=True)
class _Copy:
    code: Code
    array: Memory
    view: Memory
    origins: Memory | None
    parts: int
    transfer: _Transfer

    def emit(self, place: _Place, loop: Loop, count: Int | int, inner: Sequence[Loop]) -> None:
        """`count` trips of `loop` from `place`, with the `inner` loops inside it."""
        code, done = self.code, 0
        is_contiguous = loop.array == 1 and loop.view in (1, self.parts - 1) and not loop.offsets
        if is_contiguous and not inner:
            lanes = host.target().vector_bits // (8 * self.array.dtype.itemsize * self.parts)
            if isinstance(count, int):
                lanes = min(lanes, count)
            done = count // lanes * lanes  # type: ignore[assignment]
            with code.loop(0, done, lanes) as index:
                self._move(place.advanced(loop, index), lanes, loop.view)

        def trip(index: Int | int) -> None:
            if inner:
                self.emit(place.advanced(loop, index), inner[0], inner[0].size, inner[1:])
            else:
                self._move(place.advanced(loop, index), 1, 1)

        inside = math.prod(each.size for each in inner)
        if isinstance(count, int) and (count - done) * inside <= _MOST_UNROLLED:
            for constant in range(done, count):
                trip(constant)
        else:
            with code.loop(done, count) as index:
                trip(index)

    def _move(self, place: _Place, lanes: int, step: int) -> None:
        index = place.array
        if self.origins is not None:
            index += (self.origins + place.offsets).load_index()
        array, view = self.array + index * self.parts, self.view + place.view * self.parts
        self.transfer(array, view, lanes * self.parts, step)
