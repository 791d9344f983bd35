"""Takes one tile through the steps of one pass."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

from jaxstencil._ir.pipeline import Field, Operand, Points
from jaxstencil.lowering.llvm.builder import Int
from jaxstencil.lowering.llvm.invariants import Invariants
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.wavefront import prefetch, sparse, transfers
from jaxstencil.lowering.llvm.wavefront.layout import SHARED_CACHE
from jaxstencil.lowering.llvm.wavefront.stage import Stage
from jaxstencil.lowering.llvm.wavefront.tile import Box, Cell, Tile


@dataclasses.dataclass(frozen=True)
class Arrays:
    """What a pass reads and writes. Its first step has `first_row`, of the `rows` in each table."""

    before: Sequence[Memory]
    after: Sequence[Memory]
    operands: Sequence[Memory]
    row_sizes: Sequence[int]
    points: Mapping[Points, sparse.PointIndex]
    readings: Sequence[Memory]
    rows: int
    first_row: Int
    direction: int

    def row(self, level: Int | int) -> Int:
        return self.first_row + level * self.direction

    def operand(self, operand: Operand, level: Int | int) -> Memory:
        memory = self.operands[operand.index]
        return memory + self.row(level) * self.row_sizes[operand.index] if operand.timed else memory


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Each level of each stage has its own copy of the stage's `invariants`, in `slots`."""

    tile: Tile
    arrays: Arrays
    stages: Sequence[Stage]
    invariants: Sequence[Invariants]
    slots: Memory

    def emit(self) -> None:
        tile, arrays, code = self.tile, self.arrays, self.tile.code
        geometry = tile.layout.geometry
        pipeline, every_axis = geometry.pipeline, range(len(geometry.shape))
        with code.loop(0, tile.depth) as level:
            address = lambda label: arrays.operand(label.operand, level) + label.element
            for k, invariants in enumerate(self.invariants):
                invariants.store(self._slots(k, level), address)

        with code.loop(*self._ticks()) as tick:
            for field, array in zip(pipeline.carried, arrays.before):
                self._load(tick, field, -field.delay, array, every_axis)
            for field in pipeline.loaded:
                if field.operand is not None and field.is_fixed:
                    self._load(tick, field, 0, arrays.operand(field.operand, 0), field.axes)
            with code.loop(0, tile.depth) as level:
                for field in pipeline.loaded:
                    if field.operand is not None and not field.is_fixed:
                        array = arrays.operand(field.operand, level)
                        self._load(tick, field, level, array, field.axes)
                for k in range(len(self.stages)):
                    self._compute(tick, k, level)

    def _ticks(self) -> tuple[Int | int, Int | int]:
        """At each tick, a field makes the row that is its lag behind, if it needs that row."""
        layout, geometry = self.tile.layout, self.tile.layout.geometry
        if geometry.stream is None:
            return 0, 1
        start, stop = self.tile.owned[geometry.stream]
        fields = [*geometry.pipeline.homes, *geometry.pipeline.carried]
        lags = [geometry.lag(f.home) - f.delay * geometry.lag_per_step for f in fields]
        latest = max(lags) + (self.tile.depth - 1).max(0) * geometry.lag_per_step
        return start - layout.margin(geometry.stream, 0) + min(lags), stop + latest

    @contextlib.contextmanager
    def _turn(self, tick: Int, field: Field, level: Int | int) -> Iterator[tuple[Cell, Box]]:
        """Yields the slice that is due, and the field's region, in code that runs if one is."""
        tile, geometry = self.tile, self.tile.layout.geometry
        region = tile.region(field, level)
        where = {axis: tile.owned[axis][0] for axis in geometry.outer}
        if geometry.stream is None:
            yield where, region
            return
        row = self._row_due(tick, field, level)
        with tile.code.when(_within(row, region[geometry.stream])):
            yield {**where, geometry.stream: row}, region

    def _load(
        self, tick: Int, field: Field, level: Int | int, array: Memory, axes: Sequence[int]
    ) -> None:
        with self._turn(tick, field, level) as (where, region):
            stream = self.tile.layout.geometry.stream
            memory = self.tile.slice_at(
                field.home, level, None if stream is None else where[stream]
            )
            transfers.load(self.tile, array, axes, memory, where, region)
            self._finish(field, level, memory, where, region)

    def _compute(self, tick: Int, k: int, level: Int) -> None:
        tile, stage = self.tile, self.stages[k]
        with self._turn(tick, stage.fields[0], level) as (where, region):
            known = self.invariants[k].loads(self._slots(k, level), tile.layout.geometry.lanes)
            upcoming = self._upcoming(tick + 1, level) if k == 0 else []
            fetch = functools.partial(prefetch.fetch_rows, tile, upcoming)
            made = stage.emit(tile, level, where, region, known, fetch)
            for field, memory in zip(stage.fields, made):
                for source in field.sources:
                    values = self.arrays.operand(source.values, level)
                    index = self.arrays.points[source.points]
                    with index.each(tile, memory, where, region) as (number, place):
                        sparse.write(source.op, place, values + number)
                self._finish(field, level, memory, where, region)

    def _upcoming(self, tick: Int, level: Int) -> list[prefetch.Upcoming]:
        """What this level fetches, of the slices that `tick` will move."""
        tile, arrays, geometry = self.tile, self.arrays, self.tile.layout.geometry
        # Rings that are far from the core already use all the requests that it can have in flight.
        if geometry.stream is None or geometry.is_cached or not tile.layout.is_near:
            return []

        def moved(array: Memory, field: Field, at: Int | int, is_stored: bool) -> prefetch.Upcoming:
            box = tile.owned if is_stored else tile.region(field, at)
            margins = [tile.layout.margin(geometry.last, side) for side in (0, 1) if not is_stored]
            row, cells = self._row_due(tick, field, at), tile.layout.tile[-1] + sum(margins)
            return prefetch.Upcoming.of(array, row, box[geometry.last][0], cells, is_stored)

        once: list[prefetch.Upcoming] = []
        each_level: list[prefetch.Upcoming] = []
        for field, before, after in zip(geometry.pipeline.carried, arrays.before, arrays.after):
            once.append(moved(before, field, -field.delay, False))
            once.append(moved(after, field, tile.depth - field.delay, True))
        for field in geometry.pipeline.loaded:
            if field.operand is not None and len(field.axes) == len(geometry.shape):
                at = 0 if field.is_fixed else level
                upcoming = moved(arrays.operand(field.operand, level), field, at, False)
                (once if field.is_fixed else each_level).append(upcoming)
        return [*(upcoming.share(level, tile.layout.depth) for upcoming in once), *each_level]

    def _row_due(self, tick: Int, field: Field, level: Int | int) -> Int:
        geometry = self.tile.layout.geometry
        return tick - level * geometry.lag_per_step - geometry.lag(field.home)

    def _finish(
        self, field: Field, level: Int | int, memory: Memory, where: Cell, region: Box
    ) -> None:
        """Make a new slice ready for its readers, and hand out the tile's own part of it."""
        tile, code, geometry = self.tile, self.tile.code, self.tile.layout.geometry
        transfers.fill_ghosts(tile, field.home, memory, tile.wanted(field, level), region)
        with contextlib.ExitStack() as conditions:
            if geometry.stream is not None:
                is_owned = _within(where[geometry.stream], tile.owned[geometry.stream])
                conditions.enter_context(code.when(is_owned))
            for carried, array in zip(geometry.pipeline.carried, self.arrays.after):
                if carried.home is field.home and carried.delay >= field.delay:
                    with code.when(tile.depth.equals(level + carried.delay)):
                        transfers.store(tile, memory, array, where)
            for k, reading in enumerate(geometry.pipeline.readings):
                if reading.field.home is field.home and reading.field.delay >= field.delay:
                    step = code.int(level + reading.field.delay)
                    with code.when(step < tile.depth):
                        self._read(k, self.arrays.row(step), memory, where)

    def _read(self, k: int, row: Int, memory: Memory, where: Cell) -> None:
        tile, table = self.tile, self.arrays.readings[k]
        reading = tile.layout.geometry.pipeline.readings[k]
        if reading.points is not None:
            index = self.arrays.points[reading.points]
            with index.each(tile, memory, where, tile.owned) as (number, place):
                sparse.write("set", table + row * reading.points.count + number, place)
        elif reading.kind == "total":
            sparse.add_total(tile, memory, where, table + row * tile.layout.tiles + tile.number)
        else:
            cells = math.prod(tile.layout.geometry.shape)
            is_small = cells * self.arrays.rows * table.dtype.itemsize <= SHARED_CACHE
            transfers.store(tile, memory, table + row * cells, where, cached=is_small)

    def _slots(self, k: int, level: Int) -> Memory:
        sizes = [invariants.scratch_bytes for invariants in self.invariants]
        return self.slots + level * sum(sizes) + sum(sizes[:k])


def _within(index: Int, ends: tuple[Int, Int]) -> Int:
    return (index >= ends[0]) & (index < ends[1])
