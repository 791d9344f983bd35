"""Where a cell of a grid looks in an array, and boxes of such cells."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, SupportsInt

from jaxstencil._base.sizes import ceil_div
from jaxstencil._base.unsupported import Unsupported

# `(start, stop)` on each axis.
Box = tuple[tuple[int, int], ...]


class Index(NamedTuple):
    """`(stride * cell[axis] + offset) // divisor`. With no axis it is `offset` at every cell.

    An `exact` one is used only at cells where the division leaves nothing over.
    """

    axis: int | None
    offset: int = 0
    stride: int = 1
    divisor: int = 1
    exact: bool = False

    @classmethod
    def fixed(cls, offset: SupportsInt) -> Index:
        return cls(None, int(offset), 0)

    def at(self, cell: int) -> int:
        return (self.stride * cell + self.offset) // self.divisor

    def plus(self, offset: int) -> Index:
        return self._replace(offset=self.offset + int(offset) * self.divisor) if offset else self

    def times(self, factor: int) -> Index:
        factor = int(factor)
        if factor == 1:
            return self
        if self.axis is None or factor == 0:
            return Index.fixed(self.offset * factor)
        if self.divisor == 1 or self.exact:
            return self._with(self.stride * factor, self.offset * factor, self.divisor, self.exact)
        if factor == -1:
            return self._with(-self.stride, self.divisor - 1 - self.offset, self.divisor, False)
        raise Unsupported("it takes steps through an array that is then repeated")

    def over(self, divisor: int, *, exact: bool = False) -> Index:
        if divisor == 1 or self.axis is None:
            return self._replace(offset=self.offset // int(divisor))
        exact &= self.exact or self.divisor == 1
        return self._with(self.stride, self.offset, self.divisor * int(divisor), exact)

    def turning_point(self, bound: int) -> int:
        """The cell before which it is below `bound`, or from which on if the stride is negative."""
        if self.stride > 0:
            return ceil_div(bound * self.divisor - self.offset, self.stride)
        return (self.offset - bound * self.divisor) // -self.stride + 1

    def _with(self, stride: int, offset: int, divisor: int, exact: bool) -> Index:
        common = math.gcd(stride, divisor)
        divisor //= common
        return Index(self.axis, offset // common, stride // common, divisor, exact and divisor > 1)

    def __str__(self) -> str:
        if self.axis is None:
            return str(self.offset)
        text = {1: "", -1: "-"}.get(self.stride, f"{self.stride}*") + axis_name(self.axis)
        text += f"{self.offset:+}" * bool(self.offset)
        return text if self.divisor == 1 else f"({text})//{self.divisor}"


# One for each axis of an array.
Indices = tuple[Index, ...]


def axis_name(axis: int) -> str:
    return "ijklmn"[axis] if axis < 6 else f"i{axis}"


def whole(shape: Sequence[int]) -> Box:
    return tuple((0, size) for size in shape)


def clipped(box: Box, axis: int, start: float, stop: float) -> Box:
    low, high = box[axis]
    return (*box[:axis], (int(max(low, start)), int(min(high, stop))), *box[axis + 1 :])


def inside(box: Box, indices: Indices, shape: Sequence[int]) -> Box | None:
    """The cells of `box` at which `indices` are within `shape`, or None if there are none."""
    for index, size in zip(indices, shape):
        if index.axis is not None:
            box = clipped(box, index.axis, *sorted(map(index.turning_point, (0, size))))
        elif not 0 <= index.offset < size:
            return None
    return box if volume(box) else None


def hull(boxes: Iterable[Box]) -> Box:
    return tuple((min(e[0] for e in ends), max(e[1] for e in ends)) for ends in zip(*boxes))


def moved(box: Box, offsets: Sequence[int]) -> Box:
    return tuple((start + by, stop + by) for (start, stop), by in zip(box, offsets))


def volume(box: Box) -> int:
    return math.prod(max(stop - start, 0) for start, stop in box)
