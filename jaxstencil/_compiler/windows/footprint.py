"""The cells of a window that a reduction covers."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from jaxstencil._ir.kernel import Span, Tap

# Beyond this many holes for each of its cells, a window is better read a cell at a time.
_SPARSEST = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Footprint:
    """All have an entry for each axis of the domain, and `terms` has the shape of the window.

    Entry `k` of `terms` is the number of the term, or -1 for a hole, that cell `i` reads at index
    `strides * i + spacings * k` of a *field*: an array with the term of every element.
    """

    terms: np.ndarray
    spacings: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(
        cls, rank: int, offsets: Mapping[int, np.ndarray], strides: Mapping[int, int]
    ) -> Footprint | None:
        """`offsets` start from 0. None if two terms read the same cell, or they lie far apart."""
        count = len(next(iter(offsets.values())))
        every = [offsets.get(axis, np.zeros(1, int)) for axis in range(rank)]
        spacings = [int(np.gcd.reduce(each)) or 1 for each in every]
        indices = tuple(each // spacing for each, spacing in zip(every, spacings))
        shape = [int(each.max()) + 1 for each in indices]
        if math.prod(shape) > _SPARSEST * count:
            return None
        terms = np.full(shape, -1)
        terms[indices] = np.arange(count)
        found = cls(terms, tuple(spacings), tuple(strides.get(axis, 1) for axis in range(rank)))
        return found if found.count == count else None

    @functools.cached_property
    def mask(self) -> np.ndarray:
        return self.terms >= 0

    @functools.cached_property
    def count(self) -> int:
        return int(self.mask.sum())

    @property
    def is_box(self) -> bool:
        return self.count == self.terms.size

    @property
    def axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.terms.shape) if size > 1]

    @functools.cached_property
    def pieces(self) -> int:
        """One for a box, and otherwise the number of its runs."""
        return 1 if self.is_box else len(runs(self.mask, self.axes[0])[1])

    def where(self, is_kept: np.ndarray) -> Footprint:
        """`is_kept` has an entry for each term."""
        return dataclasses.replace(self, terms=np.where(is_kept[self.terms], self.terms, -1))

    def field_shape(self, cells: Sequence[int], done: Sequence[int] | None = None) -> list[int]:
        """With `done`, that of the summaries of every box of that shape."""
        sides = zip(cells, self.strides, self.terms.shape, self.spacings)
        return [
            stride * (n - 1) + spacing * (size - (done[axis] if done else 1)) + 1
            for axis, (n, stride, size, spacing) in enumerate(sides)
        ]

    def cells(self, field_shape: Sequence[int]) -> list[int]:
        reach = self.field_shape([1] * len(field_shape))
        return [(n - size) // k + 1 for n, size, k in zip(field_shape, reach, self.strides)]

    def start(self, array: int) -> Tap:
        """The element of such an array at which a cell's window starts."""
        return Tap(tuple(Span(axis, stride=n) for axis, n in enumerate(self.strides)), array)

    def box(self, array: int, axes: Sequence[int], *, is_strided: bool = False) -> Tap:
        """The elements of a window along some axes."""
        spans = [Span(a, stride=n if is_strided else 1) for a, n in enumerate(self.strides)]
        for axis in axes:
            size, spacing = self.terms.shape[axis], self.spacings[axis]
            spans[axis] = spans[axis]._replace(size=size, spacing=spacing)
        return Tap(tuple(spans), array)

    def squeezed(self, array: np.ndarray) -> np.ndarray:
        """An array like `terms`, in the shape that the whole `box` is read in."""
        return array.reshape([array.shape[axis] for axis in self.axes])

    def dilated(self) -> np.ndarray:
        """`terms`, with the holes that the spacings leave."""
        terms = np.full(self.field_shape([1] * self.terms.ndim), -1)
        terms[tuple(slice(None, None, spacing) for spacing in self.spacings)] = self.terms
        return terms

    def __str__(self) -> str:
        box = "x".join(str(self.terms.shape[axis]) for axis in self.axes)
        return box if self.is_box else f"{self.count} cells of {box}"


def runs(mask: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The index at which each run of true values along an axis starts, and its length."""
    steps = np.diff(np.moveaxis(mask, axis, -1).astype(np.int8), prepend=0, append=0)
    starts, stops = np.argwhere(steps == 1), np.argwhere(steps == -1)
    order = np.argsort([*(a for a in range(mask.ndim) if a != axis), axis])
    return starts[:, order], stops[:, -1] - starts[:, -1]
