"""Runs any kernel with plain JAX operations, by mapping its body over the domain.

Small windows are slices of a padded array, which XLA fuses and can split between devices. Large
ones are gathered a tile at a time, so that the windows of all cells never exist at once.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxstencil._base.sizes import ceil_div
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.windows.passes import one_by_one
from jaxstencil._compiler.windows.split import in_passes
from jaxstencil._ir import graph
from jaxstencil._ir.extension import extend, source_index
from jaxstencil._ir.kernel import Kernel, Position, Read, Span, Tap, axes_varied, box_shape
from jaxstencil._ir.kernel_view import on_kernel
from jaxstencil.lowering.registry import note, notes_without_repeats
from jaxstencil.lowering.xla import order
from jaxstencil.lowering.xla.rounding import TESTS, steadied

_TILE_ELEMENTS = 1 << 20
_ALWAYS_SLICED = 27
_MOST_SLICES = 128


@on_kernel
def lower(*arrays: Any, kernel: Kernel) -> list[Any]:
    with notes_without_repeats():
        return in_passes(kernel, arrays, one_by_one(run), order.select, note, has_loops=False)


def run(kernel: Kernel, arrays: Sequence[Any]) -> list[Any]:
    """In one pass, however large its windows are."""
    if is_sliced(kernel, arrays):
        note("slices of whole arrays")
        return _by_slices(kernel, arrays)
    return _by_tiles(kernel, arrays, max(1, _TILE_ELEMENTS // _widest(kernel)))


def is_sliced(kernel: Kernel, arrays: Sequence[Any]) -> bool:
    if not all(isinstance(size, int) for size in kernel.shape):
        return True  # Tiles need sizes, which `jax.export` may leave open.
    widest = _widest(kernel)
    fits = widest <= _ALWAYS_SLICED or widest * math.prod(kernel.shape) <= 4 * _TILE_ELEMENTS
    few = all(math.prod(box_shape(read)) <= _MOST_SLICES for read in kernel.reads)
    return fits and few and all(_pads_little(kernel, i, x) for i, x in enumerate(arrays))


def _widest(kernel: Kernel) -> int:
    """The most elements in any value that each cell has its own of."""
    widest = max([1, *(v.aval.size for v, axes in axes_varied(kernel.body).items() if axes)])
    if any(len(kept) < len(kernel.shape) for kept in kernel.kept):
        return max(widest, *(value.aval.size for value in kernel.body))
    return widest


def _pads_little(kernel: Kernel, operand: int, array: Any) -> bool:
    return all(
        max(-low, high + 1 - size) <= max(size, 16)
        for (low, high), size in zip(kernel.touched(operand), array.shape)
    )


def _by_slices(kernel: Kernel, arrays: Sequence[Any]) -> list[Any]:
    values: dict[Read, Any] = {
        read: _sliced_index_read(kernel, read) for read in kernel.reads if not isinstance(read, Tap)
    }
    for operand, array in enumerate(arrays):
        origin = []
        for axis, (low, high) in enumerate(kernel.touched(operand)):
            below, above = max(0, -low), max(0, high + 1 - array.shape[axis])
            array = extend(array, axis, below, above, kernel.extensions[operand][axis])
            origin.append(below)
        for tap in kernel.taps[operand]:
            values[tap] = _sliced_tap(kernel, tap, array, origin)
    results = _map_body(kernel, values, kernel.shape)
    return [_summed(result, kept, len(kernel.shape)) for result, kept in zip(results, kernel.kept)]


def _sliced_tap(kernel: Kernel, tap: Tap, padded: Any, origin: Sequence[int]) -> Any:
    if not tap.spans:
        return padded
    pieces = []
    for offsets in itertools.product(*(span.offsets for span in tap.spans)):
        index = [
            slice(o + offset, o + offset + s.stride * (kernel.shape[s.axis] - 1) + 1, s.stride)
            for o, offset, s in zip(origin, offsets, tap.spans)
        ]
        pieces.append(padded[tuple(index)])
    if not box_shape(tap):
        return pieces[0]
    return jnp.stack(pieces).reshape(box_shape(tap) + pieces[0].shape)


def _sliced_index_read(kernel: Kernel, read: Any) -> Any:
    span = read.spans[0]
    size = kernel.shape[span.axis]
    if isinstance(read, Position):
        return _index_read(read, lax.iota(jnp.int32, size))
    # Runs of true and false need no index, which could overflow 32 bits on a long axis.
    rows = []
    for offset in span.offsets:
        start, stop = (
            min(max(-((offset - bound) // span.stride), 0), size) for bound in (read.low, read.high)
        )
        stop = max(start, stop)
        rows.append(jnp.pad(jnp.ones(stop - start, bool), (start, size - stop)))
    return jnp.stack(rows) if span.size else rows[0]


def _by_tiles(kernel: Kernel, arrays: Sequence[Any], cells: int) -> list[Any]:
    if max(*kernel.shape, 0) >= 2**30 and not jax.config.jax_enable_x64:
        raise Unsupported("a large window along an axis of 2**30 cells needs jax_enable_x64")
    tile: list[int] = []
    for size in reversed(kernel.shape):
        tile.insert(0, max(1, min(size, cells // math.prod(tile))))
    note(f"windows gathered in tiles of {tuple(tile)}")
    counts = [ceil_div(size, extent) for size, extent in zip(kernel.shape, tile)]

    def add_tile(number: Any, totals: list[Any]) -> list[Any]:
        wanted = [i * extent for i, extent in zip(jnp.unravel_index(number, counts), tile)]
        # The last tile along an axis is moved back to fit, and so overlaps the one before.
        starts = [jnp.minimum(w, size - t) for w, size, t in zip(wanted, kernel.shape, tile)]
        indices = [start + jnp.arange(extent) for start, extent in zip(starts, tile)]
        values = {read: gathered(kernel, read, arrays, indices) for read in kernel.reads}
        fresh = jnp.ones(tile, bool)
        for index, first in zip(jnp.ix_(*indices), wanted):
            fresh &= index >= first
        updated = []
        for total, result, kept in zip(totals, _map_body(kernel, values, tile), kernel.kept):
            corner = [starts[axis] for axis in kept]
            corner += [jnp.zeros_like(starts[0])] * (total.ndim - len(kept))
            if len(kept) < len(tile):
                mask = lax.broadcast_in_dim(fresh, result.shape, range(len(tile)))
                result = _summed(lax.select(mask, result, jnp.zeros_like(result)), kept, len(tile))
                result += lax.dynamic_slice(total, corner, result.shape)
            updated.append(lax.dynamic_update_slice(total, result, corner))
        return updated

    zeros = [jnp.zeros(result.shape, result.dtype) for result in kernel.results]
    return lax.fori_loop(0, math.prod(counts), add_tile, zeros)


def gathered(kernel: Kernel, read: Read, arrays: Sequence[Any], cells: Sequence[Any]) -> Any:
    """The read at every cell of a box, given its indices along each axis."""
    if not isinstance(read, Tap):
        return _index_read(read, cells[read.spans[0].axis])
    array, rank = arrays[read.operand], len(box_shape(read)) + len(read.spans)
    sources, inside, box_dim = [], jnp.ones((1,) * rank, bool), 0
    for axis, (span, rules) in enumerate(zip(read.spans, kernel.extensions[read.operand])):
        dims = [box_dim] * (span.size is not None) + [len(box_shape(read)) + axis]
        box_dim += span.size is not None
        index = _indices(span, cells[span.axis])
        index = jnp.expand_dims(index, [dim for dim in range(rank) if dim not in dims])
        sources.append(source_index(index, array.shape[axis], rules))
        if rules[0] == "zero":
            inside &= index >= 0
        if rules[1] == "zero":
            inside &= index < array.shape[axis]
    if not sources:
        return array
    value = array.at[tuple(sources)].get(mode="promise_in_bounds")
    inside = lax.broadcast_in_dim(inside, value.shape, range(rank))
    return lax.select(inside, value, jnp.zeros_like(value))


def _indices(span: Span, cells: Any) -> Any:
    first = span.stride * cells + span.start
    if span.size is None:
        return first
    return first[None, :] + span.spacing * jnp.arange(span.size, dtype=cells.dtype)[:, None]


def _index_read(read: Any, cells: Any) -> Any:
    index = _indices(read.spans[0], cells)
    if isinstance(read, Position):
        return index.astype(jnp.int32)
    return (index >= read.low) & (index < read.high)


def _map_body(kernel: Kernel, values: dict[Read, Any], shape: Sequence[int]) -> list[Any]:
    """Each value has its window's axes, then those of the domain that it follows, then the rest."""
    reads, apply = list(values), steadied(kernel.body, tests=TESTS)

    def mapped(*arguments: Any) -> list[Any]:
        given = dict(zip(reads, arguments))
        results = graph.evaluate(kernel.body, lambda value: given[value.label], apply=apply)
        return [jnp.asarray(x, value.aval.dtype) for x, value in zip(results, kernel.body)]

    for axis in reversed(range(len(shape))):
        in_axes = tuple(
            len(box_shape(read)) if any(span.axis == axis for span in read.spans) else None
            for read in reads
        )
        mapped = jax.vmap(mapped, in_axes, axis_size=shape[axis])
    return mapped(*values.values())


def _summed(result: Any, kept: tuple[int, ...], rank: int) -> Any:
    dropped = tuple(axis for axis in range(rank) if axis not in kept)
    return result.sum(dropped, dtype=result.dtype) if dropped else result
