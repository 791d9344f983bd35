"""Turns the many like terms of a large window back into a loop.

Triton's compile time grows as the cube of the number of loads, so 31 x 31 taps cannot be unrolled.
Terms are alike if they differ only in their constants and in where they read. That covers slices,
footprints, sums written as Python loops, and their adjoints.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from jaxstencil._ir.kernel import Point, Tap
from jaxstencil._ir.program import Node, Program, in_order, labels

_ASSOCIATIVE = frozenset({"add", "and", "max", "min", "mul", "or"})
_FEWEST_TRIPS = 12
_DEEPEST_TERM = 200


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """The label of an input that is a different constant, or a different read, on each trip."""

    entries: tuple[Node, ...]


@dataclasses.dataclass(frozen=True)
class Fixed:
    """The label of an input that is computed before the loop."""

    node: Node


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """Trip `k` computes term `members[k]`, as `template`, whose inputs are Columns and Fixed."""

    template: Node
    members: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Reduction:
    """The label of an input that combines the terms of a loop, by a node of two inputs, 0 and 1."""

    loop: Loop
    combined: Node


@dataclasses.dataclass(frozen=True)
class Terms:
    """A list of nodes, some by their index and the rest in loops."""

    single: dict[int, Node]
    loops: list[Loop]

    @property
    def nodes(self) -> list[Node]:
        return [*self.single.values(), *(loop.template for loop in self.loops)]


def rerolled(program: Program, results: Sequence[Sequence[Node]]) -> list[Terms]:
    """Loops for each long reduction, and then for the elements of each large result."""
    outputs = [node for result in results for node in result]
    nodes = in_order(outputs)
    users = collections.defaultdict(list)
    for node in nodes:
        for arg in node.args:
            users[arg].append(node.op)
    inner = {n for n in nodes if n.op in _ASSOCIATIVE and users[n] == [n.op]} - set(outputs)
    matcher = _Matcher(program)
    new: dict[Node, Node] = {}
    for node in nodes:
        args = tuple(new[arg] for arg in node.args)
        same = args == node.args
        new[node] = node if same else program.apply(node.op, *args, dtype=node.dtype, **node.params)
        if node.op in _ASSOCIATIVE and node not in inner:
            terms = matcher.grouped([new[leaf] for leaf in _leaves(node, inner)])
            if terms.loops:
                new[node] = _combined(program, node, terms)
    return [matcher.grouped([new[node] for node in result]) for result in results]


def every_node(nodes: Sequence[Node]) -> list[Node]:
    """`nodes`, and those that are reached through the labels of their inputs, at any depth."""
    found = list(nodes)
    for node in found:
        for label in labels([node]):
            if isinstance(label, Fixed | Reduction):
                hidden = label.node if isinstance(label, Fixed) else label.loop.template
                found += [hidden] * (hidden not in found)
    return found


def _leaves(root: Node, inner: set[Node]) -> Iterator[Node]:
    pending = list(reversed(root.args))
    while pending:
        if (node := pending.pop()) in inner:
            pending += reversed(node.args)
        else:
            yield node


def _combined(program: Program, root: Node, terms: Terms) -> Node:
    combine = functools.partial(program.apply, root.op)
    pair = combine(program.input(0, root.dtype), program.input(1, root.dtype))
    totals = [program.input(Reduction(loop, pair), root.dtype) for loop in terms.loops]
    return functools.reduce(combine, [*totals, *terms.single.values()])


class _Matcher:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._forms: dict[Node, int] = {}
        self._numbers: dict[Any, int] = {}
        self._depths: dict[Node, int] = {}

    def grouped(self, nodes: Sequence[Node]) -> Terms:
        groups = collections.defaultdict(list)
        if len(nodes) >= _FEWEST_TRIPS:
            self._classify(nodes)
            for index, node in enumerate(nodes):
                groups[self._forms[node]].append(index)
        single, loops = dict(enumerate(nodes)), []
        for members in groups.values():
            if len(members) >= _FEWEST_TRIPS and not nodes[members[0]].loops:
                alike = tuple(single.pop(index) for index in members)
                loops.append(Loop(self._template(alike, {}), tuple(members)))
        return Terms(single, loops)

    def _classify(self, nodes: Sequence[Node]) -> None:
        """Give nodes that are alike the same number."""
        for node in in_order(nodes, stop=self._forms):
            self._depths[node] = 1 + max((self._depths[arg] for arg in node.args), default=0)
            label = node.params.get("label")
            if node.op == "constant":
                form: Any = ()
            elif isinstance(label, Point):
                operand = label.read.operand if isinstance(label.read, Tap) else type(label.read)
                form = operand, *((span.axis, span.stride) for span in label.read.spans)
            elif node.args and not node.loops and self._depths[node] < _DEEPEST_TERM:
                form = tuple(node.params.items()), *(self._forms[arg] for arg in node.args)
            else:
                form = node
            key = node.op, node.dtype, form
            self._forms[node] = self._numbers.setdefault(key, len(self._numbers))

    def _template(self, alike: tuple[Node, ...], made: dict[tuple[Node, ...], Node]) -> Node:
        if alike not in made:
            first, program = alike[0], self.program
            if all(node is first for node in alike):
                made[alike] = program.input(Fixed(first), first.dtype)
            elif not first.args:
                made[alike] = program.input(Column(alike), first.dtype)
            else:
                args = [self._template(each, made) for each in zip(*(x.args for x in alike))]
                made[alike] = program.apply(first.op, *args, dtype=first.dtype, **first.params)
        return made[alike]
