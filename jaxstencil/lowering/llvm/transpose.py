"""Copies between rows in an array and columns in a buffer, through squares of registers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxstencil.lowering.llvm.builder import Code, Int
from jaxstencil.lowering.llvm.memory import Memory


@dataclasses.dataclass(frozen=True)
class Tile:
    """Element `k` of row `i` is at `rows + i * row_stride + k`, and at `columns + k * pitch + i`.

    There are `lanes` rows, a power of two, and `length` elements in each.
    """

    rows: Memory
    row_stride: int
    columns: Memory
    pitch: int
    lanes: int
    length: Int

    def read(self) -> None:
        code, lanes = self.rows.code, self.lanes
        with code.loop(0, self._whole(), lanes) as k:
            rows = [(self.rows + k + i * self.row_stride).load(lanes) for i in range(lanes)]
            for i, column in enumerate(transposed(code, rows)):
                (self.columns + (k + i) * self.pitch).store(column)
        with code.loop(self._whole(), self.length) as k:
            (self.columns + k * self.pitch).store((self.rows + k).load(lanes, step=self.row_stride))

    def write(self) -> None:
        code, lanes = self.rows.code, self.lanes
        with code.loop(0, self._whole(), lanes) as k:
            columns = [(self.columns + (k + i) * self.pitch).load(lanes) for i in range(lanes)]
            for i, row in enumerate(transposed(code, columns)):
                (self.rows + k + i * self.row_stride).store(row)
        with code.loop(self._whole(), self.length) as k:
            (self.rows + k).store((self.columns + k * self.pitch).load(lanes), step=self.row_stride)

    def _whole(self) -> Int:
        return self.length & -self.lanes


def transposed(code: Code, rows: Sequence[Any]) -> list[Any]:
    """The first rounds swap the off-diagonal quarters of ever smaller squares. Squares of 128 bits
    are then transposed by interleaving, for which every processor has one instruction."""
    rows, size, kind = list(rows), len(rows), rows[0].type.element
    bits = {"f32": 32, "f64": 64}.get(kind.intrinsic_name) or kind.width
    side = min(size, 128 // bits)
    half = size // 2
    while half >= side:
        upper = [size + k - half if k & half else k for k in range(size)]
        lower = [size + k if k & half else k + half for k in range(size)]
        for i in range(size):
            if not i & half:
                pair = rows[i], rows[i + half]
                rows[i], rows[i + half] = code.shuffle(*pair, upper), code.shuffle(*pair, lower)
        half //= 2
    source = lambda k, high: k - k % side + k % side // 2 + high * side // 2
    for _ in range(side.bit_length() - 1):
        rows = [
            code.shuffle(
                rows[source(i, 0)],
                rows[source(i, 1)],
                [source(k, i % 2) + k % 2 * size for k in range(size)],
            )
            for i in range(size)
        ]
    return rows
