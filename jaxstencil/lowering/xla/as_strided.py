"""Strided reads and writes with plain JAX operations.

A view that is a slice of the reshaped array is read as just that. Any other is gathered, with
indices that XLA computes on the fly. A write never reshapes the array, which would cost a copy, and
scatters only a tile at a time, since XLA stores a scatter's indices.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._ir.layout import Layout
from jaxstencil.lowering import offsets
from jaxstencil.lowering.xla.tiles import Tile, for_each_tile, over_batch

# A write passes over the whole array if that is at most this many times as large as the view.
_SPARSEST_PASS = 8
_MOST_SCATTERS = 32
_LEAST_SCATTERED = 4096


@dataclasses.dataclass(frozen=True)
class _Box:
    """A view, as slices of the array reshaped to `shape`."""

    shape: tuple[int, ...]
    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    steps: tuple[int, ...]

    @property
    def limits(self) -> list[int]:
        return [a + (n - 1) * step + 1 for a, n, step in zip(self.starts, self.sizes, self.steps)]


def as_strided(x: Any, *offset: Any, layout: Layout, batch_rank: int) -> Any:
    clamped = offsets.clamped(offset, layout, x.shape[batch_rank:])
    return over_batch(functools.partial(read, layout), batch_rank, x, *clamped)


def strided_set(*arrays: Any, layout: Layout, batch_rank: int) -> Any:
    return _write_batch(layout, False, batch_rank, *arrays)


def strided_add(*arrays: Any, layout: Layout, batch_rank: int) -> Any:
    return _write_batch(layout, True, batch_rank, *arrays)


def read(layout: Layout, x: Any, offset: Any = None) -> Any:
    """One view. An `offset` replaces the layout's, and must keep the view inside."""
    order, backward = layout.memory_order, layout.backward_axes
    plain = layout.flipped(backward).picked(order)
    if offset is not None:
        offset += plain.offset - layout.offset
    view = _read_forward(plain.merged(), x.reshape(-1), offset).reshape(plain.shape)
    view = view.transpose([order.index(axis) for axis in sorted(order)])
    return lax.rev(lax.broadcast_in_dim(view, layout.shape, sorted(order)), backward)


def write(layout: Layout, accumulate: bool, x: Any, values: Any, offset: Any = None) -> Any:
    """The counterpart of `read`. A vector of offsets writes one leading entry of `values` each."""
    is_many = offset is not None and offset.ndim > 0
    if layout.is_nested and not layout.overlaps() and not is_many:
        order, backward = layout.memory_order, layout.backward_axes
        plain = layout.flipped(backward).picked(order)
        ordered = lax.rev(jnp.broadcast_to(values, layout.shape), backward)
        ordered = jnp.moveaxis(ordered, order, range(len(order)))
        if offset is not None:
            if x.ndim == 1 and plain.span == plain.size:
                start = offset + (plain.offset - layout.offset)
                return _update(x, ordered.reshape(-1), [start], accumulate)
        elif (block := _as_block(plain, x.shape)) is not None:
            return _update(x, ordered.reshape(block.sizes), block.starts, accumulate)
        elif x.size <= _SPARSEST_PASS * plain.size and (box := _as_box(plain.merged(), x.size)):
            return _write_in_one_pass(box, accumulate, x, ordered.reshape(box.sizes))
    if offset is None:
        offset = jnp.asarray(layout.offset, offsets.index_dtype(x.size))
    return _scatter(layout, accumulate, x, values if is_many else values[None], offset.reshape(-1))


def _write_batch(
    layout: Layout, accumulate: bool, rank: int, x: Any, values: Any, *offset: Any
) -> Any:
    clamped = offsets.clamped(offset, layout, x.shape[rank:])
    batch = jnp.broadcast_shapes(*(array.shape[:rank] for array in (x, values, *offset)))
    shared = [axis for axis in range(rank) if x.shape[axis] != batch[axis]]

    def with_shared_axes_last(array: Any) -> Any:
        shape = [batch[k] if k in shared else size for k, size in enumerate(array.shape)]
        array = jnp.expand_dims(jnp.broadcast_to(array, shape), range(rank, rank + len(shared)))
        for k, axis in enumerate(shared):
            array = array.swapaxes(axis, rank + k)
        return lax.collapse(array, rank, rank + len(shared))

    if shared:
        values, *clamped = map(with_shared_axes_last, (values, *clamped))
    return over_batch(functools.partial(write, layout, accumulate), rank, x, values, *clamped)


