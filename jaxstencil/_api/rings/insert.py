"""`ring_insert` and `ring_extend`."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np

from jaxstencil._api.rings import context, counting, items, priorities
from jaxstencil._api.rings.cells import Table
from jaxstencil._api.rings.held import State, state_of
from jaxstencil._api.rings.writing import R, Write, written
from jaxstencil._base.compat import ConcreteArray
from jaxstencil.lowering import registry
from jaxstencil.primitives.ring_insert import ring_insert_p


def ring_insert(
    ring: R,
    item: Any,
    priority: Any = None,
    *,
    mask: Any = True,
    donate: bool = True,
    backend: str = "auto",
) -> R:
    """`ring` with `item` as its newest item, and without its oldest if it was full.

    Where `mask` is false nothing is inserted. An eager call updates in place and consumes `ring`,
    unless `donate` is false. Under a transformation nothing is consumed.

    `priority` is for a `PriorityRing`: a number, or one for each stream. None is the largest that
    the ring has had so far, or 1 if it has had none.
    """
    if mask is not True:
        return _insert(ring, item, priority, items.as_mask(mask, ()), False, donate, backend)
    # A Python loop of inserts takes this path, where each line costs a few percent.
    layout = getattr(ring, "_layout", None)
    is_usual = priority is None and donate and backend == "auto"
    if layout is None or not is_usual or not context.may_consume():
        return _insert(ring, item, priority, None, False, donate, backend)
    try:
        leaves, is_lent = layout.tree.flatten_up_to(item), False
        for number, leaf in enumerate(leaves):
            if (kind := type(leaf)) is ConcreteArray:
                continue
            if kind is np.ndarray and leaf.dtype is layout.dtypes[number]:
                if not (is_lent := context.is_on_cpu()):
                    leaves[number] = leaf.copy()
            elif kind in layout.plain_scalars[number]:
                leaves[number] = np.empty((), layout.dtypes[number])
                leaves[number][()] = leaf
            else:
                leaves[number] = layout.checked_leaf(number, leaf)
        state = _consuming_one(ring._state, *leaves)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        # The long way round explains what went wrong.
        return _insert(ring, item, None, None, False, donate, backend)
    ring._is_consumed, ring._layout = True, None
    # The caller may change its array next. A CPU has nearly always finished with it by now, so
    # making sure costs less than a copy would have.
    if is_lent and not state.counter.is_ready():
        state.counter.block_until_ready()
    return ring._of(state, layout)


def ring_extend(
    ring: R,
    items: Any,
    priority: Any = None,
    *,
    mask: Any = None,
    donate: bool = True,
    backend: str = "auto",
) -> R:
    """`ring` after inserting, in order, the items stacked along the leading axis of each leaf.

    `mask` has one bool per item. Of more items than fit, the newest are kept. An eager call updates
    in place and consumes `ring`, unless `donate` is false.

    `priority` is as for `ring_insert`, and has the shape `()`, `(items,)` or `(items, streams)`.
    """
    return _insert(ring, items, priority, mask, True, donate, backend)


def _insert(
    ring: R, item: Any, priority: Any, mask: Any, stacked: bool, donate: bool, backend: str
) -> R:
    storage, _, ranking = state_of(ring)
    if backend != "auto":
        registry.check_backend_name(ring_insert_p, backend)
    layout = ring._layout or items.Layout.of_storage(storage)
    leaves = layout.checked(item, stacked=stacked)
    leading = leaves[0].shape[:1] if stacked else ()
    if stacked and mask is not None:
        mask = items.as_mask(mask, leading)
    if priority is not None:
        if ranking is None:
            raise TypeError("priority needs a PriorityRing, and this is a Ring. Leave it out.")
        streams = Table.of(storage, ranking.streams).streams
        priority = priorities.for_items(priority, leading, streams, mask, context.is_eager())
    return _inserting(ring, donate, leaves, priority, mask, stacked, backend, layout=layout)


def _ring_insert(
    state: State, leaves: list[Any], priority: Any, mask: Any, stacked: bool, backend: str
) -> State:
    storage, count, ranking = state
    held, layout = jax.tree.leaves(storage), items.Layout.of_storage(storage)
    if not stacked:
        # Checked here, a JAX array is checked once for each shape and not on each call.
        leaves = [layout.checked_leaf(*numbered)[None] for numbered in enumerate(leaves)]
        priority, mask = jax.tree.map(lambda x: x[None], (priority, mask))
    capacity, n = len(held[0]), items.whole_number(leaves[0].shape[0], "The number of items", 0)
    slots, count = counting.place(count, capacity, n, mask)
    if ranking is not None:
        table = Table.of(storage, ranking.streams)
        ranking = ranking.inserted(table, slots, mask, priority, backend)
    if mask is None and n > capacity:
        slots, leaves = slots[-capacity:], [leaf[-capacity:] for leaf in leaves]
    write = functools.partial(written, slots=slots, masked=mask is not None, backend=backend)
    return State(layout.tree.unflatten(map(write, held, leaves)), count, ranking)


_inserting = Write(_ring_insert, statics=2)


@functools.partial(jax.jit, donate_argnums=0)
def _consuming_one(state: State, *leaves: Any) -> State:
    return _ring_insert(state, list(leaves), None, None, False, "auto")
