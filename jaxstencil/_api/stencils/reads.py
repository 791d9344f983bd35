"""What a captured kernel reads of its windows."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxstencil._api.stencils.window import Window

# Up to this many cells, a read of each is as quick as a loop over all, and compiles quickly enough.
MOST_READ_SINGLY = 64
_MOST_UNREAD = 3


@dataclasses.dataclass(frozen=True)
class WindowRead:
    """An int or a range of offsets for each stencil axis."""

    window: Window
    offsets: tuple[int | range, ...]

    @property
    def box(self) -> tuple[int, ...]:
        return tuple(len(entry) for entry in self.offsets if isinstance(entry, range))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.box + self.window._cell_shape


@dataclasses.dataclass(frozen=True)
class PositionRead:
    window: Window
    axis: int


def from_one_box(
    window: Window, offsets: Sequence[np.ndarray], read: Callable[[WindowRead], Any]
) -> Any | None:
    """The cells at these offsets, an array of them for each axis. None if they lie far apart."""
    offsets = [each.astype(np.int64) for each in np.broadcast_arrays(*offsets)]
    lows = [int(each.min()) for each in offsets]
    steps = [int(np.gcd.reduce((each - low).ravel())) or 1 for each, low in zip(offsets, lows)]
    ranges = [range(low, int(x.max()) + 1, step) for x, low, step in zip(offsets, lows, steps)]
    shape = list(map(len, ranges))
    if math.prod(shape) > _MOST_UNREAD * offsets[0].size:
        return None
    places = tuple((each - low) // step for each, low, step in zip(offsets, lows, steps))
    flat = np.ravel_multi_index(places, shape)
    box = read(WindowRead(window, tuple(x if len(x) > 1 else x[0] for x in ranges)))
    box = box.reshape(-1, *window._cell_shape)
    if np.array_equal(flat.ravel(), np.arange(len(box))):
        return box.reshape(flat.shape + window._cell_shape)
    is_unique = len(np.unique(flat)) == flat.size
    return box.at[flat.astype(np.int32)].get(mode="promise_in_bounds", unique_indices=is_unique)
