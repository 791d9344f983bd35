"""Work on one grid, with nothing about the order in which its cells are visited.

The grid is a torus: a read past one end comes in at the other. That is its only boundary rule.
Every other, and every wall, is a choice by position inside an expression.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jaxstencil._ir.index import Box, Indices, axis_name, hull, inside, whole
from jaxstencil._ir.program import Node, Program, in_order, labels


@dataclasses.dataclass(frozen=True)
class Operand:
    """Array number `index` of the pipeline. If `timed`, it has a row of `shape` for each step."""

    index: int
    shape: tuple[int, ...]
    timed: bool


@dataclasses.dataclass(frozen=True)
class Points:
    """Cells of the grid: `cells` has the flat index of each, or -1 for one that is not there."""

    cells: Operand
    count: int


@dataclasses.dataclass(frozen=True)
class Source:
    """Changes points of a field once it is computed. `op` is "add", "sub" or "set"."""

    op: str
    points: Points
    values: Operand


@dataclasses.dataclass(eq=False)
class Field:
    """A number at each cell of `box`. What it holds elsewhere may be read, but is never used.

    It is computed as `node`, or is `operand[indices]`, or else is carried: it is then what its
    `home` was `delay` steps ago.
    """

    dtype: np.dtype
    box: Box
    node: Node | None = None
    operand: Operand | None = None
    indices: Indices = ()
    sources: list[Source] = dataclasses.field(default_factory=list)
    earlier: Field | None = None

    @property
    def home(self) -> Field:
        return self if self.earlier is None else self.earlier.home

    @property
    def delay(self) -> int:
        return 0 if self.earlier is None else self.earlier.delay + 1

    @property
    def is_fixed(self) -> bool:
        return self.operand is not None and not self.operand.timed


class Cell(NamedTuple):
    """The label of an input: a field, at offsets from the cell being computed."""

    field: Field
    offsets: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Parameter:
    """The label of an input that is the same at every cell."""

    operand: Operand
    element: int


@dataclasses.dataclass(frozen=True)
class Coordinate:
    """The label of an input: the cell's place on an axis, as int32."""

    axis: int


@dataclasses.dataclass(frozen=True)
class Below:
    """The label of an input: whether that place is less than `bound`."""

    axis: int
    bound: int


@dataclasses.dataclass(frozen=True)
class Planes:
    """An array as a field for each of its channels: `array[indices]` is `fields[indices]`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    box: Box
    fields: dict[Indices, Field]

    def dimension(self, axis: int) -> int:
        """The array's axis that follows this one of the grid."""
        return [index.axis for index in next(iter(self.fields))].index(axis)

    def with_fields(self, new: Mapping[Field, Field]) -> Planes:
        return dataclasses.replace(self, fields={at: new[x] for at, x in self.fields.items()})


@dataclasses.dataclass(frozen=True)
class Reading:
    """What is taken from an array at each step.

    That is all of it, or `points` of each of its planes, or its reduction by `op` over `axes`.
    """

    array: Planes
    points: tuple[Points, ...] = ()
    op: str | None = None
    axes: tuple[int, ...] = ()

    @property
    def is_whole(self) -> bool:
        return not (self.points or self.op)

    def with_fields(self, new: Mapping[Field, Field]) -> Reading:
        return dataclasses.replace(self, array=self.array.with_fields(new))


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """The fields of one stage read only those of earlier stages, and those of earlier steps.

    No read that is used goes past an end of the grid, except along the axes in `wraps`.
    """

    shape: tuple[int, ...]
    program: Program
    state: list[Planes]
    loaded: list[Field]
    stages: list[list[Field]]
    readings: list[Reading]
    wraps: frozenset[int]

    def __post_init__(self) -> None:
        """Generated code trusts these, and would go out of bounds without them."""
        made = {*self.carried, *self.loaded}
        for stage, cells in zip(self.stages, self.cells):
            assert made.issuperset(cell.field for cell in cells), "a field is read too early"
            made.update(stage)
        for field in made:
            assert hull([field.box, whole(self.shape)]) == whole(self.shape), "a box is too large"
            if field.operand is not None:
                is_inside = inside(field.box, field.indices, field.operand.shape) == field.box
                assert is_inside, "a field is loaded from outside its array"

    @functools.cached_property
    def carried(self) -> list[Field]:
        return [field for array in self.state for field in array.fields.values()]

    @functools.cached_property
    def homes(self) -> list[Field]:
        return [*self.loaded, *(field for stage in self.stages for field in stage)]

    @functools.cached_property
    def cells(self) -> list[list[Cell]]:
        """What each stage reads."""
        return [cells_read(nodes_of(stage)) for stage in self.stages]

    def __str__(self) -> str:
        names = {field: f"f{k}" for k, field in enumerate([*self.carried, *self.homes])}
        lines = [f"grid {self.shape}, wrapping on {sorted(self.wraps)}"]
        lines += [f"{names[f]} = {names[f.home]}, {f.delay} step ago" for f in self.carried]
        for field in self.loaded:
            where = ", ".join(map(str, field.indices))
            lines.append(f"{names[field]} = operand{getattr(field.operand, 'index', '')}[{where}]")
        for number, stage in enumerate(self.stages):
            lines += [f"stage {number}:", *(f"  {line}" for line in _listing(stage, names))]
        return "\n".join(lines)


def nodes_of(stage: list[Field]) -> list[Node]:
    return [field.node for field in stage if field.node is not None]


def cells_read(nodes: Iterable[Node]) -> list[Cell]:
    return [label for label in labels(nodes) if isinstance(label, Cell)]


def _listing(stage: list[Field], fields: dict[Field, str]) -> list[str]:
    names: dict[Node, str] = {}
    lines: list[str] = []
    for node in in_order(nodes_of(stage)):
        label = node.params.get("label")
        if node.args:
            names[node] = f"t{len(lines)}"
            lines.append(f"{names[node]} = {node.op}({', '.join(names[x] for x in node.args)})")
        elif isinstance(label, Cell):
            names[node] = f"{fields[label.field]}{list(label.offsets)}"
        elif isinstance(label, Below):
            names[node] = f"{axis_name(label.axis)} < {label.bound}"
        elif isinstance(label, Parameter):
            names[node] = f"operand{label.operand.index}[{label.element}]"
        else:
            names[node] = str(node.constant) if label is None else axis_name(label.axis)
    return lines + [f"{fields[f]} = {names[node]}" for f, node in zip(stage, nodes_of(stage))]
