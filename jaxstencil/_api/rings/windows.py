"""The consecutive items around each that was drawn, as far as its episode goes."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.rings import cells, counting, items, predicate, sampling
from jaxstencil._api.rings.cells import Index, Table
from jaxstencil._api.rings.predicate import Predicate
from jaxstencil._api.rings.sampling import Sample


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    ends: Predicate | None
    before: int = dataclasses.field(metadata={"static": True})
    after: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def checked(cls, storage: Any, before: Any, after: Any, ends: Any, streams: bool) -> Window:
        before = items.whole_number(before, "before", 0)
        after = items.whole_number(after, "after", 0, counting.MAX_CAPACITY - 1 - before)
        return cls(predicate.trace(ends, storage, streams), before, after)

    @property
    def length(self) -> int:
        return self.before + 1 + self.after


@functools.partial(jax.jit, static_argnums=(4, 5))
def sample(storage: Any, count: Any, key: Any, window: Window, n: int, streams: bool) -> Sample:
    sampling.check_key(key)
    table = Table.of(storage, streams)
    backend = cells.backend_for_draws(storage, table, n)
    index, _ = sampling.uniform(table, count, key, n, backend)
    return around(storage, count, index, count > 0, window)


def around(storage: Any, count: Any, drawn: Index, exists: Any, window: Window) -> Sample:
    """`exists` is false if the draws could not be made."""
    table, times = Table.of(storage, len(drawn) > 1), drawn[0][:, None]
    offsets = jnp.arange(-window.before, window.after + 1, dtype=np.int32)[None]
    least, most = -times, counting.size(count, table.capacity) - 1 - times
    if window.ends is not None and window.length > 1:
        inner = offsets[:, :-1]
        index = cells.spread(drawn, jnp.clip(inner, least, most), exists)
        is_end = predicate.at(window.ends, storage, count, index)
        least = jnp.where(is_end & (inner < 0), jnp.maximum(inner + 1, least), least)
        most = jnp.where(is_end & (inner >= 0), jnp.minimum(inner, most), most)
        least, most = least.max(axis=1, keepdims=True), most.min(axis=1, keepdims=True)
    nearest = jnp.clip(offsets, least, most)
    index = cells.spread(drawn, nearest, exists)
    backend = cells.backend_for_draws(storage, table, nearest.size)
    found = cells.gather(storage, count, index, exists, backend)
    return Sample(found, cells.public(index), (nearest == offsets) & exists)
