"""What a `PriorityRing` has beside its items: their priorities, and the numbers behind their ids.

Each item has a *serial*, which counts inserts and wraps after `period` of them. A cell's id is its
item's serial and its stream, as one int32. So an id tells whether its item is still held.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._api.rings import cells, counting, draws, sampling, windows
from jaxstencil._api.rings.cells import Index, Table
from jaxstencil._api.rings.windows import Window
from jaxstencil.primitives import priority_tree
from jaxstencil.primitives.ring_read import SKIP, zero_rows
from jaxstencil.primitives.shortcut import as_one_kernel

# This leaves room for two laps of ids.
MAX_CELLS = 2**30


class PrioritySample(NamedTuple):
    """What was drawn from a `PriorityRing`: a `Sample`'s fields, and two more for each draw.

    A draw that could not be made has the probability 0, and the id -1, which no item has.
    """

    items: Any
    indices: Any
    valid: jax.Array
    probabilities: jax.Array
    ids: jax.Array


PrioritySample.__module__ = "jaxstencil"
jax.export.register_namedtuple_serialization(
    PrioritySample, serialized_name="jaxstencil.PrioritySample"
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ranking:
    """`largest` is the largest priority so far, and `serial` is that of the next item."""

    nodes: Any
    largest: Any
    serial: Any
    streams: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, table: Table) -> Ranking:
        rows = priority_tree.level_starts(table.cells)[-1]
        nodes = zero_rows((rows, priority_tree.WIDTH), np.dtype(np.float32))
        return cls(nodes, jnp.zeros((), np.float32), jnp.zeros((), np.uint32), bool(table.streams))

    def by_slot(self, shape: tuple[int, ...]) -> Any:
        """The priorities, in the shape of the table, after any batch axes."""
        batch, size = self.serial.shape, math.prod(self.nodes.shape[-2:])
        return self.nodes.reshape(*batch, size)[..., : math.prod(shape)].reshape(batch + shape)

    def inserted(self, table: Table, slots: Any, mask: Any, priority: Any, backend: str) -> Ranking:
        """After new items went to `slots`. `mask` and `priority` may be None."""
        shape = len(slots), *table.shape[1:]
        per_cell = lambda x: jnp.broadcast_to(jnp.expand_dims(x, range(x.ndim, len(shape))), shape)
        values = per_cell(jnp.where(self.largest > 0, self.largest, 1))
        if priority is not None:
            given, is_good = _admitted(table, per_cell(priority))
            values = jnp.where(is_good, given, values)
        slots = per_cell(slots)
        index = slots, lax.broadcasted_iota(np.int32, shape, len(shape) - 1)
        places = jnp.where(slots == SKIP, SKIP, table.joined(index))
        counted = values if mask is None else jnp.where(per_cell(mask), values, 0)
        added = np.uint32(len(slots)) if mask is None else mask.sum(dtype=np.uint32)
        serial = counting.wrap(self.serial + added % np.uint32(period(table)), period(table))
        return self._with(table, places, counted, serial, False, backend)

    def updated(self, table: Table, count: Any, ids: Any, priorities: Any) -> Ranking:
        def changes(held: Ranking, count: Any, ids: Any, priorities: Any) -> tuple[Any, Any]:
            values, is_good = _admitted(table, jnp.broadcast_to(priorities, ids.shape).ravel())
            index, is_held = held.find(table, count, ids.ravel())
            is_kept = is_held & is_good
            return table.flat_places(count, index, is_kept), jnp.where(is_kept, values, 0)

        operands = self.numbers(), count, ids, lax.stop_gradient(priorities)
        backend = cells.backend_for_tree(table) if ids.size > 1 else "xla"
        places, values = as_one_kernel(changes, *operands, backend=backend)
        return self._with(table, places, values, self.serial, True, "auto")

    def find(self, table: Table, count: Any, ids: Any) -> tuple[Index, Any]:
        """An index in range, and whether each id's item is still held there."""
        serials, *streams = table.split(jnp.maximum(ids, 0))
        limit, serials = np.uint32(period(table)), serials.astype(np.uint32)
        times = counting.wrap(serials + (limit - self._oldest(table, count)), period(table))
        size = counting.size(count, table.capacity).astype(np.uint32)
        is_held = (ids >= 0) & (serials < limit) & (times < size)
        return (jnp.where(is_held, times.astype(np.int32), 0), *streams), is_held

    def ids(self, table: Table, count: Any, index: Index) -> Any:
        ahead = self._oldest(table, count) + index[0].astype(np.uint32)
        return table.joined((counting.wrap(ahead, period(table)).astype(np.int32), *index[1:]))

    def numbers(self) -> Ranking:
        """All that `find` and `ids` need."""
        return Ranking(None, None, self.serial, self.streams)

    def _oldest(self, table: Table, count: Any) -> Any:
        size = counting.size(count, table.capacity).astype(np.uint32)
        return counting.wrap(self.serial + (np.uint32(period(table)) - size), period(table))

    def _with(
        self, table: Table, places: Any, values: Any, serial: Any, repeats: bool, backend: str
    ) -> Ranking:
        if not places.size:
            return self
        (nodes,) = priority_tree.set_priorities(
            lax.stop_gradient(self.nodes),
            places.ravel(),
            lax.stop_gradient(values.ravel()),
            starts=priority_tree.level_starts(table.cells),
            repeats=repeats,
            backend=backend if backend == "xla" else cells.backend_for_tree(table),
        )
        largest = lax.stop_gradient(jnp.maximum(self.largest, values.max()))
        return Ranking(nodes, largest, serial, self.streams)


