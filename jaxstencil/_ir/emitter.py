"""How every code generator, ours or another's, reads a scalar program."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, Protocol

import numpy as np

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._ir import tables
from jaxstencil._ir.program import Node, in_scope


class Emitter(Protocol):
    """Writes code as it is called. A *value* is anything that it uses to stand for a number."""

    def constant(self, value: np.generic) -> Any:
        """The value of a NumPy scalar."""

    def apply(self, operation: Operation, operands: Sequence[Any]) -> Any:
        """The result of `operation.rule(site, *operands)`, for a `site` of its own choosing."""

    def load(self, array: Any, index: Any) -> Any:
        """An array's element as it is now. The index is flat, row-major and in bounds."""

    def store(self, array: Any, index: Any, value: Any) -> None:
        """Sets an element, after every load of the same cell."""

    def loop(self, loop: Loop) -> Sequence[Any]:
        """The first state of the loop that fails its test."""


@dataclasses.dataclass(frozen=True)
class Operation:
    """`rule` is what `register_op` was given for the primitive, with its parameters filled in."""

    name: str
    dtype: np.dtype
    operand_dtypes: tuple[np.dtype, ...]
    rule: Callable[..., Any]


class Loop:
    """A while loop. Write its body by calling `test`, and then `step`."""

    def __init__(self, walk: Walk, node: Node):
        self._outer = self._inner = walk
        self._node = node
        self._carried, self._initial, self._test, self._following = node.loop_parts()

    @property
    def initial(self) -> list[Any]:
        """The values that the state begins with."""
        return self._outer.values(self._initial)

    @property
    def dtypes(self) -> list[np.dtype]:
        """The types of the state."""
        return [node.dtype for node in self._carried]

    def test(self, state: Sequence[Any]) -> Any:
        """Emits the test of a state, and gives its value."""
        self._inner = self._outer.within(self._node, state)
        return self._inner.values([self._test])[0]

    def step(self) -> list[Any]:
        """Emits the state that follows the one just tested, and gives its values."""
        return self._inner.values(self._following)


class SplitLoop(Loop):
    """Also has what it takes to spare a vector's lanes some work on each trip."""

    @functools.cached_property
    def _conditions(self) -> list[Node]:
        return _conjuncts(self._test)

    def fixed_tests(self) -> list[Any]:
        """The parts of the test that are known before the loop."""
        return self._outer.values([x for x in self._conditions if x in self._outer.known])

    def changing_tests(self, state: Sequence[Any]) -> list[Any]:
        """In place of `test`: its other parts."""
        self._inner = self._outer.within(self._node, state)
        return self._inner.values([x for x in self._conditions if x not in self._outer.known])

    @property
    def node(self) -> Node:
        return self._node

    @property
    def before(self) -> Container[Node]:
        return self._outer.known


@dataclasses.dataclass(frozen=True)
class Walk:
    """Has an emitter write each node once, in the outermost loop that it can be in.

    `given(node)` is the value of an input, or of one of the `leaves`. Programs that loop over large
    windows also call the emitter's `fold(counter, initial, step)` and `write(node, value)`.
    """

    generator: str
    emitter: Any
    given: Callable[[Node], Any]
    leaves: Container[Node] = ()
    known: dict[Node, Any] = dataclasses.field(default_factory=dict)
    loops: frozenset[object] = frozenset()

    def values(self, nodes: Sequence[Node]) -> list[Any]:
        for node in in_scope(nodes, self.known, self.loops, self.leaves):
            self.known[node] = self._value(node)
        return [self.known[node] for node in nodes]

    def within(self, loop: Node, state: Sequence[Any]) -> Walk:
        known = self.known | dict(zip(loop.params["carried"], state, strict=True))
        return dataclasses.replace(self, known=known, loops=self.loops | {loop.params["loop"]})

    def _value(self, node: Node) -> Any:
        emitter, known = self.emitter, self.known
        if node.op == "input" or node in self.leaves:
            return self.given(node)
        if node.op == "constant":
            return emitter.constant(node.constant)
        if node.op == "look_up":
            return emitter.load(node.args[0].params["label"], known[node.args[1]])
        if node.op == "loop":
            return emitter.loop(SplitLoop(self, node))
        if node.op == "fold":
            count = len(node.params["carried"])
            step = lambda state: self.within(node, state).values(node.args[count:])[:count]
            return emitter.fold(node.params["loop"], self.values(node.args[:count]), step)
        if node.op == "result":
            return known[node.args[0]][node.params["index"]]
        if node.op == "write":
            return emitter.write(node, known[node.args[0]])
        if (rule := tables.OPS[self.generator].get(node.op)) is None:
            raise Unsupported(tables.no_rule_for(node.op))
        name, dtypes = node.op.partition("#")[0], tuple(x.dtype for x in node.args)
        operation = Operation(name, node.dtype, dtypes, functools.partial(rule, **node.params))
        return emitter.apply(operation, [known[x] for x in node.args])


def _conjuncts(test: Node) -> list[Node]:
    return [x for arg in test.args for x in _conjuncts(arg)] if test.op == "and" else [test]
