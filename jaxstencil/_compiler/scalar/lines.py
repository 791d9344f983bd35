"""A large state that stays in memory, such as a delay line, of which a step touches a few values.

A step may write at computed indices, or shift the whole line along. A shift moves no value: the
line becomes a ring, and only the place where it begins moves.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.scalar.arrays import Nodes
from jaxstencil._ir.program import Node, Program, in_order

# A read is compared with each write before it.
_MOST_WRITES = 64
_MOST_READS = 256


@dataclasses.dataclass(eq=False)
class Line:
    """A state as a step sees it: what memory holds, moved `shift` places on, and then `writes` of
    a flat index and a value.

    `elements` are the inputs that stand for memory at fixed indices, and look-ups go to `base`.
    `origins` has the line and the place of each node that has come out of this state's lines.
    """

    program: Program
    base: Node
    elements: Nodes
    origins: dict[Node, tuple[Line, int]]
    shift: int = 0
    writes: list[tuple[Node, Node]] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, program: Program, base: Node, elements: Nodes) -> Line:
        line = cls(program, base, elements, {})
        line.origins.update((node, (line, k)) for k, node in enumerate(elements.flat))
        return line

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape

    @property
    def size(self) -> int:
        return self.elements.size

    @property
    def ndim(self) -> int:
        return self.elements.ndim

    def copy(self) -> Line:
        return dataclasses.replace(self, writes=list(self.writes))

    def reshape(self, shape: Sequence[int]) -> Line:
        return dataclasses.replace(self, elements=self.elements.reshape(shape))

    def read(self, index: Node) -> Node:
        p = self.program
        source = self.moved_back(index)
        if source.op == "constant":
            value = self.elements.flat[int(source.constant)]
        else:
            value = p.apply("look_up", self.base, source, dtype=self.base.dtype)
        for place, written in self.writes:
            is_same = p.constant(True, bool) if place is index else p.apply("eq", place, index)
            value = p.select(is_same, written, value)
        return value

    def write(self, index: Node, value: Node) -> None:
        if len(self.writes) >= _MOST_WRITES:
            raise Unsupported(f"it writes more than {_MOST_WRITES} values of a large state")
        self.writes.append((index, value))

    def moved_back(self, index: Node) -> Node:
        return self.wrapped(index, self.program.constant(-self.shift % self.size, "int32"))

    def wrapped(self, first: Node, second: Node) -> Node:
        """`(first + second) % size`, for two indices that are in range."""
        p = self.program
        total, size = p.apply("add", first, second), p.constant(self.size, "int32")
        if total is first or total is second:
            return total
        return p.select(p.apply("ge", total, size), p.apply("sub", total, size), total)

    def unrolled(self) -> Nodes:
        p, nodes = self.program, np.roll(self.elements, self.shift).ravel()
        for place, written in self.writes:
            for k in [int(place.constant)] if place.op == "constant" else range(len(nodes)):
                nodes[k] = p.select(p.apply("eq", place, p.constant(k, "int32")), written, nodes[k])
        if any(place.op != "constant" for place, _ in self.writes):
            for k, node in enumerate(nodes):
                self.origins.setdefault(node, (self, k))
        return nodes.reshape(self.shape)

    def changed_to(self, array: Line | Nodes) -> Line | None:
        """An array of its size, as a shift of one of its lines and a few writes, if it is that."""
        if isinstance(array, Line) and array.base is self.base:
            return array
        new, size = list((array.unrolled() if isinstance(array, Line) else array).flat), array.size
        found = enumerate(self.origins.get(node) for node in new)
        moves = [origin and (origin[0], (k - origin[1]) % size) for k, origin in found]
        counts = collections.Counter(filter(None, moves))
        if size - max(counts.values(), default=0) > min(_MOST_WRITES, size // 2):
            return None
        source, shift = usual = max(counts, key=counts.__getitem__)
        index = lambda k: self.program.constant(k, "int32")
        writes = [(self.wrapped(place, index(shift)), value) for place, value in source.writes]
        writes += [(index(k), new[k]) for k, move in enumerate(moves) if move != usual]
        shift = (source.shift + shift) % size
        return dataclasses.replace(self.reshape(array.shape), shift=shift, writes=writes)

    def pays(self, nodes: Sequence[Node]) -> bool:
        """Whether it is better in memory than in registers. `nodes` are all those of the step."""
        own = set(self.elements.flat)
        reads = sum(x in own or (x.op == "look_up" and x.args[0] is self.base) for x in nodes)
        return reads <= _MOST_READS and 2 * (reads + len(self.writes)) <= len(own)


def chosen(options: Sequence[Any], tests: Sequence[Node]) -> Line | None:
    """The option whose test holds, if they are one line but for their last writes."""
    first = options[0]
    if not all(
        isinstance(x, Line) and (x.base, x.shift) == (first.base, first.shift) for x in options
    ):
        return None
    same = itertools.takewhile(lambda each: len(set(each)) == 1, zip(*(x.writes for x in options)))
    line = dataclasses.replace(first, writes=[each[0] for each in same])
    count = len(line.writes)
    for option, test in zip(options, tests):
        for place, value in option.writes[count:]:
            line.write(place, line.program.select(test, value, line.read(place)))
    return line


def reading_memory(outputs: Sequence[Node], heads: Sequence[tuple[Line, Node]]) -> list[Node]:
    """With every read of these lines as a look-up. Element 0 of each is at its head in memory."""
    fixed = {x: (line, head, k) for line, head in heads for k, x in enumerate(line.elements.flat)}
    by_base, known = {line.base: (line, head) for line, head in heads}, dict[Node, Node]()
    p = heads[0][0].program
    for node in in_order(outputs):
        if node in fixed:
            line, head, place = fixed[node]
            index = p.constant(place, "int32")
        elif node.op == "look_up" and node.args[0] in by_base:
            (line, head), (index,) = by_base[node.args[0]], p.substitute([node.args[1]], known)
        else:
            continue
        known[node] = p.apply("look_up", line.base, line.wrapped(head, index), dtype=node.dtype)
    return p.substitute(outputs, known)
