"""A ring's storage as a table of cells, and reads of it by index.

A *cell* is a whole item or, with streams, one stream's part of an item. An *index* is a tuple of
int32 arrays: times, which count from the oldest item, and then streams if there are any.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._api.arguments.convert import as_wide_array
from jaxstencil._api.rings import counting
from jaxstencil._base.sizes import any_symbolic
from jaxstencil.primitives.ring_read import SKIP, read_rows

Index = tuple[Any, ...]

# Native code takes a moment to load and compile, which a small ring or read would not repay. A read
# by index needs more, since XLA can fuse its own with what comes next.
_LEAST_DRAWS, _LEAST_CELLS = 2, 1024
_LEAST_ROWS, _LEAST_BYTES = 64, 8 << 20
_LEAST_FENCED_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class Table:
    """`streams` is how many there are, or None if items are taken whole."""

    capacity: int
    streams: int | None

    @classmethod
    def of(cls, storage: Any, streams: bool = False) -> Table:
        leaves = jax.tree.leaves(storage)
        if not streams:
            return cls(leaves[0].shape[0], None)
        leading = {leaf.shape[1] if leaf.ndim > 1 else 0 for leaf in leaves}
        if len(leading) > 1 or 0 in leading:
            shapes = jax.tree.map(lambda leaf: str(leaf.shape[1:]), storage)
            raise ValueError(
                "With streams, every leaf of an item needs the same leading axis, with one entry "
                f"for each stream. These items have the shapes {shapes}."
            )
        table = cls(*leaves[0].shape[:2])
        table.check_size(counting.MAX_CAPACITY)
        return table

    @property
    def width(self) -> int:
        return self.streams or 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.capacity, self.streams) if self.streams else (self.capacity,)

    @property
    def cells(self) -> int:
        return self.capacity * self.width

    def check_size(self, most: int) -> None:
        if self.cells > most:
            what = "capacity times the number of streams" if self.streams else "capacity"
            raise ValueError(f"The {what} must be at most {most} here, got {self.cells}.")

    def split(self, flat: Any) -> Index:
        """Cells that are numbered in row-major order, from 0, as rows and streams."""
        width = np.int32(self.width)
        return (lax.div(flat, width), lax.rem(flat, width)) if self.streams else (flat,)

    def joined(self, index: Index) -> Any:
        """The inverse of `split`."""
        return index[0] * self.width + index[1] if self.streams else index[0]

    def places(self, count: Any, index: Index, wanted: Any = True) -> Index:
        """The index with slots for times, and `SKIP` where it is not wanted."""
        slots = counting.slots_of(count, self.capacity, index[0])
        return slots if wanted is True else jnp.where(wanted, slots, SKIP), *index[1:]

    def flat_places(self, count: Any, index: Index, wanted: Any) -> Any:
        return jnp.where(wanted, self.joined(self.places(count, index)), SKIP).ravel()


def backend_for_draws(storage: Any, table: Table, n: int) -> str:
    is_large = table.cells >= _LEAST_CELLS or _bytes(storage) >= _LEAST_BYTES
    return "auto" if is_large and n >= _LEAST_DRAWS else "xla"


def backend_for_tree(table: Table) -> str:
    return "auto" if table.cells >= _LEAST_CELLS else "xla"


def is_large_read(storage: Any, results: Any) -> bool:
    return _bytes(storage) >= _LEAST_BYTES and _bytes(results) >= _LEAST_FENCED_BYTES


def read(storage: Any, places: Index, masked: bool, backend: str) -> Any:
    leaves, tree = jax.tree.flatten(storage)
    return jax.tree.unflatten(tree, read_rows(leaves, places, masked=masked, backend=backend))


def gather(storage: Any, count: Any, index: Index, wanted: Any, backend: str) -> Any:
    return read(
        storage, Table.of(storage).places(count, index, wanted), wanted is not True, backend
    )


def spread(index: Index, offsets: Any, wanted: Any) -> Index:
    """Each of a flat index's cells, moved in time by a row of offsets. Zero where not wanted."""
    times = index[0][:, None] + offsets
    parts = times, *(jnp.broadcast_to(streams[:, None], times.shape) for streams in index[1:])
    return tuple(jnp.where(wanted, part, 0) for part in parts)


def public(index: Index) -> Any:
    """As a user gives it to `ring[...]`."""
    return index if len(index) > 1 else index[0]


@jax.jit
def take(storage: Any, count: Any, index: Index) -> Any:
    """Zeros where the index has no item."""
    index, is_held = resolved(Table.of(storage, len(index) > 1), count, index)
    return gather(storage, count, index, is_held, _backend_for_reads(storage, index[0].size))


@functools.partial(jax.jit, static_argnums=2)
def oldest(storage: Any, count: Any, n: int) -> Any:
    times = jnp.arange(n, dtype=np.int32)
    return gather(storage, count, (times,), True, _backend_for_reads(storage, n))


def resolved(table: Table, count: Any, given: Index) -> tuple[Index, Any]:
    """An index in range, from any integers of either sign, and where those were in range."""
    sizes, index = (counting.size(count, table.capacity), table.width), []
    is_held: Any = True
    for part, size in zip(jnp.broadcast_arrays(*given), sizes):
        narrow = part.astype(np.int32)
        is_exact = (narrow.astype(part.dtype) == part) & ((narrow < 0) == (part < 0))
        is_held &= is_exact & (-size <= narrow) & (narrow < size)
        index.append(jnp.where(narrow < 0, narrow + size, narrow))
    return tuple(jnp.where(is_held, part, 0) for part in index), is_held


def checked_index(index: Any, storage: Any, size: int | None) -> Index:
    """Integer arrays, from what a user wrote. They are in range if `size` is given."""
    if not (isinstance(index, tuple) and len(index) == 2 and _has_leading_axes(storage)):
        return (checked_integers(index, size, "items"),)
    streams = None if size is None else Table.of(storage, True).streams
    parts = (
        checked_integers(index[0], size, "items"),
        checked_integers(index[1], streams, "streams"),
    )
    jnp.broadcast_shapes(*(part.shape for part in parts))
    return parts


def checked_integers(index: Any, size: int | None, unit: str) -> Any:
    if isinstance(index, (slice, tuple)):
        raise TypeError(
            f"A ring's index must be an int or an array of ints, got {index!r:.80}. Use "
            "ring[jnp.arange(start, stop)] for a range, and index the result for part of an item. "
            "If items have streams, ring[times, streams] reads those."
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
        raise IndexError(f"Index {wrong} is out of range for a ring that holds {size} {unit}.")
    return index


def _has_leading_axes(storage: Any) -> bool:
    return any(leaf.ndim > 1 for leaf in jax.tree.leaves(storage))


def _backend_for_reads(storage: Any, rows: int) -> str:
    return "auto" if _bytes(storage) >= _LEAST_BYTES and rows >= _LEAST_ROWS else "xla"


def _bytes(storage: Any) -> int:
    leaves = [leaf for leaf in jax.tree.leaves(storage) if not any_symbolic(leaf.shape)]
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