@jax.jit
def ranking_over(by_slot: Any, largest: Any, serial: Any) -> Ranking:
    """The inverse of `Ranking.by_slot`."""
    build = lambda priorities: priority_tree.built(priorities.ravel())
    for _ in serial.shape:
        build = jax.vmap(build)
    return Ranking(build(by_slot), largest, serial, by_slot.ndim - serial.ndim == 2)


@functools.partial(jax.jit, static_argnums=5)
def sample(
    storage: Any, count: Any, ranking: Ranking, key: Any, window: Window | None, n: int
) -> PrioritySample:
    sampling.check_key(key)
    table = Table.of(storage, ranking.streams)
    starts = priority_tree.level_starts(table.cells)
    backend = cells.backend_for_draws(storage, table, n)
    shape = len(starts) - 1, n
    fractions = as_one_kernel(lambda key: draws.fractions(key, shape), key, backend=backend)
    flat, probabilities = priority_tree.descend(
        lax.stop_gradient(ranking.nodes), fractions, starts=starts, backend=backend
    )

    def describe(held: Ranking, count: Any, flat: Any) -> tuple[Index, Index, Any, Any]:
        valid, (slots, *streams) = flat != SKIP, table.split(jnp.maximum(flat, 0))
        index = jnp.where(valid, counting.indices_of(count, table.capacity, slots), 0), *streams
        ids = jnp.where(valid, held.ids(table, count, index), -1)
        return index, (jnp.where(valid, slots, SKIP), *streams), valid, ids

    operands = ranking.numbers(), count, flat
    index, places, valid, ids = as_one_kernel(describe, *operands, backend=backend)
    if window is None:
        drawn = cells.read(storage, places, True, backend), cells.public(index), valid
    else:
        drawn = windows.around(storage, count, index, valid[:, None], window)
    return PrioritySample(*drawn, probabilities, ids)


def check_met(drawn: PrioritySample, count: Any) -> None:
    if len(ids := np.asarray(drawn.ids)) and ids[0] < 0:
        sampling.check_enough(int(count), len(ids))
        raise ValueError("Every item in this ring has priority 0, so none can be drawn.")


@functools.partial(jax.jit, static_argnums=2)
def oldest_first(ranking: Ranking, count: Any, table: Table) -> Any:
    return cells.oldest(lax.stop_gradient(ranking.by_slot(table.shape)), count, table.capacity)


def period(table: Table) -> int:
    return 2**31 // table.width


def _admitted(table: Table, priorities: Any) -> tuple[Any, Any]:
    """As the tree holds them, and which are fit for it."""
    least = priority_tree.least_priority(priority_tree.level_starts(table.cells))
    narrow = priorities.astype(np.float32)
    zero = jnp.zeros_like(priorities)
    is_good = (priorities >= zero) & jnp.isfinite(narrow)
    return jnp.where(priorities > zero, jnp.maximum(narrow, least), 0), is_good
