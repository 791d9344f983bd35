"""Plans a time step as a single pipeline, so that many steps can run in one pass over memory.

That needs each field to depend only on the near neighbours of its cells. XLA runs what comes before
the grid, and what follows from its readings, in loops of their own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from jaxstencil._base import compat
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.pipeline import points
from jaxstencil._compiler.pipeline.costs import is_cheap_to_repeat, only_moves
from jaxstencil._compiler.pipeline.fields import Feed, Phase
from jaxstencil._compiler.pipeline.planner import END, Options, Planner, serve
from jaxstencil._compiler.pipeline.roles import Role, Roles
from jaxstencil._compiler.pipeline.wants import Cluster, Want, clusters
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.index import Indices
from jaxstencil._ir.loop import Loop
from jaxstencil._ir.pipeline import Field, Planes, Points, Reading, Source
from jaxstencil._ir.program import Program


class StepPlanner(Planner):
    def __init__(
        self, inputs: Sequence[Value], outputs: Sequence[Value], loop: Loop, options: Options
    ):
        super().__init__(outputs, options)
        arrays = [
            x for x in loop.inputs(inputs)[1] if getattr(x.aval, "dtype", None) in Program.dtypes
        ]
        cells = lambda value: math.prod(self.axes.extent(value.aval.shape))
        if (largest := max(arrays, key=cells, default=None)) is None or cells(largest) < 2:
            raise Unsupported("the state has no field of numbers or bools")
        self.grid = self._grid(largest.aval.shape, 0)
        fields = [x for x in arrays if self._fits(x)]
        self.roles = Roles(inputs, outputs, loop, self.grid.shape, fields)
        self._state = {value: self._carried(value) for value in fields}

    def phase(self) -> Phase:
        roles, following = self.roles, {}
        self.due.clear()
        self.due.update(dict.fromkeys(roles.ys, END))
        for old, new in zip(roles.carry, roles.following):
            if old in self._state:
                following[old] = self.keep(new, self.grid)
            else:
                self.due[new] = END
        self.walk()
        self.grid.link(
            {
                field: following[old].fields[indices]
                for old, array in self._state.items()
                for indices, field in array.fields.items()
            }
        )
        return self.grid.finish(list(self._state.values()))

    def _fits(self, value: Value) -> bool:
        is_typed = getattr(value.aval, "dtype", None) in Program.dtypes
        return (
            is_typed and value.aval.size > 0 and self.axes.fits(value.aval.shape, self.grid.shape)
        )

    def _carried(self, value: Value) -> Planes:
        box, planes = self.axes.planes(value.aval.shape, self.grid.shape)
        fields = {indices: Field(value.aval.dtype, box) for indices in planes}
        return Planes(value.aval.shape, value.aval.dtype, box, fields)

    def check_tables(self, tables: Sequence[Value]) -> None:
        if any(self.roles[table] != Role.FIXED for table in tables):
            raise Unsupported("it indexes, by data, an array that changes from step to step")

    def is_timed(self, value: Value) -> bool:
        return self.roles[value] != Role.FIXED

    def place(self, value: Value, wants: list[Want]) -> None:
        if self.roles[value] < Role.GRID:
            is_outside = value in self.due or self._is_hoisted(value)
            if is_outside or not self._is_made(value, wants):
                self.leave(value, wants)
            return
        if value in self.due and not self._is_read_in_part(value):
            if self._fits(value):
                kept = self.planes(value, self.grid)
                self.grid.readings[value], wants = Reading(self.held(value, kept)), kept + wants
            else:
                self.leave(value, [])
        if value in self._state:
            for cluster in self._by_plane(value, wants):
                serve(cluster, self._state[value].fields[cluster.indices])
        elif wants:
            self._make(value, wants)

    def _is_hoisted(self, value: Value) -> bool:
        """Whether XLA computes it outside the grid's loop: once, or as a table by step."""
        if (step := value.step) is None or not value.aval.size:
            return True
        if only_moves(step):
            return False
        is_small = 16 * value.aval.size <= math.prod(self.grid.shape)
        if self.roles[value] == Role.BEFORE:
            return is_small or value.aval.size == 1
        return is_small or not is_cheap_to_repeat(step)

    def _is_made(self, value: Value, wants: list[Want]) -> bool:
        try:
            self._make(value, wants)
        except Unsupported:
            return False
        return True

    def _make(self, value: Value, wants: list[Want]) -> None:
        if (step := value.step) is None:
            raise Unsupported("a field depends on a part of the state that is not on its grid")
        try:
            self.check(step)
            if self.reduces_a_grid(step):
                raise Unsupported(f"a field depends on `{step.name}` over the grid")
            self.compute(value, wants)
        except Unsupported as declined:
            if step.name not in points.WRITES or not self._fits(value):
                raise Unsupported(compat.located(str(declined), step.eqn)) from None
            self._write_points(value, step, wants)

    def _by_plane(self, value: Value, wants: Sequence[Want]) -> list[Cluster]:
        kept = self.planes(value, self.grid)
        found = clusters([*kept, *wants], value.aval.shape)
        if len(found) > len(kept):
            raise Unsupported("a field depends on cells that are not its near neighbours")
        return found

    def _write_points(self, value: Value, step: Step, wants: Sequence[Want]) -> None:
        target, written, indices = points.parts_of_write(step)
        points.check(self.roles, step, written, indices)
        if self.roles[written] >= Role.GRID:
            raise Unsupported(compat.located("a field depends on points of a field", step.eqn))
        values = self.grid.operand(
            Feed((written,)), written.aval.shape, timed=self.is_timed(written)
        )
        for cluster in self._by_plane(value, wants):
            where = self._points(step, written, indices, cluster.indices)
            level = 1 + max(max(want.levels) for want, _ in cluster.members)
            source = Source(points.WRITES[step.name], where, values)
            self.store(cluster, self.lifter.read(target, cluster.indices), level, [source])

    def _is_read_in_part(self, value: Value) -> bool:
        """Plan a reduction of a field, or a reading of points of one, if the value is that."""
        step = value.step
        if step is None or not step.inputs or not self._fits(field := step.inputs[0]):
            return False
        if self.reduces_a_grid(step):
            self.reduce(value, self.grid)
        elif step.name in points.READS and not self._fits(value):
            points.check(self.roles, step, value, step.inputs[1:])
            planes = self.axes.planes(field.aval.shape, self.grid.shape)[1]
            where = tuple(self._points(step, value, step.inputs[1:], plane) for plane in planes)
            self.grid.readings[value] = Reading(self.keep(field, self.grid), where)
        return value in self.grid.readings

    def _points(self, step: Step, at: Value, indices: Sequence[Value], plane: Indices) -> Points:
        make: Any = functools.partial(points.on_plane, step, self.grid.shape, plane)
        cells = self.grid.operand(Feed(tuple(indices), make), (at.aval.size,), timed=False)
        return Points(cells, at.aval.size)
