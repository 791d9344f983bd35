"""Strided reads and writes in Triton. Each program moves a run of the view's elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._base.sizes import ceil_div
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.parts.types import as_bits
from jaxstencil._ir.layout import Layout
from jaxstencil.lowering import offsets
from jaxstencil.lowering.copy_nest import Nest
from jaxstencil.lowering.triton import launch
from jaxstencil.lowering.triton.memory import Memory
from jaxstencil.lowering.triton.source import Value, power_of_two

_MOST_PER_PROGRAM = 1024

# `transfer(array, view, mask)` moves the elements that the two blocks of pointers point to.
_Transfer = Callable[[Memory, Memory, Value], None]


def as_strided(x: Any, *offset: Any, layout: Layout, batch_rank: int, interpret: bool) -> Any:
    batch = np.broadcast_shapes(x.shape[:batch_rank], *(each.shape for each in offset))
    clamped, bits = offsets.clamped(offset, layout, x.shape[batch_rank:]), _movable(x)
    result = jax.ShapeDtypeStruct(batch + layout.shape, bits.dtype)
    nest = Nest.of(layout, batch_rank, x, result.shape, offset)
    return _restored(_run(nest, _load, [bits], clamped, result, interpret), x.dtype)


def strided_set(
    x: Any, values: Any, *offset: Any, layout: Layout, batch_rank: int, interpret: bool
) -> Any:
    clamped = offsets.clamped(offset, layout, x.shape[batch_rank:])
    nest = Nest.of(layout, batch_rank, x, values.shape, offset).in_array_order()
    arrays = [_movable(x), _movable(values)]
    return _restored(_run(nest, _store, arrays, clamped, arrays[0], interpret), x.dtype)


def strided_add(
    x: Any, values: Any, *offset: Any, layout: Layout, batch_rank: int, interpret: bool
) -> Any:
    clamped = offsets.clamped(offset, layout, x.shape[batch_rank:])
    nest = Nest.of(layout, batch_rank, x, values.shape, offset).in_array_order()
    shares_x = x.shape[:batch_rank] != np.broadcast_shapes(
        *(array.shape[:batch_rank] for array in (x, values, *offset))
    )
    collides = shares_x or layout.overlaps()
    if collides and x.dtype.itemsize < 4:
        raise Unsupported(f"adding {x.dtype} through overlapping views needs atomics that it lacks")
    return _run(nest, _add_atomically if collides else _add, [x, values], clamped, x, interpret)


def _load(array: Memory, view: Memory, mask: Value) -> None:
    view.store(array.load(mask), mask)


def _store(array: Memory, view: Memory, mask: Value) -> None:
    array.store(view.load(mask), mask)


def _add(array: Memory, view: Memory, mask: Value) -> None:
    old, new = array.load(mask), view.load(mask)
    array.store(old | new if array.dtype == bool else old + new, mask)


def _add_atomically(array: Memory, view: Memory, mask: Value) -> None:
    array.atomic_add(view.load(mask), mask)


def _movable(x: Any) -> Any:
    """Floats of 16 bits are moved as integers."""
    is_half = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 2
    return as_bits(x, np.uint16) if is_half else x


def _restored(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def _run(
    nest: Nest,
    transfer: _Transfer,
    arrays: Sequence[Any],
    offset: Sequence[Any],
    result: Any,
    interpret: bool,
) -> Any:
    tile, is_read = min(power_of_two(nest.size), _MOST_PER_PROGRAM), transfer is _load

    def emit_block(block: launch.Block) -> None:
        code = block.code
        element = block.index * tile + code.arange(tile)
        exists = element < nest.size
        trips = code.unravel(element, [loop.size for loop in nest.loops])

        def place(steps: Sequence[int]) -> Value:
            moves = [trip * step for trip, step in zip(trips, steps) if step]
            return sum(moves, code.index(0)).broadcast_to(element.shape)

        _, in_array, in_view, in_offsets = zip(*nest.loops)
        index = place(in_array) + nest.origin
        if offset:
            index += code.index((block.operands[-1] + place(in_offsets)).load(exists))
        array, view = block.results[0], block.operands[len(arrays) - 1]
        if is_read:
            array, view = view, array
        transfer(array + index, view + place(in_view), exists)

    return launch.call(
        emit_block,
        [*arrays, *offset],
        [result],
        name="as_strided",
        programs=ceil_div(nest.size, tile),
        interpret=interpret,
        aliases={} if is_read else {0: 0},
        largest_index=nest.size,
    )[0]
