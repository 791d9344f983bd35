"""How one pass of a stencil over its domain is divided into tiles, one to a program."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jaxstencil._base.sizes import ceil_div, floor_power_of_two
from jaxstencil._ir.kernel import Kernel, Tap
from jaxstencil._ir.program import Node, in_order

WARP = 32
# Neighbouring tiles run together, so rows of this many bytes keep whole DRAM pages busy.
_ROW_BYTES = 512
# A thread has 255 registers. Loads are issued early, and each needs one for its address too.
_LOADED_WORDS_PER_THREAD = 128
_MOST_CELLS_PER_THREAD = 8


@dataclasses.dataclass(frozen=True)
class Tiling:
    """`tile` has a power of two for each axis of `shape`."""

    shape: tuple[int, ...]
    tile: tuple[int, ...]
    warps: int

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(ceil_div(size, extent) for size, extent in zip(self.shape, self.tile))

    def __str__(self) -> str:
        return f"{math.prod(self.counts)} tiles of {self.tile}, warps: {self.warps}"


def schedule(
    kernel: Kernel, operands: Sequence[Any], nodes: Sequence[Node], taps: Sequence[Tap]
) -> Tiling:
    """`taps` has an entry for each load in the code for `nodes`."""
    words = sum(ceil_div(operands[tap.operand].dtype.itemsize, 4) for tap in taps if tap.spans)
    fitting = floor_power_of_two(_LOADED_WORDS_PER_THREAD // max(words, 1))
    per_thread = min(fitting, _MOST_CELLS_PER_THREAD)
    # Every trip of a loop asks whether any cell goes on, which is cheap only within one warp.
    warps = 1 if any(node.op == "loop" for node in in_order(nodes)) else 4
    overlapping = {s.axis for read in kernel.reads for s in read.spans if s.reach != (0, 0)}
    row = _ROW_BYTES // max(x.dtype.itemsize for x in [*operands, *kernel.results])
    tile = _tile(kernel.shape, per_thread * WARP * warps, row, overlapping)
    return Tiling(kernel.shape, tile, max(1, math.prod(tile) // (per_thread * WARP)))


def _tile(shape: Sequence[int], cells: int, row: int, overlapping: set[int]) -> tuple[int, ...]:
    """A row, then the axes along which windows overlap and so share loads, then any others."""
    tile = [1] * len(shape)

    def grow(axes: Sequence[int], most: int) -> None:
        while growing := [axis for axis in axes if tile[axis] < shape[axis]]:
            if math.prod(tile) >= most:
                return
            tile[min(growing, key=lambda axis: tile[axis])] *= 2

    inner_first = range(len(shape))[::-1]
    if shape:
        # A short row gets shorter tiles, or every one of them would touch a border.
        grow(inner_first[:1], min(cells, row if shape[-1] >= 16 * row else row // 2))
    grow([axis for axis in inner_first[1:] if axis in overlapping], cells)
    for axis in inner_first:
        grow([axis], cells)
    return tuple(tile)
