"""`ring_insert` and `ring_extend`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.arrays import is_key
from jaxstencil._api.rings import context, counting, items
from jaxstencil._api.rings.ring import Ring, assemble, parts
from jaxstencil._base.compat import ConcreteArray, is_of_current_trace
from jaxstencil._base.sizes import comparable
from jaxstencil.lowering import registry
from jaxstencil.primitives.ring_insert import ring_insert_p, write_rows

# XLA compiles its own update into a surrounding loop, where native code would be a call. That call
# pays only once there is enough to copy on several threads.
_LEAST_NATIVE_BYTES = 1 << 20


def ring_insert(
    ring: Ring, item: Any, *, mask: Any = True, donate: bool = True, backend: str = "auto"
) -> Ring:
    """`ring` with `item` as its newest item, and without its oldest if it was full.

    Where `mask` is false nothing is inserted. An eager call updates in place and consumes `ring`,
    unless `donate` is false. Under a transformation nothing is consumed.
    """
    if mask is not True:
        return _insert(ring, item, items.as_mask(mask, ()), False, donate, backend)
    # A Python loop of inserts takes this path, where each line costs a few percent.
    layout = getattr(ring, "_layout", None)
    if layout is None or not donate or backend != "auto" or not context.may_consume():
        return _insert(ring, item, None, False, donate, backend)
    try:
        leaves, is_lent = layout.tree.flatten_up_to(item), False
        for number, leaf in enumerate(leaves):
            if (kind := type(leaf)) is ConcreteArray:
                continue
            if kind is np.ndarray and leaf.dtype is layout.dtypes[number]:
                if not (is_lent := _is_on_cpu()):
                    leaves[number] = leaf.copy()
            elif kind in layout.plain_scalars[number]:
                leaves[number] = np.empty((), layout.dtypes[number])
                leaves[number][()] = leaf
            else:
                leaves[number] = layout.checked_leaf(number, leaf)
        storage, count = _consuming_one(ring._storage, ring._count, *leaves)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        # The long way round explains what went wrong.
        return _insert(ring, item, None, False, donate, backend)
    ring._is_consumed, ring._layout = True, None
    # The caller may change its array next. A CPU has nearly always finished with it by now, so
    # making sure costs less than a copy would have.
    if is_lent and not count.is_ready():
        count.block_until_ready()
    return assemble(storage, count, layout)


def ring_extend(
    ring: Ring, items: Any, *, mask: Any = None, donate: bool = True, backend: str = "auto"
) -> Ring:
    """`ring` after inserting, in order, the items stacked along the leading axis of each leaf.

    `mask` has one bool per item. Of more items than fit, the newest are kept. An eager call updates
    in place and consumes `ring`, unless `donate` is false.
    """
    return _insert(ring, items, mask, True, donate, backend)


def _insert(ring: Ring, item: Any, mask: Any, stacked: bool, donate: bool, backend: str) -> Ring:
    storage, count = parts(ring)
    if backend != "auto":
        registry.check_backend_name(ring_insert_p, backend)
    layout = ring._layout or items.Layout.of_storage(storage)
    leaves = layout.checked(item, stacked=stacked)
    if stacked and mask is not None:
        mask = items.as_mask(mask, leaves[0].shape[:1])
    if not (donate and context.may_consume()):
        return _keeping(ring, lambda at: _preserving(storage, at, leaves, mask, stacked, backend))
    storage, count = _consuming(storage, count, leaves, mask, stacked, backend)
    ring._is_consumed, ring._layout = True, None
    return assemble(storage, count, layout)


def _keeping(ring: Ring, insert_at: Callable[[Any], tuple[Any, Any]]) -> Ring:
    """The result of an insert that leaves `ring` usable.

    `return ring_insert(ring, x), ring[0]` traces the read after the write, for which XLA would copy
    the storage. So the read has the write traced again behind it, and the first one is dead code.
    """
    result = assemble(*insert_at(ring._count))
    untouched = result._count

    def redo(count: Any) -> None:
        nonlocal untouched
        if result._count is untouched and not hasattr(result, "_redo_insert"):
            result._storage, result._count = insert_at(count)
            untouched = result._count

    if is_of_current_trace(ring._count):
        ring._redo_insert = redo
    return result


def extend_in_place(storage: Any, count: Any, leaves: list[Any], mask: Any) -> tuple[Any, Any]:
    """For a caller who owns the ring, and will not change `leaves` or `mask` afterwards."""
    return _consuming(storage, count, leaves, mask, True, "auto")


def _ring_insert(
    storage: Any, count: Any, leaves: list[Any], mask: Any, stacked: bool, backend: str
) -> tuple[Any, Any]:
    held, layout = jax.tree.leaves(storage), items.Layout.of_storage(storage)
    if not stacked:
        # Checked here, a JAX array is checked once for each shape and not on each call.
        leaves = [layout.checked_leaf(*numbered)[None] for numbered in enumerate(leaves)]
        mask = None if mask is None else mask[None]
    capacity, n = len(held[0]), items.whole_number(leaves[0].shape[0], "The number of items", 0)
    slots, count = counting.place(count, capacity, n, mask)
    if mask is None and n > capacity:
        slots, leaves = slots[-capacity:], [leaf[-capacity:] for leaf in leaves]
    write = functools.partial(_write, slots=slots, masked=mask is not None, backend=backend)
    return layout.tree.unflatten(map(write, held, leaves)), count


_preserving = jax.jit(_ring_insert, static_argnums=(4, 5))
_consuming = jax.jit(_ring_insert, static_argnums=(4, 5), donate_argnums=(0, 1))


@functools.partial(jax.jit, donate_argnums=(0, 1))
def _consuming_one(storage: Any, count: Any, *leaves: Any) -> tuple[Any, Any]:
    return _ring_insert(storage, count, list(leaves), None, False, "auto")


@functools.cache
def _is_on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _write(storage: Any, rows: Any, *, slots: Any, masked: bool, backend: str) -> Any:
    if is_key(storage.dtype):
        data = map(jax.random.key_data, (storage, rows))
        written = _write(*data, slots=slots, masked=masked, backend=backend)
        return jax.random.wrap_key_data(written, impl=jax.random.key_impl(storage))
    if backend == "auto" and comparable(rows.size * storage.dtype.itemsize) < _LEAST_NATIVE_BYTES:
        backend = "xla"
    return write_rows(
        storage, jnp.asarray(rows, storage.dtype), slots, masked=masked, backend=backend
    )
