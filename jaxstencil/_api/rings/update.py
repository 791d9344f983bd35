"""`ring_update` and `ring_prioritize`, which change what a ring already holds."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.checks import static_bool
from jaxstencil._api.arguments.convert import as_array
from jaxstencil._api.rings import cells, context, items
from jaxstencil._api.rings.cells import Index, Table
from jaxstencil._api.rings.held import AnyRing, State, state_of
from jaxstencil._api.rings.priorities import checked_priorities
from jaxstencil._api.rings.priority_ring import PriorityRing
from jaxstencil._api.rings.writing import R, Write
from jaxstencil._base import meshes
from jaxstencil.primitives.priority_tree import without_repeats
from jaxstencil.primitives.ring_read import SKIP


def ring_update(
    ring: R,
    index: Any,
    item: Any,
    *,
    mask: Any = None,
    by_id: bool = False,
    donate: bool = True,
) -> R:
    """`ring`, with `item` in place of `ring[index]`. An eager call consumes it, as an insert does.

    Args:
        index: whatever `ring[...]` takes. Where it repeats, the last wins. Out of range, it raises
            `IndexError` eagerly, and is dropped under a transformation.
        item: like `ring[index]`, or one item for every place. A leaf that is None, or is left out
            of a dict, stays as it is.
        mask: one bool for each place. Nothing is written where it is false.
        by_id: `index` holds a `PriorityRing`'s ids. One whose item has gone is dropped.
    """
    storage = state_of(ring).storage
    if static_bool(by_id, "by_id"):
        streams, index = _ranked(ring, "by_id").ranking.streams, (checked_ids(index),)
    else:
        size = ring._known_size() if context.is_eager() and mask is None else None
        index = cells.checked_index(index, storage, size)
        streams = len(index) > 1
    shape = jnp.broadcast_shapes(*(part.shape for part in index))
    if mask is not None:
        mask = items.as_mask(mask, shape)
        if context.is_eager() and not by_id:
            wanted = [np.broadcast_to(part, shape)[np.asarray(mask)] for part in index]
            cells.checked_index(cells.public(tuple(wanted)), storage, ring._known_size())
    leaves = items.partial_leaves(items.Layout.of_storage(storage, 1 + streams), item, shape)
    return _updating(ring, donate, index, leaves, mask, bool(by_id), streams)


def ring_prioritize(
    ring: PriorityRing, ids: Any, priorities: Any, *, donate: bool = True
) -> PriorityRing:
    """`ring`, with new priorities for the items that had these ids when they were drawn.

    An item that has been overwritten since is left out. Where an id repeats, the last wins.
    A priority that is negative or not finite raises eagerly, and is left out under a
    transformation. An eager call consumes `ring`, unless `donate` is false.
    """
    state, ids = _ranked(ring, "ring_prioritize"), checked_ids(ids)
    given = checked_priorities(priorities, "priorities", [ids.shape, ()], None, context.is_eager())
    return _prioritizing(ring, donate, ids, given, Table.of(state.storage, state.ranking.streams))


def _ranked(ring: AnyRing, asker: str) -> State:
    if (state := state_of(ring)).ranking is None:
        raise TypeError(f"{asker} needs a PriorityRing, and this is a Ring, which has no ids.")
    return state


def checked_ids(ids: Any) -> Any:
    ids = as_array(ids, "ids")
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"ids must be the integers in a sample's `ids`, got {ids.dtype}.")
    if ids.dtype == np.int32:
        return ids.copy() if isinstance(ids, np.ndarray) else ids  # The caller may change its own.
    # A wider one would wrap around, and name an item.
    narrow = ids.astype(np.int32)
    return jnp.where(narrow.astype(ids.dtype) == ids, narrow, -1)


def _ring_update(
    state: State, index: Index, leaves: list[Any], mask: Any, by_id: bool, streams: bool
) -> State:
    storage, count, ranking = state
    table = Table.of(storage, streams)
    index, is_held = (
        ranking.find(table, count, *index) if by_id else cells.resolved(table, count, index)
    )
    wanted = is_held if mask is None else is_held & mask
    flat = without_repeats(table.flat_places(count, index, wanted))
    # A reshape of the storage to a flat row of cells would have XLA copy it.
    places = table.split(jnp.where(flat == SKIP, table.cells, flat))

    def updated(leaf: Any, new: Any) -> Any:
        if new is None:
            return leaf
        cell = leaf.shape[len(places) :]
        rows = jnp.broadcast_to(jnp.asarray(new, leaf.dtype), wanted.shape + cell)
        rows = rows.reshape(len(flat), *cell)
        return meshes.scattered(leaf, places, rows, is_unique=True)

    held, tree = jax.tree.flatten(storage)
    return state._replace(storage=jax.tree.unflatten(tree, map(updated, held, leaves)))


def _ring_prioritize(state: State, ids: Any, given: Any, table: Table) -> State:
    return state._replace(ranking=state.ranking.updated(table, state.counter, ids, given))


_updating = Write(_ring_update, statics=2)
_prioritizing = Write(_ring_prioritize, statics=1)