def _read_forward(layout: Layout, x: Any, offset: Any) -> Any:
    """Strides are positive and in decreasing order. The result may have any shape."""
    if offset is None:
        if (box := _as_box(layout, len(x))) is not None:
            return lax.slice(x.reshape(box.shape), box.starts, box.limits, box.steps)
        # The rows may come out whole once the elements before and after them are cut off.
        length = layout.shape[0] * layout.strides[0]
        start = min(layout.offset, len(x) - length)
        rest = layout.moved_to(layout.offset - start)
        if start >= 0 and _as_box(rest, length) is not None:
            return _read_forward(rest, x[start : start + length], None)
        offset = jnp.asarray(layout.offset, offsets.index_dtype(len(x)))
    elif layout.span == layout.size and len(layout.shape) <= 1:
        return lax.dynamic_slice(x, [offset], [layout.size], allow_negative_indices=False)
    indices = offset + _indices(layout.shape, layout.strides, offset.dtype)
    return x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _as_box(layout: Layout, length: int) -> _Box | None:
    """Strides are positive and in decreasing order."""
    axes, offset = [], layout.offset
    for k, (size, stride) in enumerate(layout.axes):
        row = math.gcd(length, stride)
        if offset % row + layout.after(k + 1).span > row:
            return None
        axes.append((length // row, offset // row, size, stride // row))
        length, offset = row, offset % row
    if length > 1 or not axes:
        axes.append((length, offset, 1, 1))
    return _Box(*zip(*axes))


def _as_block(layout: Layout, shape: Sequence[int]) -> _Box | None:
    """The view as slices of unit step, of an array that keeps its own shape."""
    starts = np.unravel_index(layout.offset, shape)
    ends = np.unravel_index(layout.offset + layout.span - 1, shape)
    sizes = tuple(int(end - start) + 1 for start, end in zip(starts, ends))
    block = Layout.of(zip(sizes, Layout.dense(shape).strides), layout.offset)
    if min(sizes, default=1) < 1 or block.merged() != layout.merged():
        return None
    return _Box(tuple(shape), tuple(map(int, starts)), sizes, (1,) * len(shape))


def _write_in_one_pass(box: _Box, accumulate: bool, x: Any, values: Any) -> Any:
    ends = [size - limit for size, limit in zip(box.shape, box.limits)]
    gaps = list(zip(box.starts, ends, [step - 1 for step in box.steps]))
    new = lax.pad(values, jnp.zeros((), x.dtype), gaps).reshape(x.shape)
    is_written = lax.pad(jnp.ones(box.sizes, bool), False, gaps).reshape(x.shape)
    return jnp.where(is_written, x + new if accumulate else new, x)


def _update(x: Any, values: Any, starts: Sequence[Any], accumulate: bool) -> Any:
    if accumulate:
        values += lax.dynamic_slice(x, starts, values.shape, allow_negative_indices=False)
    return lax.dynamic_update_slice(x, values, starts, allow_negative_indices=False)


def _scatter(layout: Layout, accumulate: bool, x: Any, values: Any, origins: Any) -> Any:
    """`values` has a leading axis, with an entry for each of the `origins`."""
    if x.ndim == 0:
        return _scatter(layout, accumulate, x[None], values, origins)[0]
    shape, strides = (len(origins), *layout.shape), (0, *layout.strides)

    def scatter_tile(tile: Tile, x: Any) -> Any:
        first = lax.dynamic_slice(origins, tile.starts[:1], tile.shape[:1])
        first += sum(start * stride for start, stride in zip(tile.starts, strides))
        indices = lax.broadcast_in_dim(first, tile.shape, [0])
        indices += _indices(tile.shape, strides, origins.dtype)
        # Along an axis of size 1, the start is clamped to 0.
        part = lax.dynamic_slice(values, tile.starts, list(map(min, tile.shape, values.shape)))
        indices = jnp.where(tile.fresh, indices, x.size)
        coordinates: list[Any] = []
        for size in reversed(x.shape[1:]):
            coordinates.insert(0, lax.rem(indices, indices.dtype.type(size)))
            indices = lax.div(indices, indices.dtype.type(size))
        places = x.at[(indices, *coordinates)]
        # JAX cannot scatter a sum of bools, which is their maximum.
        apply = (places.max if x.dtype == bool else places.add) if accumulate else places.set
        return apply(jnp.broadcast_to(part, tile.shape), mode="drop", wrap_negative_indices=False)

    cells = max(_LEAST_SCATTERED, math.prod(shape) // _MOST_SCATTERS)
    return for_each_tile(shape, cells, origins.dtype, scatter_tile, x)


def _indices(shape: Sequence[int], strides: Sequence[int], dtype: Any) -> Any:
    steps = (lax.broadcasted_iota(dtype, shape, k) * stride for k, stride in enumerate(strides))
    return sum(steps, jnp.zeros(shape, dtype))
