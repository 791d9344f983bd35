"""Moves slices between arrays and rings, and fills their ghost cells."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxstencil._compiler.lift.lifter import MOST_CHANNELS
from jaxstencil._ir.index import Index, Indices
from jaxstencil._ir.pipeline import Field, Planes
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.boundary import Line
from jaxstencil.lowering.llvm.builder import I64, POINTER, VOID, Code, Int
from jaxstencil.lowering.llvm.memory import Memory, store_interleaved
from jaxstencil.lowering.llvm.wavefront.tile import Box, Cell, Tile, within

# More channels than this are moved one element at a time, which takes much less code.
_MOST_SHUFFLED = 12
# A call for each row is dear where rows are short, but a loop for each field compiles slowly.
_MOST_INLINED_VECTORS, _MOST_INLINED_FIELDS = 32, 32


class View:
    """`array[indices]` for the cells of a grid, where `array` is dense and has this `shape`."""

    def __init__(self, array: Memory, shape: Sequence[int], indices: Indices, last: int):
        self.array = array
        pairs = [(index, math.prod(shape[dim + 1 :])) for dim, index in enumerate(indices)]
        self._others = [pair for pair in pairs if pair[0].axis != last]
        along = [pair for pair in pairs if pair[0].axis == last]
        self.along, self.pitch = along[0] if along else (Index.fixed(0), 0)
        is_first = not any(i.offset for i, pitch in pairs if pitch < self.pitch)
        # Whether it reads on through memory, and is the first of the channels that do so with it.
        self.leads_its_rows = is_first and 0 < (self.step or 0) <= MOST_CHANNELS

    @property
    def step(self) -> int | None:
        """The elements from one cell of a row to the next, if that is always the same."""
        return self.along.stride * self.pitch if self.along.divisor == 1 else None

    def row(self, tile: Tile, cell: Cell) -> Memory:
        memory = self.array + sum(i.offset * p for i, p in self._others if i.axis is None)
        for index, pitch in self._others:
            if index.axis is not None:
                memory += _at(index, tile.in_grid(index.axis, cell[index.axis])) * pitch
        return memory

    def offset(self, x: Int) -> Int:
        return _at(self.along, x) * self.pitch


def _at(index: Index, cell: Int) -> Int:
    """Within a field's box the index is not negative, so truncating is right."""
    return (cell * index.stride + index.offset) // index.divisor


def load(tile: Tile, view: View, field: Field, target: Memory, where: Cell, region: Box) -> None:
    """Fill a slice from an array, at those cells of `region` that are in the field's box."""
    code, layout = tile.code, tile.layout
    last, shape = layout.geometry.last, layout.geometry.shape
    start, stop = region[last]
    with tile.rows(region, where) as index, contextlib.ExitStack() as conditions:
        for axis, place in index.items():
            if layout.is_periodic(axis) and field.box[axis] != (0, shape[axis]):
                conditions.enter_context(
                    code.when(within(tile.in_grid(axis, place), field.box[axis]))
                )
        source, row = view.row(tile, index), tile.at(target, index)
        if not layout.is_periodic(last):
            _load_run(tile, view, source, row, start, stop)
            return
        low, high = field.box[last]
        with code.loop(start - start.modulo(shape[last]), stop, shape[last]) as turn:
            ends = (start - turn).max(low), (stop - turn).min(high)
            _load_run(tile, view, source, row + turn, *ends)


