"""Chooses how many steps a pass takes, and the shape of its tiles, from a rough count of cycles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from jaxstencil._base.sizes import ceil_div, round_up
from jaxstencil._base.unsupported import Unsupported
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.wavefront.layout import SHARED_CACHE, Geometry, Layout

_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MOST_SCRATCH = 64 << 20

_OPERATIONS_PER_CYCLE = 3
# What one core moves in a cycle, from its level 2 cache, from the shared cache, and from memory.
_NEAR_BYTES, _SHARED_BYTES, _MEMORY_BYTES = 32, 12, 4
# The cycles that it takes to start on a row of a slice, on a slice, and on a tile.
_ROW, _SLICE, _TILE = 25, 60, 2000


def choose(geometry: Geometry, operations: int, length: int | None) -> Layout:
    depths = sorted({min(depth, length or depth) for depth in _DEPTHS})
    layouts = [Layout(geometry, depth, tile) for tile in _tiles(geometry) for depth in depths]
    layouts = [layout for layout in layouts if layout.scratch_bytes <= _MOST_SCRATCH]
    if not layouts:
        raise Unsupported("its stencils reach too far for their rows to stay in cache")
    return min(layouts, key=lambda layout: _cycles_per_step(layout, operations, length))


def _tiles(geometry: Geometry) -> Iterator[tuple[int, ...]]:
    shape = geometry.shape

    def lengths(axis: int) -> list[int]:
        unit, least = (geometry.lanes, 128) if axis == geometry.last else (1, 8)
        counts = (2**k for k in range(shape[axis].bit_length()))
        sizes = {round_up(ceil_div(shape[axis], count), unit) for count in counts}
        return sorted(size for size in sizes if size >= min(least, shape[axis]))

    for inner in itertools.product(*map(lengths, geometry.inner)):
        outer = (1,) * len(geometry.outer)
        if geometry.stream is None:
            yield (*outer, *inner)
            continue
        for count in {1, host.cores(), 2 * host.cores()}:
            yield (*outer, ceil_div(shape[geometry.stream], count), *inner)


def _cycles_per_step(layout: Layout, operations: int, length: int | None) -> float:
    depth = length / ceil_div(length, layout.depth) if length else layout.depth
    tile = _TILE + _transfer_cycles(layout) + depth * _step_cycles(layout, operations)
    return tile * ceil_div(layout.tiles, host.cores()) / depth


def _step_cycles(layout: Layout, operations: int) -> float:
    """One step of one tile. Margins shrink from step to step, so half of them is the average."""
    geometry = layout.geometry
    sizes = _sizes(layout, share_of_margins=0.5)
    rows = math.prod(sizes[:-1])
    slices = 1 if geometry.stream is None else sizes[geometry.stream]
    read = sum(
        len({(cell.field, cell.offsets[geometry.stream or 0]) for cell in cells})
        for cells in geometry.cells
    )
    touched = read + sum(map(len, geometry.pipeline.stages))
    loads = sum(map(len, geometry.cells))
    per_vector = max(operations / _OPERATIONS_PER_CYCLE, loads / 2)
    if layout.scratch_bytes > 0.75 * host.cache_bytes(1):
        moved = touched * host.target().vector_bits // 8
        per_vector = max(per_vector, moved / (_NEAR_BYTES if layout.is_near else _SHARED_BYTES))
    if layout.scratch_bytes * host.cores() > SHARED_CACHE:
        per_vector *= _SHARED_BYTES / _MEMORY_BYTES
    overhead = len(geometry.cells) * (rows * _ROW + slices * _SLICE)
    return rows * sizes[-1] / geometry.lanes * per_vector + overhead


def _transfer_cycles(layout: Layout) -> float:
    """Reading one tile with its margins, and writing it back."""
    carried, fixed, tabled = layout.geometry.bytes_per_cell
    moved = (carried + fixed) * math.prod(_sizes(layout, 1)) + carried * math.prod(layout.tile)
    moved += tabled * layout.depth * math.prod(_sizes(layout, 0.5))
    # Short runs of addresses make poor use of each page that memory opens.
    slowdown = 1 + 64 / layout.tile[-1] * (layout.counts[-1] > 1)
    return moved * slowdown / (_SHARED_BYTES if layout.geometry.is_cached else _MEMORY_BYTES)


def _sizes(layout: Layout, share_of_margins: float) -> list[float]:
    sizes = []
    for axis, (size, tile) in enumerate(zip(layout.geometry.shape, layout.tile)):
        grown = tile + share_of_margins * (layout.margin(axis, 0) + layout.margin(axis, 1))
        if axis == layout.geometry.last and not layout.is_whole(axis):
            grown += layout.geometry.lanes
        sizes.append(grown if layout.is_periodic(axis) else min(grown, size))
    return sizes
