"""Where the elements of a strided view lie in a flat array."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np

# Steps of NumPy's exact overlap solver, after which marking every element is the surer way.
_MOST_SOLVER_WORK = 100_000


@dataclasses.dataclass(frozen=True)
class Layout:
    """Element `i` of the view is at `offset + sum(i[k] * strides[k])`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, axes: Iterable[tuple[int, int]], offset: int = 0) -> Layout:
        """From a `(size, stride)` for each axis. An axis that is never stepped gets stride 0."""
        axes = list(axes)
        strides = tuple(stride if size > 1 else 0 for size, stride in axes)
        return cls(tuple(size for size, _ in axes), strides, offset)

    @classmethod
    def dense(cls, shape: Sequence[int]) -> Layout:
        return cls.of((size, math.prod(shape[k + 1 :])) for k, size in enumerate(shape))

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def first(self) -> int:
        """The least index in a view that is not empty."""
        return self.offset + sum((size - 1) * min(stride, 0) for size, stride in self.axes)

    @property
    def span(self) -> int:
        """The number of elements from the least index to the greatest."""
        return 1 + sum((size - 1) * abs(stride) for size, stride in self.axes)

    def fits(self, length: int) -> bool:
        return self.first >= 0 and self.first + self.span <= length

    def offset_range(self, length: int) -> tuple[int, int]:
        """The least and greatest offsets at which the view fits."""
        least = self.offset - self.first
        return least, least + length - self.span

    def moved_to(self, offset: int) -> Layout:
        return dataclasses.replace(self, offset=offset)

    def picked(self, axes: Iterable[int]) -> Layout:
        """These axes in this order, at index 0 of the others."""
        return Layout.of([self.axes[axis] for axis in axes], self.offset)

    def flipped(self, axes: Iterable[int]) -> Layout:
        strides, offset = list(self.strides), self.offset
        for axis in axes:
            offset += (self.shape[axis] - 1) * strides[axis]
            strides[axis] *= -1
        return Layout(self.shape, tuple(strides), offset)

    def merged(self) -> Layout:
        """The same elements in the same order, on as few axes as possible."""
        axes: list[tuple[int, int]] = []
        for size, stride in self.axes:
            if axes and axes[-1][1] == size * stride:
                axes[-1] = axes[-1][0] * size, stride
            elif size != 1:
                axes.append((size, stride))
        return Layout.of(axes, self.offset)

    @property
    def backward_axes(self) -> list[int]:
        return [axis for axis, stride in enumerate(self.strides) if stride < 0]

    @property
    def memory_order(self) -> list[int]:
        """The axes that move through memory, from the longest step to the shortest."""
        moving = [axis for axis, (size, stride) in enumerate(self.axes) if size > 1 and stride]
        return sorted(moving, key=lambda axis: -abs(self.strides[axis]))

    @property
    def is_nested(self) -> bool:
        """Whether each step clears all shorter ones, as in any slice, transpose or broadcast."""
        order = self.memory_order
        return all(
            abs(self.strides[axis]) >= self.picked(order[k + 1 :]).span
            for k, axis in enumerate(order)
        )

    def overlaps(self) -> bool:
        """Whether two elements of the view are the same element of the array. This is exact."""
        if self.size == 0:
            return False
        if self.size > self.span or any(n > 1 and not stride for n, stride in self.axes):
            return True
        if self.is_nested:
            return False
        plain = self.flipped(self.backward_axes).picked(self.memory_order)
        try:
            return _has_collision(plain)
        except np.exceptions.TooHardError:
            marks = np.zeros(plain.span, bool)
            np.lib.stride_tricks.as_strided(marks, plain.shape, plain.strides)[...] = True
            return int(np.count_nonzero(marks)) < plain.size

    def batch_rank(self, array_shape: Sequence[int]) -> int:
        """How many leading axes the view shares with the array, reading only within each entry."""
        rank = 0
        for (size, stride), array_size in zip(self.axes, array_shape[:-1]):
            entry = math.prod(array_shape[rank + 1 :])
            is_shared = size == array_size and (stride == entry or size == 1)
            if not is_shared or not self.after(rank + 1).fits(entry):
                break
            rank += 1
        return rank

    def after(self, rank: int) -> Layout:
        return self.picked(range(rank, len(self.shape)))


def _has_collision(layout: Layout) -> bool:
    """Two colliding indices first differ on some axis, and the lesser can be shifted to 0 there."""
    # Only the addresses of this view are looked at, never its elements.
    view = np.lib.stride_tricks.as_strided(np.empty(1, bool), layout.shape, layout.strides)
    return any(
        np.shares_memory(
            view[(0,) * axis][:1],
            view[(0,) * axis][1:],
            max_work=_MOST_SOLVER_WORK,  # type: ignore[arg-type]
        )
        for axis in range(view.ndim)
    )