def _load_run(tile: Tile, view: View, source: Memory, row: Memory, start: Int, stop: Int) -> None:
    code, lanes, step, along = tile.code, tile.layout.geometry.lanes, view.step, view.along
    if step == 1 and row.dtype != bool:  # Any byte but 0 is true, and a ring has 1 for it.
        return _copy(tile, row + start, source + view.offset(start), stop - start)

    def vector(x: Int) -> None:
        first = source + view.offset(x)
        if step is not None:
            value = first.load(lanes, step=step, widest_shuffled=_MOST_SHUFFLED)
        elif (along.stride, along.divisor, view.pitch) == (1, 2, 1):
            # Whether a vector starts with the first or the second copy of an element.
            is_late = ((x + along.offset) & 1).equals(1)
            halves = (
                first.load(lanes // 2),
                (first + code.int(1).where(is_late, 0)).load(lanes // 2),
            )
            picks = [k // 2 + k % 2 * lanes // 2 for k in range(lanes)]
            value = code.shuffle(*halves, picks)
        else:
            value = source.gather(view.offset(x + code.lane_numbers(lanes)))
        (row + x).store(value)

    scalar = lambda x: (row + x).store_scalar((source + view.offset(x)).load_scalar())
    _cover(start, stop, lanes, vector, scalar)


def store(
    tile: Tile,
    array: Memory,
    planes: Planes,
    slices: Mapping[Indices, Memory],
    where: Cell,
) -> None:
    """Write the tile's own cells of some planes. Those that are interleaved must come together."""
    geometry, box = tile.layout.geometry, tile.own(planes.box)
    (start, stop), lanes = box[geometry.last], geometry.lanes
    view = View(array, planes.shape, next(iter(slices)), geometry.last)
    with tile.rows(box, where) as index:
        target, rows = view.row(tile, index), [tile.at(x, index) for x in slices.values()]
        if len(rows) == 1:
            return _copy(tile, target + view.offset(start), rows[0] + start, stop - start)

        def vector(x: Int) -> None:
            store_interleaved(target + view.offset(x), [(row + x).load(lanes) for row in rows])

        def scalar(x: Int) -> None:
            cell = target + view.offset(x)
            for k, row in enumerate(rows):
                (cell + k).store_scalar((row + x).load_scalar())

        _cover(start, stop, lanes, vector if len(rows) <= _MOST_SHUFFLED else None, scalar)


def interleaved(planes: Planes, last: int) -> list[dict[Indices, Field]]:
    """The planes in groups that differ only in the channels that follow the grid's last axis."""
    groups: dict[Indices, dict[Indices, Field]] = collections.defaultdict(dict)
    for indices, field in planes.fields.items():
        groups[indices[: planes.dimension(last)]][indices] = field
    return list(groups.values())


def fill_ghosts(tile: Tile, home: Field, memory: Memory, where: Cell, region: Box) -> None:
    """Where a slice spans an axis that wraps, copy the cells at each end to beyond the other.

    The last axis goes first, so that the rows copied for the other axes have their corners.
    """
    layout, geometry = tile.layout, tile.layout.geometry
    for k, axis in reversed(list(enumerate(geometry.inner))):
        for side in (0, 1) if axis in geometry.wraps and layout.is_whole(axis) else ():
            if width := geometry.ghosts.get((home, axis, side)):
                size = geometry.shape[axis]
                with tile.each(region, geometry.inner[:k], where) as index:
                    fill = _fill_row_ends if axis == geometry.last else _fill_rows
                    ghosts = range(size, size + width) if side else range(-width, 0)
                    fill(tile, tile.at(memory, index), axis, ghosts)


def _fill_row_ends(tile: Tile, row: Memory, axis: int, ghosts: range) -> None:
    code, lanes = tile.code, tile.layout.geometry.lanes
    size = tile.layout.geometry.shape[axis]
    line = Line(row, size, ("wrap", "wrap"), (min(ghosts.start, 0), max(ghosts.stop, size) - 1))
    # Rows are padded by whole vectors, and what lands beyond the ghosts is never used.
    for first in range(
        ghosts.start // lanes * lanes if ghosts.start < 0 else size, ghosts.stop, lanes
    ):
        mask = code.lanes_between(ghosts.start - first, ghosts.stop - first, lanes)
        (row + first).store(line.load(code.int(first), lanes, mask))


def _fill_rows(tile: Tile, memory: Memory, axis: int, ghosts: range) -> None:
    layout = tile.layout
    later = [later for later in layout.geometry.inner if later > axis]
    memory = tile.at(memory, {a: tile.owned[a][0] - layout.padding(a, 0) for a in later})
    turn = layout.geometry.shape[axis] * (1 if ghosts.start < 0 else -1)
    target, source = (tile.at(memory, {axis: ghosts.start + by}) for by in (0, turn))
    _copy(tile, target, source, tile.code.int(len(ghosts) * layout.stride(axis)))


def _cover(
    start: Int,
    stop: Int,
    lanes: int,
    vector: Callable[[Int], None] | None,
    scalar: Callable[[Int], None],
) -> None:
    """Visit a range by vectors, of which the last may overlap the one before, or else by cells."""
    code = start.code
    if vector is None:
        with code.loop(start, stop) as x:
            return scalar(x)
    with code.if_else((stop - start >= lanes).value) as (vectors, scalars):
        with vectors, code.loop(start, stop, lanes) as x:
            vector(x.min(stop - lanes))
        with scalars, code.loop(start, stop) as x:
            scalar(x)


def _copy(tile: Tile, target: Memory, source: Memory, count: Int) -> None:
    """Rows are too short for `memcpy`, which takes long to start on some processors."""
    code, name = target.code, f"copy{target.dtype.itemsize}"
    if name not in code.module.globals:
        body = Code.define(code.module, name, VOID, [POINTER, POINTER, I64])
        body.function.linkage = "internal"
        geometry = tile.layout.geometry
        is_short = tile.layout.tile[-1] <= _MOST_INLINED_VECTORS * geometry.lanes
        is_inlined = is_short and len(geometry.pipeline.homes) <= _MOST_INLINED_FIELDS
        body.function.attributes.add("alwaysinline" if is_inlined else "noinline")
        dtype = np.dtype(f"u{target.dtype.itemsize}")
        to, start = (Memory(body, pointer, dtype) for pointer in body.function.args[:2])
        lanes = host.target().vector_bits // 8 // dtype.itemsize
        vector = lambda x: (to + x).store((start + x).load(lanes))
        scalar = lambda x: (to + x).store_scalar((start + x).load_scalar())
        _cover(body.int(0), body.int(body.function.args[2]), lanes, vector, scalar)
        body.ret_void()
    code.external(name, VOID, target.pointer, source.pointer, count)
