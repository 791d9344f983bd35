"""What a step does to its grid, with nothing about the order in which cells are visited."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._ir.kernel import Point, Within
from jaxstencil._ir.program import Node, Program, labels


@dataclasses.dataclass(frozen=True)
class Operand:
    """Array number `index` of the pipeline. If `timed`, its leading axis has a row per step."""

    index: int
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
    """An array on the grid. It is computed as `node`, or read from `operand`, or else carried.

    An operand has only the grid's `axes`, and is the same along the others. A carried field is what
    its `home` was `delay` steps ago. `rules[axis, side]` is what a home's readers see past its end.
    """

    dtype: np.dtype
    node: Node | None = None
    operand: Operand | None = None
    axes: tuple[int, ...] = ()
    sources: list[Source] = dataclasses.field(default_factory=list)
    rules: dict[tuple[int, int], str] = dataclasses.field(default_factory=dict)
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


@dataclasses.dataclass(frozen=True)
class Cell:
    """The label of an input: a field, at offsets from the cell being computed."""

    field: Field
    offsets: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Parameter:
    """The label of an input that is the same at every cell. The other labels are `Point`s."""

    operand: Operand
    element: int


@dataclasses.dataclass(frozen=True)
class Reading:
    """What is taken from a field at each step: its "points", its "total" or all of it, "whole".

    A total keeps the first `kept` axes.
    """

    kind: str
    field: Field
    points: Points | None = None
    kept: int = 0


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """The fields of one stage read only those of earlier stages, and those of earlier steps."""

    shape: tuple[int, ...]
    program: Program
    carried: list[Field]
    loaded: list[Field]
    stages: list[list[Field]]
    readings: list[Reading]

    @property
    def homes(self) -> list[Field]:
        return [*self.loaded, *(field for stage in self.stages for field in stage)]

    def wrapped_axes(self) -> set[int]:
        """Tiles go on past the ends of these, so nothing else may happen there."""
        rules = {(axis, rule) for home in self.homes for (axis, _), rule in home.rules.items()}
        wrapped = {axis for axis, rule in rules if rule == "wrap"}
        for label in labels(node for stage in self.stages for node in nodes_of(stage)):
            if isinstance(label, Point) and isinstance(label.read, Within):
                rules.add((label.read.spans[0].axis, "test"))
        if any(axis in wrapped and rule != "wrap" for axis, rule in rules):
            raise Unsupported("one axis wraps for some reads and not for others")
        return wrapped


def nodes_of(stage: list[Field]) -> list[Node]:
    return [field.node for field in stage if field.node is not None]


def cells_read(nodes: Any) -> list[Cell]:
    return [label for label in labels(nodes) if isinstance(label, Cell)]
