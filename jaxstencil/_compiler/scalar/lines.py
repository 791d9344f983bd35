"""A large state that stays in memory, such as a delay line, of which a step touches a few values.

A step may write at computed indices, or shift the whole line along. A shift moves no value: the
line becomes a ring, and only the place where it begins moves.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.scalar.arrays import Nodes, from_list
from jaxstencil._ir.program import Node, Program, in_order

# A read is compared with each write before it.
_MOST_WRITES = 64
_MOST_READS = 256


@dataclasses.dataclass
class Line:
    """A state as a step sees it: what memory holds, and then `writes` of a flat index and a value.

    `elements` are the inputs that stand for it at fixed indices, and look-ups go to `base`.
    """

    program: Program
    base: Node
    elements: Nodes
    writes: list[tuple[Node, Node]] = dataclasses.field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape

    @property
    def ndim(self) -> int:
        return self.elements.ndim

    def copy(self) -> Line:
        return dataclasses.replace(self, writes=list(self.writes))

    def reshape(self, shape: Sequence[int]) -> Line:
        return dataclasses.replace(self, elements=self.elements.reshape(shape))

    def read(self, index: Node) -> Node:
        p = self.program
        if index.op == "constant":
            value = self.elements.flat[int(index.constant)]
        else:
            value = p.apply("look_up", self.base, index, dtype=self.base.dtype)
        for place, written in self.writes:
            is_same = p.constant(True, bool) if place is index else p.apply("eq", place, index)
            value = p.select(is_same, written, value)
        return value

    def write(self, index: Node, value: Node) -> None:
        if len(self.writes) >= _MOST_WRITES:
            raise Unsupported(f"it writes more than {_MOST_WRITES} values of a large state")
        self.writes.append((index, value))

    def unrolled(self) -> Nodes:
        if not self.writes:
            return self.elements
        indices = (self.program.constant(k, "int32") for k in range(self.elements.size))
        return from_list(map(self.read, indices), self.shape)


@dataclasses.dataclass(frozen=True)
class Change:
    """What a step does to a line: it moves every value `shift` places on, and then writes."""

    shift: int
    writes: list[tuple[Node, Node]]

    @classmethod
    def of(cls, line: Line, update: Line | Nodes) -> Change:
        if isinstance(update, Line) and update.base is line.base:
            return cls(0, update.writes)
        new = list((update.unrolled() if isinstance(update, Line) else update).flat)
        places = {node: k for k, node in enumerate(line.elements.flat)}
        moves = [(k - places[x]) % len(new) if x in places else None for k, x in enumerate(new)]
        shifts = collections.Counter(move for move in moves if move is not None)
        shift = max(shifts, key=shifts.__getitem__, default=0)
        index = lambda k: line.program.constant(k, "int32")
        return cls(shift, [(index(k), new[k]) for k, move in enumerate(moves) if move != shift])

    @property
    def nodes(self) -> list[Node]:
        return [node for write in self.writes for node in write]


def pays(line: Line, change: Change, nodes: Sequence[Node]) -> bool:
    """Whether it is better in memory than in registers. `nodes` are all those of the step."""
    own = set(line.elements.flat)
    computed = sum(node.op == "look_up" and node.args[0] is line.base for node in nodes)
    reads, writes = computed + sum(node in own for node in nodes), len(change.writes)
    return reads <= _MOST_READS and writes <= _MOST_WRITES and 2 * (reads + writes) <= len(own)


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
        known[node] = p.apply("look_up", line.base, wrapped(line, head, index), dtype=node.dtype)
    return p.substitute(outputs, known)


def wrapped(line: Line, head: Node, index: Node) -> Node:
    """`(head + index) % size`, for two indices that are in range."""
    p = line.program
    total, size = p.apply("add", head, index), p.constant(line.elements.size, "int32")
    if total is index:
        return index
    return p.select(p.apply("ge", total, size), p.apply("sub", total, size), total)
