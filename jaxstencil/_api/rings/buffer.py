"""`RingBuffer`: a mutable ring for Python loops."""

from __future__ import annotations

import collections
import contextlib
import copy
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxstencil._api.arguments.convert import as_wide_array
from jaxstencil._api.rings import context, counting, insert, sampling, stored
from jaxstencil._api.rings.items import Layout, whole_number
from jaxstencil._api.rings.ring import Ring, assemble, checked_index
from jaxstencil._api.rings.sampling import Sample
from jaxstencil._api.rings.staging import Stage
from jaxstencil._base import compat


class RingBuffer:
    """The newest `capacity` items, like a `collections.deque` that samples quickly.

    Items are pytrees of arrays like `example`, or else like the first item. They are copied as
    they arrive, and sent to the device in batches. Any thread may call any method.
    """

    __module__ = "jaxstencil"

    def __init__(self, capacity: int, example: Any = None):
        self._capacity = whole_number(capacity, "capacity", 1, counting.MAX_CAPACITY)
        self._lock = threading.RLock()  # An item may read this buffer as it is converted.
        self._stage: Stage | None = None
        self._sent = 0
        if example is not None:
            self._start(Stage(Layout.of_example(example)))

    @property
    def capacity(self) -> int:
        """The most items that the buffer holds."""
        return self._capacity

    def append(self, item: Any) -> None:
        """Add a copy of `item`, and drop the oldest item if the buffer was full."""
        with self._lock:
            stage = self._stage or Stage(Layout.of_example(item, "item"))
            if stage.filled == stage.rows:
                self._send(stage)
            stage.add(item)
            if self._stage is None:
                self._start(stage)

    def extend(self, items: Any) -> None:
        """Append several items, or none if any is wrong.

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
                stage = self._stage or Stage(Layout.of_example(items[0], "item"))
                checked = [stage.checked(item, stacked=False) for item in items]
                leaves = [np.stack(column) for column in zip(*checked)]
            else:
                stage = self._stage or Stage(_layout_of_stacked(items))
                leaves = stage.checked(items, stacked=True)
            if self._stage is None:
                self._start(stage)
            done = max(0, len(leaves[0]) - self._capacity)
            while done < len(leaves[0]):
                if stage.filled == stage.rows:
                    self._send(stage)
                done += stage.add_rows(leaves, done)

    def __len__(self) -> int:
        with self._lock:
            return self._size()

    def __getitem__(self, index: Any) -> Any:
        """The item at an int, or the items at an array of ints. 0 is the oldest, -1 the newest."""
        with self._lock:
            _check_not_traced()
            index = checked_index(index, self._size())
            return sampling.take(*self._up_to_date(), index)

    def __iter__(self) -> Iterator[Any]:
        """The items held at this moment, oldest first, as NumPy arrays."""
        if not len(self):
            return iter(())
        leaves, tree = jax.tree.flatten(jax.device_get(self.snapshot().contents()))
        return (jax.tree.unflatten(tree, item) for item in zip(*leaves))

    def sample(self, key: Any, n: int, *, replace: bool = True) -> Sample:
        """`n` items, drawn uniformly from those held. Raises `ValueError` if there are too few."""
        n, replace = whole_number(n, "n", 0), bool(replace)
        with self._lock:
            _check_not_traced()
            sampling.check_enough(self._size(), n, replace)
            return sampling.sample(*self._up_to_date(), sampling.as_key(key), n, replace, True)

    def snapshot(self) -> Ring:
        """A `Ring` of the items held now. It is a copy, which later appends leave intact."""
        with self._lock:
            _check_not_traced()
            return copy.copy(assemble(*self._up_to_date()))

    def __getstate__(self) -> stored.Record:
        with self._lock, _outside_any_trace():
            ring = stored.write(*self._up_to_date()) if self._stage else None
        return {"version": stored.VERSION, "capacity": self._capacity, "ring": ring}

    def __setstate__(self, record: stored.Record) -> None:
        stored.check_version(record)
        RingBuffer.__init__(self, record["capacity"])
        if record["ring"] is not None:
            with _outside_any_trace():
                storage, count = stored.read(record["ring"])
            self._sent = int(count)
            self._start(Stage(Layout.of_storage(storage)), assemble(storage, count))

    def __repr__(self) -> str:
        return f"RingBuffer(size={len(self)}, capacity={self._capacity})"

    def _size(self) -> int:
        return min(self._sent + self._stage.filled, self._capacity) if self._stage else 0

    def _holds_lists(self) -> bool:
        return self._stage is not None and isinstance(self._stage.layout.example(), list)

    def _start(self, stage: Stage, ring: Ring | None = None) -> None:
        with _outside_any_trace():
            ring = ring or Ring.empty(self._capacity, stage.layout.example())
        self._storage, self._count = ring._storage, ring._count
        self._has_x64 = jax.config.jax_enable_x64
        self._stage = stage

    def _send(self, stage: Stage) -> None:
        # Another thread may have another setting, under which JAX would narrow the ring.
        is_narrower = self._has_x64 and not jax.config.jax_enable_x64
        if is_narrower or not context.may_consume():
            with _outside_any_trace(), jax.enable_x64(self._has_x64), _unchecked():
                return self._insert(stage)
        return self._insert(stage)

    def _insert(self, stage: Stage) -> None:
        self._storage, self._count = insert.extend_in_place(
            self._storage, self._count, *stage.batch()
        )
        self._sent += stage.filled
        stage.clear()

    def _up_to_date(self) -> tuple[Any, Any]:
        """The storage and the count, with every staged item in them."""
        if (stage := self._stage) is None:
            raise ValueError(
                "This RingBuffer has seen no item, so it has no shapes yet. Append one first, or "
                "make it with RingBuffer(capacity, example)."
            )
        if stage.filled:
            self._send(stage)
        return self._storage, self._count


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


@contextlib.contextmanager
def _outside_any_trace() -> Iterator[None]:
    with jax.core.eval_context(), jax.disable_jit(False):
        yield


@contextlib.contextmanager
def _unchecked() -> Iterator[None]:
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


def _check_not_traced() -> None:
    if not compat.is_top_level():
        raise TypeError(
            "A RingBuffer cannot be read under a transformation, where jit would freeze its "
            "contents. Read it outside and pass in the result, or pass in buffer.snapshot()."
        )
