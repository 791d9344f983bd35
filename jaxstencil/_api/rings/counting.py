"""Where items lie, given a ring's one counter.

`count` is the number of items ever inserted, less every whole lap after the first. So it stays
below `2 * capacity`, which fits a uint32, and the next item goes to slot `count % capacity`.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstencil.primitives.ring_read import SKIP

MAX_CAPACITY = 2**31 - 1


def size(count: Any, capacity: int) -> Any:
    return jnp.minimum(count, np.uint32(capacity)).astype(np.int32)


def slots_of(count: Any, capacity: int, indices: Any) -> Any:
    """The slots of the items at `indices`, which count from the oldest and are below `capacity`."""
    return wrap(_oldest(count, capacity) + indices.astype(np.uint32), capacity).astype(np.int32)


def indices_of(count: Any, capacity: int, slots: Any) -> Any:
    """The inverse of `slots_of`."""
    ahead = slots.astype(np.uint32) + (np.uint32(capacity) - _oldest(count, capacity))
    return wrap(ahead, capacity).astype(np.int32)


def after(inserts: int, capacity: int) -> np.uint32:
    """The count of a ring that has had this many."""
    return np.uint32(inserts if inserts < capacity else capacity + inserts % capacity)


def place(count: Any, capacity: int, n: int, mask: Any) -> tuple[Any, Any]:
    """A slot for each of `n` new items, and the next count. `mask` may be None.

    Items that are masked off, or that later ones would overwrite, get `SKIP`.
    """
    limit = np.uint32(capacity)
    if mask is None:
        ranks, total = jnp.arange(n, dtype=np.uint32), np.uint32(n)
    else:
        ones = mask.astype(np.uint32)
        ranks, total = jnp.cumsum(ones, dtype=np.uint32) - ones, ones.sum(dtype=np.uint32)
    steps = ranks if n <= capacity else ranks % limit
    slots = wrap(wrap(count, capacity) + steps, capacity).astype(np.int32)
    if n > capacity:
        slots = jnp.where(total - ranks <= limit, slots, SKIP)
    if mask is not None:
        slots = jnp.where(mask, slots, SKIP)
    return slots, advanced(count, capacity, total, may_lap=n > capacity)


def advanced(count: Any, capacity: int, inserts: Any, *, may_lap: bool = False) -> Any:
    """The count after that many more, which are at most `capacity` unless `may_lap`."""
    limit, head = np.uint32(capacity), wrap(count, capacity)
    has_lapped = (count >= limit) | (inserts >= limit - head)
    head = wrap(head + (inserts % limit if may_lap else inserts), capacity)
    return head + jnp.where(has_lapped, limit, np.uint32(0))


def _oldest(count: Any, capacity: int) -> Any:
    return jnp.maximum(count, np.uint32(capacity)) - np.uint32(capacity)


def wrap(position: Any, capacity: int) -> Any:
    """`position % capacity` for a uint32 below `2 * capacity`, without a division."""
    return jnp.minimum(position, position - np.uint32(capacity))
