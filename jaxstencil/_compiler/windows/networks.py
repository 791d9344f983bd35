"""Order statistics of small windows, by networks of minima and maxima.

A first pass sorts every column, which then serves each window that holds it. The second merges the
columns, and drops each value as soon as it is known not to be wanted (Adams, 2021).
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxstencil._compiler.windows.footprint import Footprint
from jaxstencil._compiler.windows.passes import Passes, shifted
from jaxstencil._ir.kernel import Reader

_MOST_IN_BOXES = 81
_MOST_OTHERWISE = 49


def suits(footprint: Footprint) -> bool:
    has_columns = footprint.is_box and len(footprint.axes) > 1
    return footprint.count <= (_MOST_IN_BOXES if has_columns else _MOST_OTHERWISE)


def ranked(
    passes: Passes, cells: Sequence[int], footprint: Footprint, keys: int, ranks: Sequence[int]
) -> Sequence[int]:
    rank, axis, shape = len(cells), footprint.axes[0], footprint.terms.shape
    height = shape[axis] if len(footprint.axes) > 1 else shape[axis] // 3
    height = height if footprint.is_box else 1

    def at(read: Reader, array: int, index: np.ndarray) -> Any:
        offsets = np.multiply(index, footprint.spacings).tolist()
        return read(shifted(array, rank, dict(enumerate(offsets))))

    def column(read: Reader) -> list[Any]:
        singles = [[at(read, keys, k * np.eye(rank, dtype=int)[axis])] for k in range(height)]
        return _selected(singles, range(height))

    def window(read: Reader) -> list[Any]:
        lists, whole = [], shape[axis] // height * height
        for index in np.argwhere(footprint.mask):
            if index[axis] >= whole:
                lists.append([at(read, keys, index)])
            elif index[axis] % height == 0:
                lists.append([at(read, array, index) for array in columns])
        return _selected(lists, ranks)

    done = [height if a == axis else 1 for a in range(rank)]
    columns = passes.add(footprint.field_shape(cells, done), column) if height > 1 else [keys]
    return passes.add(footprint.field_shape(cells, shape), window)


def _selected(lists: list[list[Any]], ranks: Sequence[int]) -> list[Any]:
    """The values with these ranks, among those of some sorted lists."""
    while len(lists) > 1:
        a, b, *lists = sorted(lists, key=len)
        if not lists and len(ranks) <= 2:
            return [_of_two_lists(a, b, k) for k in ranks]
        too_low = max(0, min(ranks) - sum(map(len, lists)))
        lists.append(_merged(a, b)[too_low : max(ranks) + 1])
        ranks = [k - too_low for k in ranks]
    return [lists[0][k] for k in ranks]


def _of_two_lists(a: Sequence[Any], b: Sequence[Any], rank: int) -> Any:
    """The least, over all ways to take `rank + 1` values from their starts, of the greatest."""
    options = []
    for i in range(max(0, rank + 1 - len(b)), min(len(a), rank + 1) + 1):
        options.append(functools.reduce(lax.max, [*a[:i][-1:], *b[: rank + 1 - i][-1:]]))
    return functools.reduce(lax.min, options)


def _merged(a: Sequence[Any], b: Sequence[Any]) -> list[Any]:
    """Batcher's odd-even merge, for any lengths."""
    if not (a and b):
        return [*a, *b]
    if len(a) == len(b) == 1:
        return [lax.min(a[0], b[0]), lax.max(a[0], b[0])]
    (first, *evens), odds = _merged(a[::2], b[::2]), _merged(a[1::2], b[1::2])
    pairs = [x for pair in zip(odds, evens) for x in (lax.min(*pair), lax.max(*pair))]
    return [first, *pairs, *odds[len(evens) :], *evens[len(odds) :]]
