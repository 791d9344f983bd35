"""Turns the elements that expressions read into wants, for values that are yet to be placed."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Any

from jaxstencil._compiler.lift.lifter import Element, InMemory, Lifter, replaced
from jaxstencil._compiler.pipeline.axes import Axes
from jaxstencil._compiler.pipeline.fields import Feed, Grid
from jaxstencil._compiler.pipeline.wants import NEAR, Want, narrowed
from jaxstencil._ir.graph import Value
from jaxstencil._ir.index import Box, Index, Indices, clipped, inside
from jaxstencil._ir.pipeline import Parameter
from jaxstencil._ir.program import Node

_MOST_WALL_CASES = 64

# Gives a node, once the nodes of earlier values are built.
Later = Callable[[], Node]


class Demand:
    def __init__(self, lifter: Lifter, axes: Axes, due: dict[Value, int]):
        self.lifter, self.axes, self._due = lifter, axes, due
        self._wanted: dict[Value, dict[object, Want]] = collections.defaultdict(dict)

    def add(self, value: Value, want: Want) -> Want:
        """Returns the want that will get the node, which may be an earlier one like it."""
        if (merged := self._wanted[value].setdefault(want.key, want)) is not want:
            merged.merge(want)
        return merged

    def take(self, value: Value) -> list[Want]:
        return list(self._wanted.pop(value, {}).values())

    def resolved(self, node: Node, grid: Grid, box: Box, levels: frozenset[int]) -> Later:
        """Want the elements that an expression reads."""
        node, inputs = narrowed(self.lifter.program, node, box)
        reads = {
            x: self._read(label.value, Want(grid, label.indices, cells, levels))
            for x, cells in inputs.items()
            if isinstance(label := x.params["label"], Element)
        }
        reads |= {
            x: self._from_memory(label, grid, x.dtype)
            for x in inputs
            if isinstance(label := x.params["label"], InMemory)
        }
        return lambda: self.lifter.program.substitute(
            [node], {x: read() for x, read in reads.items()}
        )[0]

    def _from_memory(self, label: InMemory, grid: Grid, dtype: Any) -> Later:
        for value in label.values:
            self._due[value] = max(self._due.get(value, grid.turn), grid.turn)
        operand = grid.operand(Feed(label.values, label.make), label.shape, timed=False)
        return lambda: self.lifter.program.input(Parameter(operand, label.element), dtype)

    def _read(self, value: Value, want: Want) -> Later:
        if (box := inside(want.box, want.indices, value.aval.shape)) is None:
            return lambda: self.lifter.zero(value)
        wall = next(iter(self._walls(value, want.grid, want.indices, box)), None)
        if wall is None:
            merged = self.add(value, dataclasses.replace(want, box=box))
            return lambda: merged.node
        dim, axis = wall
        cells, cases = range(*box[axis]), []
        for cell in cells:
            index = Index(axis, want.indices[dim].at(cell) - cell)
            indices, layer = replaced(want.indices, dim, index), clipped(box, axis, cell, cell + 1)
            cases.append(self._read(value, Want(want.grid, indices, layer, want.levels)))
        return lambda: self.lifter.piecewise(Index(axis), cells, lambda k: cases[k]())

    def _walls(self, value: Value, grid: Grid, at: Indices, box: Box) -> list[tuple[int, int]]:
        """Where a thin box repeats or mirrors a field, each layer of it just reads a neighbour.

        Returns such axes of the array, each with that of the grid.
        """
        if not self.axes.fits(value.aval.shape, grid.shape):
            return []
        followed, walls, layers = {index.axis for index in at}, [], [1]
        for axis, dim in enumerate(self.axes.grid_dims(value.aval.shape)):
            index, thickness = at[dim], box[axis][1] - box[axis][0]
            is_own = index.axis == axis or (index.axis is None and axis not in followed)
            is_thin = thickness <= min(NEAR, max(grid.shape[axis] // 2, 8))
            if is_own and is_thin and (index.stride, index.divisor) != (1, 1):
                walls.append((dim, axis))
                layers.append(thickness)
        return walls if math.prod(layers) <= _MOST_WALL_CASES else []
