"""Decides which values of a step are stored as fields, and sorts those into stages.

A value is stored only if something reads its neighbours, or needs it after the stage that makes it.
Everything else is computed where it is used.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._ir.kernel import Extension, Span
from jaxstencil._ir.pipeline import (
    Cell,
    Field,
    Operand,
    Pipeline,
    Reading,
    Source,
    cells_read,
    nodes_of,
)
from jaxstencil._ir.program import Node, Program, in_order

Rules = Mapping[tuple[int, int], str]


class Fields:
    def __init__(self, program: Program, shape: tuple[int, ...]):
        self._program, self._shape = program, shape
        self._centre = (0,) * len(shape)
        self._loaded: dict[Any, Field] = {}
        self._computed: list[Field] = []
        self._holding: dict[Node, list[Field]] = collections.defaultdict(list)

    def at(self, field: Field, offsets: tuple[int, ...] | None = None) -> Node:
        return self._program.input(Cell(field, offsets or self._centre), field.dtype)

    def loaded(self, operand: Operand, axes: tuple[int, ...], dtype: Any) -> Field:
        return self._loaded.setdefault((operand, axes), Field(dtype, operand=operand, axes=axes))

    def holding(self, node: Node, rules: Rules | None = None) -> Field:
        """A field that stores `node`, and whose readers see `rules` past its ends."""
        candidates = [*filter(None, [self._read_by(node)]), *self._holding[node]]
        field = next((field for field in candidates if _agree(field.rules, rules or {})), None)
        if field is None:
            self._holding[node].append(field := self._new(node))
        field.rules.update(rules or {})
        return field

    def readable(self, node: Node) -> Field:
        """A field that stores `node` anew at every step."""
        field = self.holding(node)
        return self._new(node) if field.is_fixed else field

    def shifted(self, node: Node, spans: Sequence[Span], extension: Extension) -> Node:
        """`node` at the neighbour that a tap reads."""
        offsets, rules = list(self._centre), {}
        for span, sides in zip(spans, extension):
            if abs(span.start) >= self._shape[span.axis]:
                raise Unsupported("a stencil reaches further than the grid is long")
            if span.start:
                side = int(span.start > 0)
                offsets[span.axis], rules[span.axis, side] = span.start, sides[side]
        return self.at(self.holding(node, rules), tuple(offsets)) if rules else node

    def written(self, node: Node, source: Source, *, in_place: bool) -> Node:
        """`node` with some points changed. `in_place` if nothing else reads the field behind it."""
        field = (self._read_by(node) if in_place else None) or self._new(node)
        field.sources.append(source)
        return self.at(field)

    def finish(
        self, carried: list[Field], following: Sequence[Node], readings: list[Reading]
    ) -> Pipeline:
        self._link(dict(zip(carried, following)))
        stages: dict[int, list[Field]] = collections.defaultdict(list)
        depth: dict[Field, int] = {}
        for field in self._computed:
            read = cells_read([field.node])
            depth[field] = 1 + max((depth.get(cell.field, 0) for cell in read), default=0)
            stages[depth[field]].append(field)
        stored: dict[Node, Node] = {}
        for _, stage in sorted(stages.items()):
            nodes = nodes_of(stage)
            if any(node.op == "loop" for node in in_order(nodes)):
                raise Unsupported(
                    "a stencil has a loop of its own, so memory is not what limits it"
                )
            for field, node in zip(stage, self._program.substitute(nodes, stored)):
                field.node = node
            stored.update(
                (node, self.at(field))
                for field, node in zip(stage, nodes)
                if node.args and not field.sources
            )
        ordered = [stage for _, stage in sorted(stages.items())]
        loaded = list(self._loaded.values())
        return Pipeline(self._shape, self._program, carried, loaded, ordered, readings)

    def _link(self, following: dict[Field, Node]) -> None:
        """Make each carried field an earlier time level of a computed one, copying if it must."""
        taken: set[Field] = set()
        while following:
            is_ready = lambda field: self._read_by(following[field]) not in following
            field = next(filter(is_ready, following), next(iter(following)))
            node = following[field]
            earlier = self.holding(node)
            is_free = not (earlier in taken or earlier in following or earlier.operand)
            if not (is_free and _agree(earlier.home.rules, field.rules)):
                earlier = self._new(node)
            field.earlier = earlier
            field.home.rules.update(field.rules)
            taken.add(earlier)
            del following[field]

    def _new(self, node: Node) -> Field:
        self._computed.append(Field(node.dtype, node))
        return self._computed[-1]

    def _read_by(self, node: Node) -> Field | None:
        label = node.params["label"] if node.op == "input" else None
        return label.field if isinstance(label, Cell) and label.offsets == self._centre else None


def _agree(first: Rules, second: Rules) -> bool:
    return all(first.get(side, rule) == rule for side, rule in second.items())
