"""Order statistics of bytes, at the same cost for any box (Perreault and Hébert, 2007).

Each column of a tile has a histogram, and a window's is the sum of some of them. Histograms are
cumulative, so the value of a rank is the number of bins that hold no more than that rank.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from jaxstencil.lowering.llvm.builder import I8, Int, scalar_type
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.order.tile import Geometry, Tile

_BINS = 256
_COLUMN_BYTES = 24 << 10


class Histograms:
    tables = ()

    @staticmethod
    def suit(geometry: Geometry) -> bool:
        footprint = geometry.footprint
        is_dense = footprint.is_box and {*footprint.spacings, *footprint.strides} == {1}
        return geometry.dtype.itemsize == 1 and is_dense and len(footprint.axes) == 2

    def __init__(self, geometry: Geometry):
        self.down, self.across = geometry.footprint.axes
        self.height, self.width = (geometry.reach[axis] for axis in geometry.footprint.axes)
        self.in_column, self.in_window = map(
            np.min_scalar_type, (self.height, geometry.footprint.count)
        )
        column_bytes = _BINS * self.in_column.itemsize
        self.tile = [1] * len(geometry.cells)
        self.tile[self.down] = max(128, 8 * self.height)
        self.tile[self.across] = max(_COLUMN_BYTES // column_bytes - self.width, 4 * self.width)
        self.scratch_bytes = (self.tile[self.across] + self.width) * column_bytes

    def __str__(self) -> str:
        return "histograms"

    def emit(self, tile: Tile, scratch: Memory, _: Sequence[Memory]) -> None:
        code, geometry = scratch.code, tile.geometry
        columns, count = scratch.viewed_as(self.in_column), tile.cells[self.across] + self.width - 1
        keys, steps = tile.keys + tile.corner, geometry.steps
        lowest = int(np.iinfo(geometry.dtype).min)
        bins = ir.VectorType(I8, _BINS)(list(range(lowest, lowest + _BINS)))
        compare = code.icmp_signed if lowest else code.icmp_unsigned
        narrow, wide = (
            ir.VectorType(scalar_type(x), _BINS) for x in (self.in_column, self.in_window)
        )
        column = lambda k: code.zext((columns + k * _BINS).load(_BINS), wide)

        def updated(k: Int, entering: Int, leaving: Int | None = None) -> Any:
            histogram = (columns + k * _BINS).load(_BINS)
            for row, change in (entering, code.sub), (leaving, code.add):
                if row is not None:
                    key = (keys + (row * steps[self.down] + k * steps[self.across])).load(
                        _BINS, step=0
                    )
                    histogram = change(histogram, code.sext(compare(">=", bins, key), narrow))
            (columns + k * _BINS).store(histogram)
            return code.zext(histogram, wide)

        code.zero_bytes(columns.pointer, count * (_BINS * self.in_column.itemsize))
        with code.loop(0, self.height) as row, code.loop(0, count) as k:
            updated(k, row)
        with code.loop(0, tile.cells[self.down]) as y:
            # The first row takes one of its own out, and puts it back.
            rows = (y + (self.height - 1)).where(y > 0, 0), (y - 1).max(0)
            window = code.variable(wide(None))
            with code.loop(0, self.width - 1) as k:
                window.set(code.add(window.get(), updated(k, *rows)))
            with code.loop(0, tile.cells[self.across]) as x:
                histogram = code.add(window.get(), updated(x + (self.width - 1), *rows))
                cell = tile.cell({self.down: y, self.across: x})
                for which, result in enumerate(tile.results):
                    rank = code.splat(code.trunc(tile.rank(which, cell).value, wide.element), _BINS)
                    bits = code.bitcast(
                        code.icmp_unsigned("<=", histogram, rank), ir.IntType(_BINS)
                    )
                    key = code.add(code.trunc(code.intrinsic("ctpop", bits), I8), I8(lowest))
                    (result + cell).store_scalar(key)
                window.set(code.sub(histogram, column(x)))
