"""Copies of the rows that a large window reads near a border, with the rules applied.

A read that may leave its array takes masked loads and selects. Hundreds of those are slow to
compile and to run, so a short loop copies each row once, and taps are plain loads from the copy.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxstencil._base.sizes import ceil_div, round_up
from jaxstencil._ir.kernel import Point, Tap
from jaxstencil.lowering.llvm.boundary import Line, both
from jaxstencil.lowering.llvm.builder import Int
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.sweep_schedule import Sweep

_FEWEST_TAPS = 28


@dataclasses.dataclass(frozen=True)
class RowCopy:
    """`length` elements at `position` in scratch memory, for the offsets from `low` to `high`."""

    low: int
    high: int
    length: int
    position: int

    def fill(self, scratch: Memory, line: Line, first: Int, lanes: int, live: Int | None) -> Memory:
        """Copy from element `first` of `line`. Elements that no cell reads are left as zeros."""
        code, copy = scratch.code, (scratch + self.position).viewed_as(line.memory.dtype)
        stop = (line.touched[1] + 1) * line.channels
        with code.loop(0, self.length, lanes) as k:
            mask = both(code.lanes_between(None, stop - (first + k), lanes), live)
            assert mask is not None
            (copy + k).store(line.load(first + k, lanes, mask))
        return copy


@dataclasses.dataclass(frozen=True)
class Staging:
    copies: dict[Point, RowCopy]
    scratch_bytes: int

    @classmethod
    def of(cls, points: Sequence[Point], operands: Sequence[Any], sweep: Sweep) -> Staging:
        rows: dict[Any, dict[Point, int]] = collections.defaultdict(dict)
        for point in points:
            if isinstance(tap := point.read, Tap):
                others = tuple(span for span in tap.spans if span.axis != sweep.axis)
                for span in set(tap.spans) - set(others):
                    rows[tap.operand, span.stride, point.element, others][point] = span.start
        copies: dict[Point, RowCopy] = {}
        position = 0
        for (operand, stride, *_), offsets in rows.items():
            low, high = min(offsets.values()), max(offsets.values())
            needed = (high - low) * sweep.channels + (sweep.lanes - 1) * stride + 1
            vectors = ceil_div(needed, sweep.lanes)
            if 1 < len(offsets) >= vectors:
                copy = RowCopy(low, high, vectors * sweep.lanes, position)
                copies.update(dict.fromkeys(offsets, copy))
                position += round_up(copy.length * operands[operand].dtype.itemsize, 64)
        return cls(copies, position) if len(copies) >= _FEWEST_TAPS else cls({}, 0)
