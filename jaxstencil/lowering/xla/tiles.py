"""Loops over a box a tile at a time, and over batch axes that may have size 1."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxstencil._base.sizes import ceil_div, comparable


@dataclasses.dataclass(frozen=True)
class Tile:
    """The last tile along an axis is moved back to fit. `fresh` marks the cells not yet seen."""

    shape: tuple[int, ...]
    starts: list[Any]
    fresh: Any


def for_each_tile(
    shape: Sequence[int], cells: int, dtype: Any, step: Callable[[Tile, Any], Any], state: Any
) -> Any:
    """Fold `step(tile, state)` over tiles of at most `cells`, whose starts are of type `dtype`."""
    extents: tuple[int, ...] = ()
    for size in reversed(shape):
        count = ceil_div(size, max(1, cells // math.prod(extents)))
        extents = (ceil_div(size, count), *extents)
    counts = [ceil_div(size, extent) for size, extent in zip(shape, extents)]

    def visit(number: Any, state: Any) -> Any:
        starts, fresh = [], jnp.ones(extents, bool)
        for axis, (size, extent) in enumerate(zip(shape, extents)):
            wanted = (number // math.prod(counts[axis + 1 :]) % counts[axis]).astype(dtype) * extent
            starts.append(jnp.minimum(wanted, size - extent))
            if size % extent:
                fresh &= lax.broadcasted_iota(dtype, extents, axis) >= wanted - starts[-1]
        return step(Tile(extents, starts, fresh), state)

    if math.prod(counts) == 1:
        return visit(jnp.zeros((), dtype), state)
    return lax.fori_loop(0, math.prod(counts), lambda i, s: visit(jnp.asarray(i), s), state)


def over_batch(fun: Callable[..., Any], rank: int, *arrays: Any) -> Any:
    """Map `fun` over `rank` leading axes. An array of size 1 along one of them is shared."""
    if rank == 0:
        return fun(*arrays)
    inner = functools.partial(over_batch, fun, rank - 1)
    in_axes = [None if x.shape[0] == 1 else 0 for x in arrays]
    members = [x if axis == 0 else x[0] for x, axis in zip(arrays, in_axes)]
    size = max((x.shape[0] for x in arrays), key=comparable)
    return jax.vmap(inner, in_axes, axis_size=size)(*members)
