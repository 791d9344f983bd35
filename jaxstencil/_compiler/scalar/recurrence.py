"""The step of a recurrence as a scalar program, and where its values lie in memory."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.scalar.arrays import Nodes, from_list
from jaxstencil._compiler.scalar.lines import Line, reading_memory
from jaxstencil._compiler.scalar.scalarize import Scalarizer, check_aval
from jaxstencil._compiler.scalar.shared import MOST_UNROLLED, Operands, Table
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Value
from jaxstencil._ir.program import ACTIVE, MOST_NODES, Node, in_order, labels
from jaxstencil._ir.recurrence import MOST_IN_REGISTERS, Domain, Layout, Recurrence

# The compiler numbers a line's values, so its time grows with their count.
_LONGEST_LINE = 1 << 18


class Element(NamedTuple):
    """One scalar of an array's item. Arrays are numbered: the operands, then the results."""

    array: int
    offset: int


@dataclasses.dataclass(frozen=True)
class Array:
    """`strides` has the step, in elements, along each lane axis. It is 0 where it is broadcast."""

    dtype: np.dtype
    item_size: int
    strides: tuple[int, ...]
    time_stride: int


@dataclasses.dataclass(frozen=True)
class Kept:
    """A state that stays in memory. Each lane's begins as its item of the operand `array`, which
    look-ups then name, and ends in the array `final`. `writes` follow all of a step's reads."""

    array: int
    final: int
    shift: int
    writes: list[tuple[Node, Node]]


@dataclasses.dataclass(frozen=True)
class ScalarRecurrence:
    """Input nodes are labelled by `Element`. There is at least one lane axis.

    `operands` has the recurrence's own, and then what is computed from them beforehand.
    """

    operands: list[Any]
    lanes: tuple[int, ...]
    length: int
    reverse: bool
    arrays: list[Array]
    updates: dict[Element, Node]  # by the element of the initial state
    finals: dict[Element, Element]  # where states are stored in the end
    outputs: dict[Element, Node]
    lines: list[Kept]

    @property
    def body(self) -> list[Node]:
        """The updates, the outputs, and the index and the value of each write."""
        writes = [node for line in self.lines for write in line.writes for node in write]
        return [*self.updates.values(), *self.outputs.values(), *writes]

    @functools.cached_property
    def inputs(self) -> list[Element]:
        """Those that are read, apart from the states."""
        return [x for x in labels(self.body) if x is not ACTIVE and x not in self.updates]

    @property
    def streams(self) -> list[int]:
        """The arrays that are read or written at every step."""
        used = dict.fromkeys(element.array for element in [*self.inputs, *self.outputs])
        return [number for number in used if self.arrays[number].time_stride]

    def writes(self, values: Sequence[Any]) -> Iterator[tuple[Kept, Any, Any]]:
        """Each write's line, index and value, given the values of `body`."""
        rest = iter(values[len(self.updates) + len(self.outputs) :])
        return ((line, next(rest), next(rest)) for line in self.lines for _ in line.writes)

    def finished(self, results: Sequence[Any]) -> list[Any]:
        """With each line that became a ring turned back, so that it begins at its head."""
        found = list(results)
        for line in self.lines:
            x, size = found[line.final - len(self.operands)], self.arrays[line.final].item_size
            if turned := line.shift * self.length % size:
                rolled = jnp.roll(x.reshape(-1, size), turned, 1)
                found[line.final - len(self.operands)] = rolled.reshape(x.shape)
        return found


def scalarize_recurrence(
    recurrence: Recurrence, operands: Sequence[Any], backend: str
) -> ScalarRecurrence:
    if any(x.size == 0 for x in [*operands, *recurrence.results]):
        raise Unsupported("one of its values is an empty array")
    large = {i for i, x in enumerate(recurrence.updates) if x.aval.size > MOST_IN_REGISTERS}
    if any(recurrence.updates[i].aval.size > _LONGEST_LINE for i in large):
        raise Unsupported(f"a state has more than {_LONGEST_LINE} values")
    while large:
        try:
            step = _Step(recurrence, operands, backend, large)
        except Unsupported:
            break
        if (paying := step.paying()) == large:
            return step.finish()
        large = paying
    return _Step(recurrence, operands, backend, set()).finish()


