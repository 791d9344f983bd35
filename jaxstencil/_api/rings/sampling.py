"""Uniform draws from one ring's storage, and checks on requests."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.arrays import is_key
from jaxstencil._api.arguments.convert import as_array
from jaxstencil._api.rings import cells, counting, draws
from jaxstencil._api.rings.cells import Index, Table
from jaxstencil.primitives.shortcut import as_one_kernel


class Sample(NamedTuple):
    """What was drawn from a ring. Where `valid` is true, `items` is `ring[indices]`.

    With streams, `indices` is a pair of times and streams. A draw that could not be made has zeros
    for its `items` and `indices`.
    """

    items: Any
    indices: Any
    valid: jax.Array


Sample.__module__ = "jaxstencil"
jax.export.register_namedtuple_serialization(Sample, serialized_name="jaxstencil.Sample")


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def sample(storage: Any, count: Any, key: Any, n: int, replace: bool, streams: bool) -> Sample:
    check_key(key)
    table = Table.of(storage, streams)
    backend = cells.backend_for_draws(storage, table, n)
    held = counting.size(count, table.capacity) * table.width
    if replace or n == 0:
        (index, places), valid = uniform(table, count, key, n, backend), jnp.full(n, held > 0)
    else:
        valid = jnp.arange(n, dtype=np.int32) < held
        index = table.split(jnp.where(valid, draws.distinct_below(key, n, held), 0))
        places = table.places(count, index, valid)
    return Sample(cells.read(storage, places, True, backend), cells.public(index), valid)


def uniform(table: Table, count: Any, key: Any, n: int, backend: str) -> tuple[Index, Index]:
    """An index drawn with replacement, and its places."""

    def draw(count: Any, key: Any) -> tuple[Index, Index]:
        # Work on a scalar would be left out of the kernel.
        count = jnp.broadcast_to(count, (n,))
        index = table.split(draws.below(key, n, counting.size(count, table.capacity) * table.width))
        return index, table.places(count, index, count > 0)

    return as_one_kernel(draw, count, key, backend=backend)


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


def check_enough(held: int, n: int, replace: bool = True) -> None:
    if n and not held:
        raise ValueError("Cannot sample from an empty ring. Insert an item first.")
    if n > held and not replace:
        raise ValueError(
            f"n is {n}, but the ring holds only {held} items. Lower n, or pass replace=True."
        )
