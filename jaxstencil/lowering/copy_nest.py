"""A strided read or write as one nest of loops, which is what a code generator needs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxstencil._ir.layout import Layout


class Loop(NamedTuple):
    """The steps that one loop takes through the array, the view's own elements and the offsets."""

    size: int
    array: int
    view: int
    offsets: int


@dataclasses.dataclass(frozen=True)
class Nest:
    """`origin` is the first index in the array, to which an offset is added if there are any."""

    loops: tuple[Loop, ...]
    origin: int

    @classmethod
    def of(
        cls, layout: Layout, rank: int, x: Any, view_shape: Sequence[int], offset: Sequence[Any]
    ) -> Nest:
        """`view_shape` is that of the result of a read, or of the values of a write."""
        offset_shape = offset[0].shape if offset else (1,) * rank
        batch = np.broadcast_shapes(x.shape[:rank], tuple(view_shape[:rank]), offset_shape)
        loops = map(
            Loop,
            batch + layout.shape,
            Layout.dense(x.shape).strides[:rank] + layout.strides,
            Layout.dense(view_shape).strides,
            Layout.dense(offset_shape).strides + (0,) * len(layout.shape),
        )
        return cls(_merged(list(loops)), 0 if offset else layout.offset)

    @property
    def size(self) -> int:
        return math.prod(loop.size for loop in self.loops)

    def in_array_order(self) -> Nest:
        """The loops that move between offsets, and then the rest from the longest step down."""
        key = lambda loop: (not loop.offsets, -abs(loop.array))
        return Nest(_merged(sorted(self.loops, key=key)), self.origin)

    def independent(self) -> int:
        """How many outer loops never reach the same element of the array on different trips."""
        for k, loop in enumerate(self.loops):
            rest = self.loops[k + 1 :]
            if loop.offsets and loop.array:
                continue
            inner = Layout.of((each.size, each.array) for each in rest)
            if abs(loop.array) < inner.span or any(each.offsets for each in rest):
                return k
        return len(self.loops)


def _merged(loops: Sequence[Loop]) -> tuple[Loop, ...]:
    merged: list[Loop] = []
    for loop in loops:
        if merged and merged[-1][1:] == tuple(loop.size * step for step in loop[1:]):
            merged[-1] = loop._replace(size=merged[-1].size * loop.size)
        elif loop.size != 1:
            merged.append(loop)
    return tuple(merged) or (Loop(1, 1, 1, 0),)
