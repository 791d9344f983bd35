"""What `Ring` and `PriorityRing` share: their state, reads by index, copies and pickles."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.rings import cells, context, counting, items, stored
from jaxstencil._base import compat
from jaxstencil.primitives.fence import fence
from jaxstencil.primitives.ring_read import zero_rows

CONSUMED = (
    "This ring was consumed by an insert or an update, which changed its memory in place. Use the "
    "ring that was returned, as in `ring = ring_insert(ring, item)`, or pass donate=False to keep "
    "both."
)


class State(NamedTuple):
    """`ranking` is a `Ranking`, or None in a ring without priorities."""

    storage: Any
    counter: Any
    ranking: Any = None


class AnyRing:
    __slots__ = ("__weakref__", "_is_consumed", "_layout", "_redo_write", "_state")

    _state: State
    _is_consumed: bool
    # Set only on the result of an eager insert, to spare the next one most of its checks.
    _layout: items.Layout | None
    # Set only by a traced write into this ring. It traces that write again, from a new count.
    _redo_write: Callable[[State], None]

    def __init__(self, *args: Any, **kwargs: Any):
        raise TypeError(f"Make a ring with {type(self).__name__}.empty(capacity, example).")

    @classmethod
    def _of(cls, state: State, layout: items.Layout | None = None) -> Self:
        ring = object.__new__(cls)
        ring._state, ring._is_consumed, ring._layout = state, False, layout
        return ring

    @property
    def capacity(self) -> int:
        """The most items that the ring holds."""
        return jax.tree.leaves(self._state.storage)[0].shape[self._state.counter.ndim]

    @property
    def size(self) -> jax.Array:
        """How many items the ring holds, as an int32 array."""
        return counting.size(self._live().counter, self.capacity)

    def __getitem__(self, index: Any) -> Any:
        """The item at an int, the items at an array of ints, or `ring[times, streams]`.

        An index out of range raises `IndexError` eagerly, and reads zeros under a transformation.
        """
        storage, count, _ = state_of(self)
        size = self._known_size() if context.is_eager() else None
        return self._after_reading(
            cells.take(storage, count, cells.checked_index(index, storage, size))
        )

    def contents(self) -> Any:
        """Every item, oldest first, stacked along a leading axis."""
        storage, count, _ = state_of(self)
        try:
            size = self._known_size()
        except jax.errors.TracerArrayConversionError:
            raise TypeError(
                "contents() needs a concrete size, and this ring's is traced. Use "
                "ring[jnp.arange(ring.capacity)], which has zeros from index ring.size on."
            ) from None
        return cells.oldest(storage, count, size)

    def __iter__(self) -> NoReturn:
        # Python would otherwise index until IndexError, which a traced ring never raises.
        raise TypeError(f"A {type(self).__name__} is not iterable. Use ring.contents().")

    def __copy__(self) -> Self:
        """A copy has memory of its own, or an insert into one would consume both."""
        return jax.tree.map(copy.copy, self)

    def __deepcopy__(self, memo: Any) -> Self:
        return self.__copy__()

    def __getstate__(self) -> stored.Record:
        return stored.write(*self._live())

    def __setstate__(self, record: stored.Record) -> None:
        self._state, self._is_consumed, self._layout = State(*stored.read(record)), False, None

    def __repr__(self) -> str:
        name, (storage, count, _) = type(self).__name__, self._state
        if self._is_consumed or _is_deleted(count):
            return f"{name}(consumed)"
        if not isinstance(count, jax.Array) or count.shape != () or count.dtype != np.uint32:
            return f"{name}(storage={storage!r}, count={count!r})"
        size = "traced" if isinstance(count, jax.core.Tracer) else self._known_size()
        item = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape[1:])}", storage)
        return f"{name}(size={size}, capacity={self.capacity}, item={item})"

    def _live(self) -> State:
        if self._is_consumed or _is_deleted(self._state.counter):
            raise ValueError(CONSUMED)
        return self._state

    def _known_size(self) -> int:
        return min(int(np.asarray(self._state.counter)), self.capacity)

    def _after_reading(self, result: Any) -> Any:
        """Order any write into this ring after this read, so that it can still work in place.

        The count is swapped for an equal value. One from another trace would leak, so it is left.
        """
        if not compat.is_of_current_trace(self._state.counter):
            return result
        leaves, tree = jax.tree.flatten(result)
        is_large = cells.is_large_read(self._state.storage, leaves)
        count, leaves = fence(self._state.counter, leaves, is_large)
        self._state = self._state._replace(counter=count)
        if hasattr(self, "_redo_write"):
            self._redo_write(self._state)
        return jax.tree.unflatten(tree, leaves)


def empty_state(types: Any) -> State:
    return State(
        jax.tree.map(lambda x: zero_rows(x.shape, x.dtype), types), jnp.zeros((), np.uint32)
    )


def state_of(ring: AnyRing) -> State:
    """Of one usable ring."""
    if not isinstance(ring, AnyRing):
        raise TypeError(
            f"ring must be a Ring or a PriorityRing, got {type(ring).__name__}. Make one with "
            "Ring.empty, or use a RingBuffer's own methods."
        )
    state = ring._live()
    if state.counter.ndim:
        raise ValueError(
            f"ring is a batch of rings, of shape {state.counter.shape}. Use it under jax.vmap."
        )
    return state


def flattening(ring: AnyRing) -> State:
    """A pytree's leaves may be anything, so this checks no more than it must."""
    if ring._is_consumed:
        raise ValueError(CONSUMED)
    return ring._state


def _is_deleted(array: Any) -> bool:
    is_concrete = not isinstance(array, jax.core.Tracer) and hasattr(array, "is_deleted")
    return is_concrete and array.is_deleted()