class _Step:
    """One attempt, with the states numbered in `large` as lines."""

    def __init__(
        self, recurrence: Recurrence, operands: Sequence[Any], backend: str, large: set[int]
    ):
        self.recurrence, self.items = recurrence, recurrence.items(operands)
        self.operands, self.layouts = Operands(operands), dict(enumerate(recurrence.layouts))
        sizes = [self.items[i].size for i in large]
        plain = Scalarizer.for_backend(backend, MOST_NODES + 8 * sum(sizes))
        self.program, largest = plain.program, max([plain.largest_array, *(2 * n for n in sizes)])
        indexing = filter(graph.may_index, graph.steps_behind(recurrence.body))
        self.indexed = {value for step in indexing for value in step.inputs}
        self.lines = {i: self._line(i) for i in sorted(large)}
        self.scalarizer = plain.sharing(
            self._address, largest_array=largest, lines=tuple(self.lines.values())
        )
        arrays = self.scalarizer.arrays(recurrence.body, self._leaf)
        own = lambda x: x if isinstance(x, Line) else self.scalarizer.nodes(x)
        changes = {i: line.changed_to(own(arrays[i])) for i, line in self.lines.items()}
        self.changes = {i: line for i, line in changes.items() if line is not None}
        self.results = {
            (i, k): node
            for i, array in enumerate(arrays)
            if i not in large
            for k, node in enumerate(self.scalarizer.nodes(array).flat)
        }

    def paying(self) -> set[int]:
        writes = [node for line in self.changes.values() for pair in line.writes for node in pair]
        nodes = in_order([*self.results.values(), *writes])
        return {i for i, line in self.changes.items() if line.pays(nodes)}

    def finish(self) -> ScalarRecurrence:
        p, recurrence, domain = self.program, self.recurrence, self.recurrence.domain
        heads, turns, writes = [], {}, []
        for line in self.changes.values():
            head = p.constant(0, "int32")
            if line.shift:
                head = self._input(self.operands.added(jnp.zeros((), "int32")), 0)
                turns[head.params["label"]] = line.moved_back(head)
            heads.append((line, head))
            for index, value in line.writes:
                writes += [line.wrapped(line.moved_back(head), index), value]
        nodes = [*self.results.values(), *writes]
        body = iter(reading_memory(nodes, heads) if heads else nodes)

        first, updates, finals, outputs = len(self.operands), {}, {}, {}
        for (i, k), node in zip(self.results, body):
            if i < len(recurrence.updates):
                updates[Element(i, k)], finals[Element(i, k)] = node, Element(first + i, k)
            else:
                outputs[Element(first + i, k)] = node
        lines = [
            Kept(
                line.base.params["label"].array,
                first + i,
                line.shift,
                [(next(body), next(body)) for _ in line.writes],
            )
            for i, line in self.changes.items()
        ]
        lanes, arrays = _addressing(
            domain,
            [*self.operands, *recurrence.results],
            [*(self.layouts.get(i, ()) for i in range(first)), *recurrence.result_layouts],
        )
        return ScalarRecurrence(
            list(self.operands),
            lanes,
            domain.length,
            domain.reverse,
            arrays,
            updates | turns,
            finals,
            outputs,
            lines,
        )

    def _input(self, array: int, offset: int) -> Node:
        return self.program.input(Element(array, offset), self.operands[array].dtype)

    def _address(self, value: Value, element: int) -> Node:
        return self._input(self.operands.number(value), element)

    def _by_lane(self, array: Any, layout: Layout) -> Node:
        """The first element of a further operand."""
        self.layouts[number := self.operands.added(array)] = layout
        return self._input(number, 0)

    def _elements(self, operand: int) -> Nodes:
        item = self.items[operand]
        return from_list([self._input(operand, k) for k in range(item.size)], item.shape)

    def _line(self, state: int) -> Line:
        check_aval(self.items[state], math.inf)
        base = self._by_lane(self.operands[state], self.layouts[state])
        return Line.of(self.program, base, self._elements(state))

    def _leaf(self, value: Value) -> Any:
        if (i := value.label) in self.lines:
            return self.lines[i]
        item, layout, shared = self.items[i], self.layouts[i], self.scalarizer.shared
        is_table = i >= len(self.recurrence.updates) and (
            not layout or (value in self.indexed and item.size > MOST_UNROLLED)
        )
        check_aval(item, *[math.inf] * is_table)
        if not (is_table and shared):
            return self._elements(i)
        if not layout:
            return shared.array(value)
        table, starts = Table.for_each(self.operands[i], len(layout))
        return dataclasses.replace(table, start=self._by_lane(starts, layout))


def _addressing(
    domain: Domain, arrays: Sequence[Any], layouts: Sequence[Layout]
) -> tuple[tuple[int, ...], list[Array]]:
    """The sizes of as few lane axes as will do, and each array's strides along them."""
    strides = [
        {axis: math.prod(x.shape[dim + 1 :]) for dim, axis in enumerate(layout)}
        for x, layout in zip(arrays, layouts)
    ]
    sizes: list[int] = []
    columns: list[list[int]] = []
    for axis in domain.lane_axes:
        size, column = domain.shape[axis], [each.get(axis, 0) for each in strides]
        if size == 1:
            continue
        if columns and columns[-1] == [stride * size for stride in column]:
            sizes[-1], columns[-1] = sizes[-1] * size, column
        else:
            sizes.append(size)
            columns.append(column)
    return tuple(sizes or [1]), [
        Array(
            np.dtype(x.dtype),
            math.prod(x.shape[len(layout) :]),
            tuple(column[i] for column in columns) or (0,),
            strides[i].get(domain.axis, 0),
        )
        for i, (x, layout) in enumerate(zip(arrays, layouts))
    ]
