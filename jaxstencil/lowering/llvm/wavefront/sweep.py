"""Takes one tile through the steps of one pass."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

from jaxstencil._ir.pipeline import Field, Operand, Planes, Points, Reading
from jaxstencil.lowering.llvm.builder import Int
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.wavefront import prefetch, reductions, sparse, transfers
from jaxstencil.lowering.llvm.wavefront.geometry import is_most_of
from jaxstencil.lowering.llvm.wavefront.schedule import Schedule
from jaxstencil.lowering.llvm.wavefront.tile import Box, Cell, Tile, within
from jaxstencil.lowering.llvm.wavefront.transfers import View


@dataclasses.dataclass(frozen=True)
class Arrays:
    """What a pass reads and writes. Its first step has `first_row` of each table."""

    before: Sequence[Memory]
    after: Sequence[Memory]
    operands: Sequence[Memory]
    points: Mapping[Points, sparse.PointIndex]
    readings: Sequence[Memory]
    row_sizes: Sequence[int]
    first_row: Int
    direction: int

    def row(self, level: Int | int) -> Int:
        return self.first_row + level * self.direction

    def operand(self, operand: Operand, level: Int | int) -> Memory:
        memory = self.operands[operand.index]
        return memory + self.row(level) * math.prod(operand.shape) if operand.timed else memory

    def reading(self, k: int, level: Int | int) -> Memory:
        return self.readings[k] + self.row(level) * self.row_sizes[k]


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Each level of each stage has its own copy of the stage's invariants, in `slots`."""

    plan: Schedule
    tile: Tile
    arrays: Arrays
    slots: Memory

    def emit(self) -> None:
        tile, arrays = self.tile, self.arrays
        pipeline = tile.layout.geometry.pipeline
        with self._levels() as level:
            address = lambda label: arrays.operand(label.operand, level) + label.element
            for k, stage in enumerate(self.plan.stages):
                stage.invariants.store(self._slots(k, level), address)

        with tile.each(self._ticks(), tile.layout.geometry.ticked, {}) as tick:
            for field, view in self._state(arrays.before):
                self._load(tick, field, -field.delay, view)
            for field in pipeline.loaded:
                if field.is_fixed:
                    self._load(tick, field, 0, self._view(field, 0))
            with self._levels() as level:
                for field in pipeline.loaded:
                    if not field.is_fixed:
                        self._load(tick, field, level, self._view(field, level))
                for k in range(len(self.plan.stages)):
                    self._compute(tick, k, level)
                for k, reading in enumerate(pipeline.readings):
                    self._read(tick, reading, level, arrays.reading(k, level))
            for planes, array in zip(pipeline.state, arrays.after):
                self._store(tick, planes, tile.depth, array)

    def _levels(self) -> contextlib.AbstractContextManager[Int]:
        return self.tile.code.loop(0, self.tile.depth)

    def _state(self, arrays: Sequence[Memory]) -> Iterator[tuple[Field, View]]:
        geometry = self.tile.layout.geometry
        for planes, array in zip(geometry.pipeline.state, arrays):
            for indices, field in planes.fields.items():
                yield field, View(array, planes.shape, indices, geometry.last)

    def _view(self, field: Field, level: Int | int) -> View:
        assert field.operand is not None
        array, last = self.arrays.operand(field.operand, level), self.tile.layout.geometry.last
        return View(array, field.operand.shape, field.indices, last)

    def _ticks(self) -> Box:
        """At each tick, a field makes the row that is its lag behind, if it needs that row."""
        layout, geometry, ticks = self.tile.layout, self.tile.layout.geometry, {}
        for axis in geometry.ticked:
            (start, stop), per_step = self.tile.owned[axis], geometry.lag_per_step(axis)
            fields = [*geometry.pipeline.homes, *geometry.pipeline.carried]
            lags = [geometry.lag(f.home, axis) - f.delay * per_step for f in fields]
            latest = max(lags) + (self.tile.depth - 1) * per_step
            ticks[axis] = start - layout.margin(axis, 0) + min(lags), stop + latest
        return ticks

    @contextlib.contextmanager
    def _turn(self, tick: Cell, field: Field, level: Int | int, box: Box) -> Iterator[Cell]:
        """Yields the field's slice that is due, in code that runs if that is in `box`."""
        tile, geometry = self.tile, self.tile.layout.geometry
        where = {axis: tile.owned[axis][0] for axis in geometry.outer}
        where |= self._due(tick, field, level)
        with contextlib.ExitStack() as conditions:
            for axis, index in where.items():
                conditions.enter_context(tile.code.when(within(index, box[axis])))
            yield where

    def _load(self, tick: Cell, field: Field, level: Int | int, view: View) -> None:
        region = self.tile.region(field, level)
        with self._turn(tick, field, level, region) as where:
            memory = self.tile.slice_at(field.home, level, where)
            transfers.load(self.tile, view, field, memory, where, region)
            transfers.fill_ghosts(self.tile, field.home, memory, where, region)

    def _compute(self, tick: Cell, k: int, level: Int) -> None:
        tile, stage = self.tile, self.plan.stages[k]
        region = tile.region(stage.fields[0], level)
        with self._turn(tick, stage.fields[0], level, region) as where:
            is_longest = stage is max(self.plan.stages, key=lambda each: each.operations)
            upcoming = self._upcoming(tick, level) if is_longest else []
            fetch = (
                functools.partial(prefetch.fetch_rows, tile, upcoming, level) if upcoming else None
            )
            tables = [self.arrays.operand(table.operand, level) for table in stage.tables]
            made = stage.emit(tile, level, where, region, self._slots(k, level), tables, fetch)
            for field, memory in zip(stage.fields, made):
                for source in field.sources:
                    values = self.arrays.operand(source.values, level)
                    index = self.arrays.points[source.points]
                    with index.each(tile, memory, where, region) as (number, place):
                        sparse.write(source.op, place, values + number)
                transfers.fill_ghosts(tile, field, memory, where, region)

    def _store(self, tick: Cell, planes: Planes, step: Int, array: Memory) -> None:
        """Write out what an array is at a step. A carried field is its home, some steps back."""
        tile = self.tile
        for group in transfers.interleaved(planes, tile.layout.geometry.last):
            first = next(iter(group.values()))
            level = step - first.delay
            with self._turn(tick, first, level, tile.own(planes.box)) as where:
                slices = {
                    at: self.tile.slice_at(field.home, level, where) for at, field in group.items()
                }
                transfers.store(tile, array, planes, slices, where)

    def _read(self, tick: Cell, reading: Reading, step: Int, table: Memory) -> None:
        tile, planes = self.tile, reading.array
        if reading.is_whole:
            return self._store(tick, planes, step, table)
        for k, (indices, field) in enumerate(planes.fields.items()):
            level, box = step - field.delay, tile.own(planes.box)
            with self._turn(tick, field, level, box) as where:
                memory = self.tile.slice_at(field.home, level, where)
                if reading.op:
                    reductions.accumulate(tile, reading, indices, memory, where, table)
                    continue
                index = self.arrays.points[reading.points[k]]
                with index.each(tile, memory, where, box) as (number, place):
                    sparse.write("set", table + number, place)

    def _upcoming(self, tick: Cell, level: Int) -> list[prefetch.Upcoming]:
        """What this level fetches, of the slices that the next tick of the stream will move."""
        tile, arrays, geometry = self.tile, self.arrays, self.tile.layout.geometry
        if geometry.stream is None or not self.plan.fetches:
            return []
        found: list[prefetch.Upcoming] = []

        def add(view: View, field: Field, at: Int | int, is_stored: bool, is_shared: bool) -> None:
            if view.leads_its_rows and is_most_of(field, geometry.shape):
                start = (tile.owned if is_stored else tile.region(field, at))[geometry.last][0]
                row = self._due(tick, field, at)[geometry.ticked[0]]
                is_shared = is_shared and tile.layout.depth > 1
                found.append(prefetch.Upcoming(view, row, start, is_stored, is_shared))

        for (field, before), (_, after) in zip(*map(self._state, (arrays.before, arrays.after))):
            add(before, field, -field.delay, False, True)
            add(after, field, tile.depth - field.delay, True, True)
        for field in geometry.pipeline.loaded:
            at = 0 if field.is_fixed else level
            add(self._view(field, at), field, at, False, field.is_fixed)
        for k, reading in enumerate(geometry.pipeline.readings):
            planes = reading.array
            for indices, field in planes.fields.items():
                if reading.is_whole and k not in self.plan.overwriting:
                    view = View(arrays.reading(k, level), planes.shape, indices, geometry.last)
                    add(view, field, level - field.delay, True, False)
        return found

    def _due(self, tick: Cell, field: Field, level: Int | int) -> dict[int, Int]:
        geometry = self.tile.layout.geometry
        lag = lambda axis: level * geometry.lag_per_step(axis) + geometry.lag(field.home, axis)
        return {axis: tick[axis] - lag(axis) for axis in geometry.ticked}

    def _slots(self, k: int, level: Int) -> Memory:
        sizes = [stage.invariants.scratch_bytes for stage in self.plan.stages]
        return self.slots + level * sum(sizes) + sum(sizes[:k])
