"""The `Ring` pytree and its reads."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.convert import as_wide_array
from jaxstencil._api.rings import context, counting, items, predicate, sampling, sequences, stored
from jaxstencil._api.rings.sampling import Sample
from jaxstencil._base import compat
from jaxstencil.primitives.fence import fence

CONSUMED = (
    "This ring was consumed by an insert, which updated its memory in place. Use the ring that the "
    "insert returned, as in `ring = ring_insert(ring, item)`, or pass donate=False to keep both."
)


class Ring:
    """The newest `capacity` items of a stream, as a pytree. Make one with `Ring.empty`.

    `ring_insert` and `ring_extend` add to it. Index 0 is the oldest item and -1 the newest.
    """

    __module__ = "jaxstencil"
    __slots__ = ("__weakref__", "_count", "_is_consumed", "_layout", "_redo_insert", "_storage")

    _storage: Any
    _count: Any
    _is_consumed: bool
    # Set only on the result of an eager insert, to spare the next one most of its checks.
    _layout: items.Layout | None
    # Set only by a traced insert into this ring. It traces that insert again, from a new count.
    _redo_insert: Callable[[Any], None]

    def __init__(self, *args: Any, **kwargs: Any):
        raise TypeError("Make a ring with Ring.empty(capacity, example).")

    @staticmethod
    def empty(capacity: int, example: Any) -> Ring:
        """A ring for items with the structure, shapes and dtypes of `example`, which it leaves out.

        `example` is any pytree of arrays, numbers or `jax.ShapeDtypeStruct`s.
        """
        capacity = items.whole_number(capacity, "capacity", 1, counting.MAX_CAPACITY)
        layout = items.Layout.of_example(example)
        leaves = [
            jnp.zeros((capacity, *s), dtype) for s, dtype in zip(layout.shapes, layout.dtypes)
        ]
        return assemble(layout.tree.unflatten(leaves), jnp.zeros((), np.uint32))

    @property
    def capacity(self) -> int:
        """The most items that the ring holds."""
        return jax.tree.leaves(self._storage)[0].shape[self._count.ndim]

    @property
    def size(self) -> jax.Array:
        """How many items the ring holds, as an int32 array."""
        return counting.size(self._live_count(), self.capacity)

    def __getitem__(self, index: Any) -> Any:
        """The item at an int, or the items at an array of ints.

        An index out of range raises `IndexError` eagerly, and reads zeros under a transformation.
        """
        storage, count = parts(self)
        index = checked_index(index, self._known_size() if context.is_eager() else None)
        return self._after_reading(sampling.take(storage, count, index))

    def contents(self) -> Any:
        """Every item, oldest first, stacked along a leading axis."""
        storage, count = parts(self)
        try:
            size = self._known_size()
        except jax.errors.TracerArrayConversionError:
            raise TypeError(
                "contents() needs a concrete size, and this ring's is traced. Use "
                "ring[jnp.arange(ring.capacity)], which has zeros from index ring.size on."
            ) from None
        return sampling.oldest(storage, count, size)

    def sample(self, key: Any, n: int, *, replace: bool = True) -> Sample:
        """`n` items, drawn uniformly from those held.

        If there are too few, an eager call raises `ValueError`, and a traced one sets `valid` to
        false for the draws that it could not make.
        """
        storage, count = parts(self)
        n, replace, is_eager = items.whole_number(n, "n", 0), bool(replace), context.is_eager()
        drawn = sampling.sample(storage, count, sampling.as_key(key), n, replace, is_eager)
        if not is_eager:
            return self._after_reading(drawn)
        # The draw is harmless either way, and runs while this is checked.
        sampling.check_enough(self._known_size(), n, replace)
        return drawn

    def sample_sequences(
        self, key: Any, n: int, length: int, *, ends: Callable[[Any], Any] | None = None
    ) -> Sample:
        """`n` runs of `length` consecutive items, drawn uniformly and with replacement.

        `ends(item)` is true for an episode's last item, which can then only come last in a run.
        So no run starts in the last `length - 1` steps of an episode.
        Items and indices have leading axes `(n, length)`, and `valid` has shape `(n,)`. If there
        is no such run, an eager call raises `ValueError`, and a traced one sets `valid` to false.
        """
        storage, count = parts(self)
        sampling.check_key(key := sampling.as_key(key))
        n, length = items.whole_number(n, "n", 0), items.whole_number(length, "length", 1)
        if ends is not None:
            ends = predicate.trace(ends, items.Layout.of_storage(storage).example())
        must_be_met = n > 0 and context.is_eager()
        if must_be_met and length > (size := self._known_size()):
            raise ValueError(
                f"length is {length}, but the ring holds only {size} items. Lower length, or "
                "insert more first."
            )
        drawn = sequences.sample(storage, count, key, ends, n, length)
        if must_be_met and ends is not None and not np.asarray(drawn.valid)[0]:
            raise ValueError(
                f"length is {length}, but no episode in the ring has that many items. Lower "
                "length, or check that ends(item) is true only for an episode's last item."
            )
        return self._after_reading(drawn)

    def __iter__(self) -> NoReturn:
        # Python would otherwise index until IndexError, which a traced ring never raises.
        raise TypeError("A Ring is not iterable. Use ring.contents().")

    def __copy__(self) -> Ring:
        """A copy has memory of its own, or an insert into one would consume both."""
        return jax.tree.map(copy.copy, self)

    def __deepcopy__(self, memo: Any) -> Ring:
        return self.__copy__()

    def __getstate__(self) -> stored.Record:
        return stored.write(self._storage, self._live_count())

    def __setstate__(self, record: stored.Record) -> None:
        self._storage, self._count = stored.read(record)
        self._is_consumed, self._layout = False, None

    def __repr__(self) -> str:
        count = self._count
        if self._is_consumed or _is_deleted(count):
            return "Ring(consumed)"
        if not isinstance(count, jax.Array) or count.shape != () or count.dtype != np.uint32:
            return f"Ring(storage={self._storage!r}, count={count!r})"
        size = "traced" if isinstance(count, jax.core.Tracer) else self._known_size()
        item = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape[1:])}", self._storage)
        return f"Ring(size={size}, capacity={self.capacity}, item={item})"

    def _live_count(self) -> Any:
        if self._is_consumed or _is_deleted(self._count):
            raise ValueError(CONSUMED)
        return self._count

    def _known_size(self) -> int:
        return min(int(np.asarray(self._count)), self.capacity)

    def _after_reading(self, result: Any) -> Any:
        """Order any insert into this ring after this read, so that it can still work in place.

        The count is swapped for an equal value. One from another trace would leak, so it is left.
        """
        if not compat.is_of_current_trace(self._count):
            return result
        leaves, tree = jax.tree.flatten(result)
        self._count, leaves = fence(self._count, leaves)
        if hasattr(self, "_redo_insert"):
            self._redo_insert(self._count)
        return jax.tree.unflatten(tree, leaves)


def assemble(storage: Any, count: Any, layout: items.Layout | None = None) -> Ring:
    ring = object.__new__(Ring)
    ring._storage, ring._count, ring._is_consumed, ring._layout = storage, count, False, layout
    return ring


def parts(ring: Ring) -> tuple[Any, Any]:
    """The storage and the count of one usable ring."""
    if not isinstance(ring, Ring):
        raise TypeError(
            f"ring must be a Ring, got {type(ring).__name__}. Make one with Ring.empty, or "
            "use a RingBuffer's own methods."
        )
    count = ring._live_count()
    if count.ndim:
        raise ValueError(
            f"ring is a batch of rings, of shape {count.shape}. Use it under jax.vmap."
        )
    return ring._storage, count


def checked_index(index: Any, size: int | None) -> Any:
    """An integer array. It is in range if `size` is given."""
    if isinstance(index, (slice, tuple)):
        raise TypeError(
            f"A ring's index must be an int or an array of ints, got {index!r}. Use "
            "ring[jnp.arange(start, stop)] for a range, and index the result for part of an item."
        )
    if isinstance(index, int) and not isinstance(index, bool):
        least = most = index
        index = np.int32(max(-(2**31), min(index, 2**31 - 1)))
    else:
        index = as_wide_array(index, "A ring's index")
        if index.size and not jnp.issubdtype(index.dtype, jnp.integer):
            raise TypeError(
                f"A ring's index must be an int or an array of ints, got {index.dtype}."
            )
        if size is None and isinstance(index, jax.Array) and index.size:
            return index
        index = np.asarray(index) if index.size else np.zeros(index.shape, np.int32)
        if not index.size:
            return index
        least, most = int(index.min()), int(index.max())
        # JAX would wrap a wide index around, into range.
        index = np.clip(index.astype(np.float64), -(2**31), 2**31 - 1).astype(np.int32)
    if size is not None and not -size <= least <= most < size:
        wrong = most if most >= size else least
        raise IndexError(f"Index {wrong} is out of range for a ring that holds {size} items.")
    return index


def _is_deleted(array: Any) -> bool:
    is_concrete = not isinstance(array, jax.core.Tracer) and hasattr(array, "is_deleted")
    return is_concrete and array.is_deleted()


def _flatten(ring: Ring) -> tuple[tuple[Any, Any], None]:
    if ring._is_consumed:
        raise ValueError(CONSUMED)
    return (ring._storage, ring._count), None


def _flatten_with_keys(ring: Ring) -> tuple[list[tuple[Any, Any]], None]:
    (storage, count), _ = _flatten(ring)
    return [(stored.STORAGE_KEY, storage), (stored.COUNT_KEY, count)], None


jax.tree_util.register_pytree_with_keys(
    Ring, _flatten_with_keys, lambda _, children: assemble(*children), _flatten
)
jax.export.register_pytree_node_serialization(
    Ring,
    serialized_name="jaxstencil.Ring",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: None,
)
