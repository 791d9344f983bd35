"""Moves slices between arrays and rings, and fills their ghost cells."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from jaxstencil._ir.pipeline import Field
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.boundary import Line, source_index
from jaxstencil.lowering.llvm.builder import I1, I32, I64, Int
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.wavefront.layout import LINE
from jaxstencil.lowering.llvm.wavefront.tile import Box, Cell, Tile


def load(
    tile: Tile, array: Memory, axes: Sequence[int], target: Memory, where: Cell, region: Box
) -> None:
    """Fill a slice from an array that has only the grid's `axes`."""
    code, geometry = tile.code, tile.layout.geometry
    start, stop = region[geometry.last]
    with tile.rows(region, where) as index:
        source, row = row_of(tile, array, axes, index), tile.at(target, index)
        if geometry.last not in axes:
            value = source.load(geometry.lanes, step=0)
            with code.loop(start & -geometry.lanes, stop, geometry.lanes) as x:
                (row + x).store(value)
        elif not tile.layout.is_periodic(geometry.last):
            _copy(row + start, source + start, stop - start)
        else:
            size, position = geometry.shape[-1], code.variable(start)
            with code.forever() as leave_unless:
                x = position.get()
                leave_unless(x < stop)
                length = (size - x.modulo(size)).min(stop - x)
                _copy(row + x, source + x.modulo(size), length)
                position.set(x + length)


def store(tile: Tile, source: Memory, array: Memory, where: Cell, *, cached: bool = True) -> None:
    """Write the tile's own cells of a slice to an array of the grid's shape."""
    copy = _copy if cached else _copy_past_cache
    geometry = tile.layout.geometry
    start, stop = tile.owned[geometry.last]
    with tile.rows(tile.owned, where) as index:
        target = row_of(tile, array, range(len(geometry.shape)), index)
        copy(target + start, tile.at(source, index) + start, stop - start)


def row_of(tile: Tile, array: Memory, axes: Sequence[int], index: Mapping[int, Int]) -> Memory:
    sizes = [tile.layout.geometry.shape[axis] for axis in axes]
    for k, axis in enumerate(axes):
        if axis in index:
            array += tile.in_grid(axis, index[axis]) * math.prod(sizes[k + 1 :])
    return array


def fill_ghosts(tile: Tile, home: Field, memory: Memory, wanted: Box, region: Box) -> None:
    """The last axis goes first, so that the rows copied for the other axes have their corners."""
    layout, geometry = tile.layout, tile.layout.geometry
    for k, axis in reversed(list(enumerate(geometry.inner))):
        for side in (0, 1):
            if (axis, side) not in home.rules or layout.is_periodic(axis):
                continue
            size, width = geometry.shape[axis], geometry.ghosts.get((home, axis), 0)
            ghosts = range(size, size + width) if side else range(-width, 0)
            crosses = wanted[axis][1] > size if side else wanted[axis][0] < 0
            with (
                tile.code.when(Int(tile.code, I1(1)) if layout.is_whole(axis) else crosses),
                tile.each(region, geometry.inner[:k], {}) as index,
            ):
                fill = _fill_row_ends if axis == geometry.last else _fill_rows
                fill(tile, tile.at(memory, index), axis, ghosts, home.rules[axis, side])


def _fill_row_ends(tile: Tile, row: Memory, axis: int, ghosts: range, rule: str) -> None:
    code, lanes = tile.code, tile.layout.geometry.lanes
    size = tile.layout.geometry.shape[axis]
    line = Line(row, size, (rule, rule), (min(ghosts.start, 0), max(ghosts.stop, size) - 1))
    # Rows are padded by whole vectors, and what lands beyond the ghosts is never used.
    for first in range(
        ghosts.start // lanes * lanes if ghosts.start < 0 else size, ghosts.stop, lanes
    ):
        mask = code.lanes_between(ghosts.start - first, ghosts.stop - first, lanes)
        zeros = code.constant(0, row.dtype, lanes)
        (row + first).store(zeros if rule == "zero" else line.load(code.int(first), lanes, mask))


def _fill_rows(tile: Tile, memory: Memory, axis: int, ghosts: range, rule: str) -> None:
    layout = tile.layout
    later = [later for later in layout.geometry.inner if later > axis]
    memory = tile.at(memory, {a: tile.owned[a][0] - layout.padding(a, 0) for a in later})
    with tile.code.loop(ghosts.start, ghosts.stop) as ghost:
        target = tile.at(memory, {axis: ghost})
        if rule == "zero":
            tile.code.zero_bytes(target.pointer, layout.stride(axis) * memory.dtype.itemsize)
        else:
            source = source_index(ghost, layout.geometry.shape[axis], (rule, rule))
            _copy(target, tile.at(memory, {axis: source}), tile.code.int(layout.stride(axis)))


def _copy(target: Memory, source: Memory, count: Int) -> None:
    """Rows are too short for `memcpy`, which takes long to start on some processors."""
    code, lanes = target.code, host.target().vector_bits // 8 // target.dtype.itemsize
    with code.if_else((count >= lanes).value) as (vectors, scalars):
        with vectors:
            with code.loop(0, count - lanes, lanes) as x:
                (target + x).store((source + x).load(lanes))
            (target + (count - lanes)).store((source + (count - lanes)).load(lanes))
        with scalars, code.loop(0, count) as x:
            (target + x).store_scalar((source + x).load_scalar())


def _copy_past_cache(target: Memory, source: Memory, count: Int) -> None:
    """Whole cache lines are written without being read first, which halves their traffic."""
    code, width = target.code, host.target().vector_bits // 8
    size, target, source = (
        count * target.dtype.itemsize,
        *(x.viewed_as("u1") for x in (target, source)),
    )
    start = ((0 - code.int(code.ptrtoint(target.pointer, I64))) & (LINE - 1)).min(size)
    stop = start + ((size - start) & -LINE)
    _copy(target, source, start)
    with code.loop(start, stop, width) as x:
        write = code.store(
            (source + x).viewed_as("u4").load(width // 4), (target + x).pointer, width
        )
        write.set_metadata("nontemporal", code.module.add_metadata([I32(1)]))
    _copy(target + stop, source + stop, size - stop)
