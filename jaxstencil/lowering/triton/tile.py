"""Reads and writes for the cells of one tile of a stencil's domain.

A tile is a flat block. Given several axes, Triton 3.6 runs a warp down the columns of any load that
it cannot prove contiguous, and then transposes through shared memory.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxstencil._ir.kernel import Kernel, Position, Read, Tap
from jaxstencil.lowering.triton.boundary import source_index
from jaxstencil.lowering.triton.launch import Block
from jaxstencil.lowering.triton.memory import all_of
from jaxstencil.lowering.triton.source import Value
from jaxstencil.lowering.triton.tiling import Tiling


def partial_sums(kernel: Kernel, tiling: Tiling, result: int) -> jax.ShapeDtypeStruct:
    """Along a summed axis, each tile stores its own sum. Atomics would not be repeatable."""
    aval, kept = kernel.body[result].aval, kernel.kept[result]
    shape = [size if a in kept else tiling.counts[a] for a, size in enumerate(kernel.shape)]
    return jax.ShapeDtypeStruct((*shape, *aval.shape), aval.dtype)


@dataclasses.dataclass(frozen=True)
class Tile:
    """`place` counts tiles along each axis. An interior tile has no read that leaves its array."""

    block: Block
    kernel: Kernel
    arrays: Sequence[Any]
    tiling: Tiling
    place: Sequence[Value]
    is_interior: bool

    def cells(self, axis: int) -> Value:
        extents, code = self.tiling.tile, self.block.code
        first = self.place[axis] * extents[axis]
        if extents[axis] == 1:
            return first
        return first + code.unravel(code.arange(math.prod(extents)), extents)[axis]

    def exists(self, axes: Sequence[int]) -> Value | None:
        """Which cells are in the domain, since the last tile along an axis may overhang it."""
        shape, extents = self.kernel.shape, self.tiling.tile
        overhanging = [] if self.is_interior else [a for a in axes if shape[a] % extents[a]]
        return all_of(*(self.cells(axis) < shape[axis] for axis in overhanging))

    def read(self, read: Read, numbers: Sequence[Any]) -> Value:
        """`numbers`, ints or scalars, are the offset within each span, and then the element."""
        touched = [span.touched(self.kernel.shape) for span in read.spans]
        if isinstance(read, Tap):
            return self._tap(read, numbers[:-1], numbers[-1], touched)
        index = self.cells(read.spans[0].axis) * read.spans[0].stride + numbers[0]
        if isinstance(read, Position):
            return index.astype(np.int32)
        ((least, greatest),) = touched
        inside = all_of(
            None if read.low <= least else index >= read.low,
            None if read.high > greatest else index < read.high,
        )
        return self.block.code.constant(True, bool) if inside is None else inside

    def write(self, result: int, element: Any, value: Value) -> None:
        shape, kept = (
            partial_sums(self.kernel, self.tiling, result).shape,
            self.kernel.kept[result],
        )
        axes = range(len(self.place))
        tile, value = self._summed(value, [axis for axis in axes if axis not in kept])
        offset = sum(tile.cells(axis) * math.prod(shape[axis + 1 :]) for axis in axes)
        (self.block.results[result] + offset + element).store(value, tile.exists(kept))

    def _summed(self, value: Value, axes: Sequence[int]) -> tuple[Tile, Value]:
        """The sums along some axes, and the tile that they fill, which is one cell thick there."""
        extents = self.tiling.tile
        thin = tuple(1 if axis in axes else extent for axis, extent in enumerate(extents))
        if thin == extents:
            return self, value
        if (exists := self.exists(axes)) is not None:
            value = value.where(exists, 0)
        runs = [
            (is_summed, math.prod(extents[axis] for axis in run))
            for is_summed, run in itertools.groupby(range(len(extents)), axes.__contains__)
        ]
        value = value.broadcast_to([math.prod(extents)]).reshape([length for _, length in runs])
        total = value.sum([i for i, (is_summed, _) in enumerate(runs) if is_summed])
        tile = dataclasses.replace(self, tiling=dataclasses.replace(self.tiling, tile=thin))
        return tile, total.reshape([math.prod(thin)])

    def _tap(
        self, tap: Tap, starts: Sequence[Any], shift: Any, touched: Sequence[tuple[int, int]]
    ) -> Value:
        """What all cells have in common goes in `shift`, so that taps share an address register."""
        shape = self.arrays[tap.operand].shape
        mask = self.exists([span.axis for span in tap.spans])
        offset: Any = 0
        for k, (span, start) in enumerate(zip(tap.spans, starts)):
            step, cells = math.prod(shape[k + 1 :]), self.cells(span.axis) * span.stride
            source = index = cells + start
            if not self.is_interior:
                rules = self.kernel.extensions[tap.operand][k]
                source, present = source_index(index, shape[k], rules, touched[k])
                mask = all_of(mask, present)
            if source is index and -shape[k] <= touched[k][0] and touched[k][1] < 2 * shape[k]:
                offset, shift = offset + cells * step, shift + start * step
            else:
                offset += source * step
        return (self.block.operands[tap.operand] + offset + shift).load(mask)
