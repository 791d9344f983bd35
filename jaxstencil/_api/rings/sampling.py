"""Reads of one ring's storage, by index or at random. None raises for want of items."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.arrays import is_key
from jaxstencil._api.arguments.convert import as_array
from jaxstencil._api.rings import counting, draws
from jaxstencil.primitives.ring_read import SKIP, read_rows


class Sample(NamedTuple):
    """What was drawn from a ring. Where `valid` is true, `items` is `ring[indices]`.

    `valid` has one bool for each draw. Where it is false, `items` and `indices` are zero.
    """

    items: Any
    indices: jax.Array
    valid: jax.Array


Sample.__module__ = "jaxstencil"
jax.export.register_namedtuple_serialization(Sample, serialized_name="jaxstencil.Sample")


def capacity_of(storage: Any) -> int:
    return jax.tree.leaves(storage)[0].shape[0]


def gather(storage: Any, count: Any, indices: Any, wanted: Any = True) -> Any:
    slots = counting.slots_of(count, capacity_of(storage), indices)
    if masked := wanted is not True:
        slots = jnp.where(wanted, slots, SKIP)
    return jax.tree.map(lambda leaf: read_rows(leaf, slots, masked=masked), storage)


@jax.jit
def take(storage: Any, count: Any, index: Any) -> Any:
    """Items by an index of any integer dtype, which may be negative. Zeros where there is none."""
    size = counting.size(count, capacity_of(storage))
    narrow = index.astype(np.int32)
    is_exact = (narrow.astype(index.dtype) == index) & ((narrow < 0) == (index < 0))
    held = is_exact & (-size <= narrow) & (narrow < size)
    return gather(storage, count, jnp.where(held, narrow + jnp.where(narrow < 0, size, 0), 0), held)


@functools.partial(jax.jit, static_argnums=2)
def oldest(storage: Any, count: Any, n: int) -> Any:
    return gather(storage, count, jnp.arange(n, dtype=np.int32))


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def sample(storage: Any, count: Any, key: Any, n: int, replace: bool, can_be_met: bool) -> Sample:
    check_key(key)
    size = counting.size(count, capacity_of(storage))
    if replace or n == 0:
        indices, valid = draws.below(key, n, size), jnp.broadcast_to(size > 0, (n,))
    else:
        valid = jnp.arange(n, dtype=np.int32) < size
        indices = jnp.where(valid, draws.distinct_below(key, n, size), 0)
    return Sample(gather(storage, count, indices, can_be_met or valid), indices, valid)


def as_key(key: Any) -> Any:
    return as_array(key, "key") if isinstance(key, np.ndarray) else key


def check_key(key: Any) -> None:
    shape, dtype = getattr(key, "shape", None), getattr(key, "dtype", None)
    if dtype is not None and (
        is_key(dtype) if shape == () else dtype == np.uint32 and key.ndim == 1
    ):
        return
    got = repr(key) if dtype is None else f"{dtype} of shape {shape}"
    raise TypeError(f"key must be one random key, such as jax.random.key(0); got {got:.80}.")


def check_enough(size: int, n: int, replace: bool) -> None:
    if n and not size:
        raise ValueError("Cannot sample from an empty ring. Insert an item first.")
    if n > size and not replace:
        raise ValueError(
            f"n is {n}, but the ring holds only {size} items. Lower n, or pass replace=True."
        )
