"""Order statistics of large windows, by a wavelet matrix, in time that grows as a logarithm.

Each key is replaced by its place in the sorted array. A window is some ranges of that array, and
each bit of the answer follows from how many places in those ranges have a zero there.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.windows.footprint import Footprint, runs
from jaxstencil._compiler.windows.split import window_starts
from jaxstencil.lowering.registry import note

_RANGES_AT_ONCE = 1 << 18


def select(keys: Any, footprint: Footprint, ranks: Sequence[Any], as_indices: bool) -> list[Any]:
    if keys.size >= 2**31:
        raise Unsupported("it takes order statistics of large windows of 2**31 values or more")
    note(f"order statistics of {footprint}, by a wavelet matrix")
    cells, shape = footprint.cells(keys.shape), keys.shape
    ordered, sources = lax.sort([keys.ravel(), lax.iota(np.int32, keys.size)], num_keys=1)
    places = jnp.zeros_like(sources).at[sources].set(lax.iota(np.int32, keys.size))
    zeros = _zeros_before(places)
    corners, lengths = runs(footprint.dilated() >= 0, keys.ndim - 1)
    firsts = np.ravel_multi_index(corners.T, shape)
    ends = np.stack([firsts, firsts + lengths]).astype(np.int32)

    def place_of(window: tuple[Any, Any]) -> Any:
        def with_bit(state: Any, before: Any) -> tuple[Any, None]:
            bounds, rank, place = state
            counts = before.at[bounds].get(mode="promise_in_bounds")
            count = (counts[1] - counts[0]).sum(dtype=np.int32)
            is_one = rank >= count
            bounds = jnp.where(is_one, before[-1] + bounds - counts, counts)
            return (bounds, jnp.where(is_one, rank - count, rank), 2 * place + is_one), None

        start, rank = window
        return lax.scan(with_bit, (start + ends, rank, np.int32(0)), zeros)[0][2]

    starts = window_starts(shape, cells, footprint).ravel()
    wanted = jnp.stack([jnp.broadcast_to(jnp.int32(rank), cells).ravel() for rank in ranks])
    windows = jnp.tile(starts, len(ranks)), wanted.ravel()
    batch = min(max(1, _RANGES_AT_ONCE // len(firsts)), len(ranks) * math.prod(cells))
    found = (sources if as_indices else ordered)[lax.map(place_of, windows, batch_size=batch)]
    return list(found.reshape(len(ranks), *cells))


def _zeros_before(places: Any) -> Any:
    """For each bit from the highest: the running count of zeros, which then move to the front."""

    def partitioned(places: Any, bit: Any) -> tuple[Any, Any]:
        is_zero = (places >> bit) & 1 == 0
        before = jnp.pad(lax.cumsum(is_zero.astype(np.int32)), (1, 0))
        ones = before[-1] + lax.iota(np.int32, len(places)) - before[:-1]
        targets = jnp.where(is_zero, before[:-1], ones)
        return jnp.zeros_like(places).at[targets].set(places, unique_indices=True), before

    bits = np.arange(max(1, (len(places) - 1).bit_length()), dtype=np.int32)[::-1]
    return lax.scan(partitioned, places, bits)[1]
