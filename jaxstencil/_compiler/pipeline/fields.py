"""Collects the fields of one grid, and sorts them into stages."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxstencil._compiler.lift.lifter import as_it_is
from jaxstencil._ir.graph import Value
from jaxstencil._ir.index import Box, Indices, hull
from jaxstencil._ir.pipeline import (
    Cell,
    Field,
    Operand,
    Pipeline,
    Planes,
    Reading,
    cells_read,
    nodes_of,
)
from jaxstencil._ir.program import Node, Program


@dataclasses.dataclass(frozen=True)
class Feed:
    """An operand of a pipeline: `make(*values)`, of values that are computed before it runs."""

    values: tuple[Value, ...]
    make: Callable[..., Any] = as_it_is


@dataclasses.dataclass(frozen=True)
class Phase:
    """A pipeline within a program. `read[i]` is the value that `pipeline.readings[i]` gives."""

    pipeline: Pipeline
    feeds: list[Feed]
    read: list[Value]


class Grid:
    """A pipeline that is being planned. Those with a greater `turn` run earlier."""

    def __init__(self, program: Program, shape: tuple[int, ...], turn: int):
        self.program, self.shape, self.turn = program, shape, turn
        self.readings: dict[Value, Reading] = {}
        self._centre = (0,) * len(shape)
        self._feeds: dict[Feed, Operand] = {}
        self._loaded: list[Field] = []
        self._levels: dict[Field, int] = {}
        self._wraps: set[int] = set()

    def shortest(self, offsets: Sequence[int]) -> tuple[int, ...]:
        """The same offsets, going round the grid where that is shorter."""
        pairs = zip(offsets, self.shape)
        return tuple(k if 2 * abs(k) <= n else (k + n // 2) % n - n // 2 for k, n in pairs)

    def at(self, field: Field, offsets: Sequence[int] | None = None) -> Node:
        near = self.shortest(offsets := offsets or self._centre)
        self._wraps.update(axis for axis, k in enumerate(near) if k and k != offsets[axis])
        return self.program.input(Cell(field, near), field.dtype)

    def operand(self, feed: Feed, shape: tuple[int, ...], *, timed: bool) -> Operand:
        return self._feeds.setdefault(feed, Operand(len(self._feeds), shape, timed))

    def loaded(self, operand: Operand, indices: Indices, box: Box, dtype: Any) -> Field:
        self._loaded.append(Field(dtype, box, operand=operand, indices=indices))
        return self._loaded[-1]

    def computed(self, node: Node, box: Box, level: int = 0) -> Field:
        self._levels[field := Field(node.dtype, box, node)] = level
        return field

    def holding(self, node: Node, box: Box) -> Field:
        """A field that has `node` on `box`, anew at every step."""
        label = node.params.get("label")
        if isinstance(label, Cell) and label.offsets == self._centre and not label.field.operand:
            return label.field
        return self.computed(node, box)

    def link(self, following: dict[Field, Field]) -> None:
        """Make each carried field an earlier time level of a computed one, copying if it must."""
        taken: set[Field] = set()
        while following:
            is_ready = lambda field: following[field] not in following
            field = next(filter(is_ready, following), next(iter(following)))
            earlier = following[field]
            if earlier in taken or earlier in following:
                earlier = self.computed(self.at(earlier), field.box)
            field.earlier = earlier
            taken.add(earlier)
            del following[field]

    def finish(self, state: Sequence[Planes] = ()) -> Phase:
        """A field that a stage reads of its own is not read back, and one unused is not made."""
        by_level = collections.defaultdict(list)
        for field, level in self._levels.items():
            by_level[level].append(field)
        arrays = [*state, *(reading.array for reading in self.readings.values())]
        used = {field.home for array in arrays for field in array.fields.values()}
        stages: list[list[Field]] = []
        for _, stage in sorted(by_level.items()):
            own: dict[Node, Node] = {}
            for field, node in zip(stage, nodes_of(stage)):
                own[self.at(field)] = field.node = self.program.substitute([node], own)[0]
                own[field.node] = field.node
            if stage := [field for field in stage if field in used]:
                used.update(cell.field for cell in cells_read(nodes_of(stage)))
                box = hull(field.box for field in stage)
                for field in stage:
                    field.box = box
                stages.insert(0, stage)
        loaded = [field for field in self._loaded if field in used]
        readings, wraps = list(self.readings.values()), frozenset(self._wraps)
        pipeline = Pipeline(self.shape, self.program, list(state), loaded, stages, readings, wraps)
        return Phase(pipeline, list(self._feeds), list(self.readings))
