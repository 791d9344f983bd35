"""`RingBuffer`: a mutable ring for Python loops."""

from __future__ import annotations

import collections
import copy
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxstencil._api.arguments.checks import static_bool
from jaxstencil._api.arguments.convert import as_wide_array
from jaxstencil._api.rings import cells, context, counting, sampling, stored, windows
from jaxstencil._api.rings.held import AnyRing, State
from jaxstencil._api.rings.items import Layout, as_mask, whole_number
from jaxstencil._api.rings.owner import Owner
from jaxstencil._api.rings.priorities import checked_priorities, for_items
from jaxstencil._api.rings.priority_ring import PriorityRing, check_streams
from jaxstencil._api.rings.ring import Ring
from jaxstencil._api.rings.sequences import Ends
from jaxstencil._api.rings.staging import on_host
from jaxstencil._api.rings.update import checked_ids, ring_update
from jaxstencil._base import compat


class RingBuffer:
    """The newest `capacity` items, like a `collections.deque` that samples quickly.

    Items are pytrees of arrays like `example`, or else like the first item. They are copied as
    they arrive, and sent to the device in batches. Any thread may call any method.

    It draws as a `Ring` does or, if it is `prioritized`, as a `PriorityRing`. `streams` is what
    draws take when they are not told.
    """

    __module__ = "jaxstencil"

    def __init__(
        self,
        capacity: int,
        example: Any = None,
        *,
        prioritized: bool = False,
        streams: bool = False,
    ):
        self._capacity = whole_number(capacity, "capacity", 1, counting.MAX_CAPACITY)
        self._prioritized = static_bool(prioritized, "prioritized")
        self._streams = static_bool(streams, "streams")
        self._lock = threading.RLock()  # An item may read this buffer as it is converted.
        self._owner = None if example is None else self._new_owner(Layout.of_example(example))

    @property
    def capacity(self) -> int:
        """The most items that the buffer holds."""
        return self._capacity

    @property
    def size(self) -> int:
        """How many it holds."""
        return len(self)

    def __len__(self) -> int:
        with self._lock:
            return self._owner.size if self._owner else 0

    def append(self, item: Any, priority: Any = None, *, mask: Any = True) -> None:
        """Add a copy of `item`, and drop the oldest if the buffer was full. See `ring_insert`."""
        if mask is not True and not on_host(as_mask(mask, ())):
            return
        with self._lock:
            owner = self._owner or self._new_owner(Layout.of_example(item, "item"))
            owner.add(item, None if priority is None else self._checked(owner, priority, (), None))
            self._owner = owner

    def extend(self, items: Any, priority: Any = None, *, mask: Any = None) -> None:
        """Append several items, or none if any is wrong. See `ring_extend`.

        They are stacked along the leading axis of each leaf, or come as a list, an iterator or
        a `RingBuffer`, which may be this one.
        """
        if isinstance(items, (Iterator, collections.deque, range, RingBuffer)):
            # A generator may yield the same arrays again, with new values.
            items = _Separate(jax.tree.map(_detached, item) for item in items)
        with self._lock:
            if isinstance(items, list) and not self._holds_lists():
                items = _Separate(items)
            if isinstance(items, _Separate):
                if not items:
                    return
                owner = self._owner or self._new_owner(Layout.of_example(items[0], "item"))
                checked = [owner.stage.checked(item, stacked=False) for item in items]
                leaves = [np.stack(column) for column in zip(*checked)]
            else:
                owner = self._owner or self._new_owner(_layout_of_stacked(items))
                leaves = owner.stage.checked(items, stacked=True)
            leading = leaves[0].shape[:1]
            mask = None if mask is None else on_host(as_mask(mask, leading))
            if priority is not None:
                priority = self._checked(owner, priority, leading, mask)
                priority = np.broadcast_to(priority, priority.shape or leading)
            if mask is not None:
                leaves, priority = jax.tree.map(lambda x: x[mask], (leaves, priority))
            self._owner = owner
            owner.add_rows(leaves, priority)

    def update(self, index: Any, item: Any, *, mask: Any = None, by_id: bool = False) -> None:
        """Put `item`, or the leaves that it has, in place of `buffer[index]`. See `ring_update`."""
        with self._lock:
            self._ready().change(
                lambda ring: ring_update(ring, index, item, mask=mask, by_id=by_id)
            )

    def __setitem__(self, index: Any, item: Any) -> None:
        self.update(index, item)

    def prioritize(self, ids: Any, priorities: Any) -> None:
        """Give new priorities to the items that were drawn. See `ring_prioritize`."""
        self._check_prioritized("prioritize")
        with self._lock:
            journal, ids = self._ready().journal, np.asarray(checked_ids(ids))
            values = checked_priorities(priorities, "priorities", (ids.shape, ()), None, True)
            assert journal
            journal.update(ids, values)

    def clear(self) -> None:
        """Drop every item, and forget their priorities. The shapes and the memory stay."""
        with self._lock:
            if self._owner:
                self._owner.clear()

    def __getitem__(self, index: Any) -> Any:
        """Whatever `ring[index]` gives. 0 is the oldest item, and -1 the newest."""
        with self._lock:
            if self._owner is None:
                cells.checked_integers(index, 0, "items")
            return self._ready().read(lambda ring: ring[index])

    def __iter__(self) -> Iterator[Any]:
        """The items held at this moment, oldest first, as NumPy arrays."""
        if not len(self):
            return iter(())
        leaves, tree = jax.tree.flatten(jax.device_get(self.contents()))
        return (jax.tree.unflatten(tree, item) for item in zip(*leaves))

    def contents(self) -> Any:
        """Every item, oldest first, stacked along a leading axis."""
        with self._lock:
            return self._ready().read(lambda ring: ring.contents())

    def priorities(self) -> jax.Array:
        """As `PriorityRing.priorities`."""
        self._check_prioritized("priorities")
        with self._lock:
            return self._ready().read(PriorityRing.priorities)

    def sample(self, key: Any, n: int, *, replace: bool = True, streams: bool | None = None) -> Any:
        """As the ring's `sample`. Raises `ValueError` if there are too few items."""
        n, replace, key = whole_number(n, "n", 0), bool(replace), sampling.as_key(key)
        with self._lock:
            owner, streams = self._to_draw_from(n), self._streams_or(streams)
            if not replace:
                if self._prioritized:
                    raise ValueError("Draws by priority are independent, so replace must be True.")
                width = cells.Table.of(owner.storage, streams).width
                sampling.check_enough(owner.size * width, n, replace)
            return owner.sample(key, n, replace, streams, None)

    def sample_windows(
        self,
        key: Any,
        n: int,
        *,
        before: int = 0,
        after: int = 0,
        ends: Ends | None = None,
        streams: bool | None = None,
    ) -> Any:
        """As the ring's `sample_windows`."""
        n, key = whole_number(n, "n", 0), sampling.as_key(key)
        with self._lock:
            owner, streams = self._to_draw_from(n), self._streams_or(streams)
            window = windows.Window.checked(owner.storage, before, after, ends, streams)
            return owner.sample(key, n, True, streams, window)

    def sample_sequences(
        self,
        key: Any,
        n: int,
        length: int,
        *,
        ends: Ends | None = None,
        streams: bool | None = None,
    ) -> sampling.Sample:
        """As `Ring.sample_sequences`."""
        if self._prioritized:
            raise TypeError("Sequences are drawn uniformly. With priorities, use sample_windows.")
        options = {"ends": ends, "streams": self._streams_or(streams)}
        with self._lock:
            return self._ready().read(lambda ring: ring.sample_sequences(key, n, length, **options))

    def snapshot(self) -> Any:
        """A `Ring` or a `PriorityRing` of the items held now. Later changes leave it intact."""
        with self._lock:
            return self._ready().read(copy.copy)

    def __getstate__(self) -> stored.Record:
        with self._lock:
            ring = self._owner.read(AnyRing.__getstate__) if self._owner else None
        options = {"prioritized": self._prioritized, "streams": self._streams}
        record = {"version": stored.VERSION, "capacity": self._capacity, "ring": ring}
        return record | {name: True for name, is_set in options.items() if is_set}

    def __setstate__(self, record: stored.Record) -> None:
        stored.check_version(record)
        options = {name: record.get(name, False) for name in ("prioritized", "streams")}
        RingBuffer.__init__(self, record["capacity"], **options)
        if record["ring"] is not None:
            with context.as_at_top_level():
                self._owner = Owner(State(*stored.read(record["ring"])), self._streams)

    def __repr__(self) -> str:
        options = ", prioritized=True" * self._prioritized + ", streams=True" * self._streams
        return f"RingBuffer(size={len(self)}, capacity={self._capacity}{options})"

    def _new_owner(self, layout: Layout) -> Owner:
        example, streams = layout.example(), self._streams
        with context.as_at_top_level():
            if self._prioritized:
                ranked = PriorityRing.empty(self._capacity, example, streams=streams)
                return Owner(ranked._state, streams)
            return Owner(Ring.empty(self._capacity, example)._state, streams)

    def _ready(self) -> Owner:
        if not compat.is_top_level():
            raise TypeError(
                "A RingBuffer cannot be read or updated under a transformation, where jit would "
                "freeze its contents. Use it outside and pass in the result, or pass in "
                "buffer.snapshot()."
            )
        if self._owner is None:
            raise ValueError(
                "This RingBuffer has seen no item, so it has no shapes yet. Append one first, or "
                "make it with RingBuffer(capacity, example)."
            )
        return self._owner

    def _to_draw_from(self, n: int) -> Owner:
        if not (self._owner and self._owner.size) and compat.is_top_level():
            sampling.check_enough(0, n)
        return self._ready()

    def _streams_or(self, streams: bool | None) -> bool:
        if self._prioritized:
            check_streams(streams, self._streams)
        return self._streams if streams is None else static_bool(streams, "streams")

    def _checked(self, owner: Owner, priority: Any, leading: tuple[int, ...], mask: Any) -> Any:
        self._check_prioritized("priority")
        given = on_host(as_wide_array(priority, "priority"))
        return for_items(given, leading, owner.table.streams, mask, True)

    def _check_prioritized(self, asker: str) -> None:
        if not self._prioritized:
            raise TypeError(f"{asker} needs a buffer made with RingBuffer(..., prioritized=True).")

    def _holds_lists(self) -> bool:
        return self._owner is not None and isinstance(self._owner.stage.layout.example(), list)


class _Separate(list[Any]):
    """Items one by one, as opposed to a pytree of stacked leaves."""


def _detached(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _layout_of_stacked(items: Any) -> Layout:
    is_data = lambda node: isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))
    return Layout.of_example(jax.tree.map(_one_of, items, is_leaf=is_data), "items")


def _one_of(stacked: Any) -> jax.ShapeDtypeStruct:
    array = as_wide_array(stacked, "Each leaf of items")
    return jax.ShapeDtypeStruct(array.shape[1:], array.dtype)
