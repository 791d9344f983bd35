"""Host memory where a `RingBuffer` collects items, to send them to its ring in batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxstencil._api.arguments.arrays import aligned_empty, is_key
from jaxstencil._api.rings import items
from jaxstencil._base.compat import ConcreteArray

# Every batch is sent at full length, so that one compiled insert serves all. These bounds keep a
# nearly empty batch cheap, and spread the cost of the call thinly over a full one.
_MOST_ROWS = 256
_MOST_BYTES = 1 << 19


class Stage:
    """The first `filled` rows of each of `arrays` are items. Random keys are held as their data."""

    def __init__(self, layout: items.Layout, capacity: int):
        self.layout = layout
        self._plain = [
            jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf.dtype) else leaf
            for leaf in jax.tree.leaves(layout.example())
        ]
        row_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in self._plain)
        self.rows = max(1, min(_MOST_ROWS, capacity, _MOST_BYTES // max(1, row_bytes)))
        self._direct = list(zip(layout.shapes, layout.dtypes, layout.plain_scalars))
        self.clear(is_in_use=True)

    def clear(self, *, is_in_use: bool) -> None:
        """Starts on new memory if an insert may still be reading the old."""
        if is_in_use:
            self.arrays: list[Any] = [
                aligned_empty((self.rows, *leaf.shape), leaf.dtype) for leaf in self._plain
            ]
        self.filled = 0

    def add(self, item: Any) -> None:
        """Copy one item in. It counts only once every leaf is written."""
        if not self._add_directly(item, self.filled):
            # Converting the item may read the buffer, which empties the stage.
            leaves = self.checked(item, stacked=False)
            for array, leaf in zip(self.arrays, leaves):
                array[self.filled] = leaf
        self.filled += 1

    def add_rows(self, leaves: Sequence[np.ndarray], start: int) -> int:
        """Copy in as many checked items as fit, from `start` on, and say how many that was."""
        n = min(self.rows - self.filled, len(leaves[0]) - start)
        for array, leaf in zip(self.arrays, leaves):
            array[self.filled : self.filled + n] = leaf[start : start + n]
        self.filled += n
        return n

    def checked(self, item: Any, *, stacked: bool) -> list[np.ndarray]:
        return list(map(on_host, self.layout.checked(item, stacked=stacked, copy=False)))

    def leaves(self) -> list[Any]:
        return [
            jax.random.wrap_key_data(array, dtype=dtype) if array.dtype != dtype else array
            for array, dtype in zip(self.arrays, self.layout.dtypes)
        ]

    def _add_directly(self, item: Any, row: int) -> bool:
        """Write the item if NumPy's own assignment is right for it, as it nearly always is."""
        try:
            values = self.layout.tree.flatten_up_to(item)
            for value, array, (shape, dtype, scalars) in zip(values, self.arrays, self._direct):
                if (kind := type(value)) is ConcreteArray:
                    value, kind = np.asarray(value), np.ndarray
                if kind is np.ndarray:
                    given = value.dtype
                    if value.shape != shape or not (
                        given == dtype or given.kind == array.dtype.kind == "f"
                    ):
                        return False
                elif kind not in scalars:
                    return False
                array[row] = value
        except (TypeError, ValueError, OverflowError):
            return False
        return True


def on_host(leaf: Any) -> np.ndarray:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(
            "A RingBuffer cannot hold a traced value. Under a transformation, use a Ring and "
            "ring_insert."
        )
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf.dtype) else leaf)
