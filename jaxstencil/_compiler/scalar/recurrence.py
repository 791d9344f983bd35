"""The step of a recurrence as a scalar program, and where its values lie in memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.scalar.arrays import from_list
from jaxstencil._compiler.scalar.scalarize import Scalarizer, check_aval
from jaxstencil._compiler.scalar.shared import MOST_UNROLLED, Table
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Value
from jaxstencil._ir.program import ACTIVE, Node, labels
from jaxstencil._ir.recurrence import Domain, Layout, Recurrence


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
class ScalarRecurrence:
    """Input nodes are labelled by `Element`. There is at least one lane axis.

    `operands` has the recurrence's own, and then what is computed from shared ones beforehand.
    """

    operands: list[Any]
    lanes: tuple[int, ...]
    length: int
    reverse: bool
    arrays: list[Array]
    updates: dict[Element, Node]  # by the element of the initial state
    finals: dict[Element, Element]  # where each state is stored in the end
    outputs: dict[Element, Node]
    inputs: list[Element]  # those that are read, apart from the states

    @property
    def body(self) -> list[Node]:
        return [*self.updates.values(), *self.outputs.values()]

    @property
    def streams(self) -> list[int]:
        """The arrays that are read or written at every step."""
        used = dict.fromkeys(element.array for element in [*self.inputs, *self.outputs])
        return [number for number in used if self.arrays[number].time_stride]


def scalarize_recurrence(
    recurrence: Recurrence, operands: Sequence[Any], backend: str
) -> ScalarRecurrence:
    items, operands, layouts = recurrence.items(operands), list(operands), list(recurrence.layouts)
    if any(x.size == 0 for x in [*operands, *recurrence.results]):
        raise Unsupported("one of its values is an empty array")
    numbers: dict[Value, int] = {}

    indexing = filter(graph.may_index, graph.steps_behind(recurrence.body))
    indexed = {value for step in indexing for value in step.inputs}

    def added(array: Any, layout: Layout) -> int:
        operands.append(array)
        layouts.append(layout)
        return len(operands) - 1

    def address(value: Value, element: int) -> Node:
        if value.label is None and value not in numbers:
            (array,) = graph.evaluate([value], lambda leaf: operands[leaf.label])
            numbers[value] = added(jnp.asarray(array, value.aval.dtype), ())
        return scalarizer.program.input(
            Element(numbers.get(value, value.label), element), value.aval.dtype
        )

    def leaf(value: Value) -> Any:
        item, layout, array = items[value.label], layouts[value.label], operands[value.label]
        is_table = value.label >= len(recurrence.updates) and (
            not layout or (value in indexed and item.size > MOST_UNROLLED)
        )
        check_aval(item, *[math.inf] * is_table)
        if not (is_table and scalarizer.shared):
            return from_list([address(value, k) for k in range(item.size)], item.shape)
        if not layout:
            return scalarizer.shared.array(value)
        table, starts = Table.for_each(array, len(layout))
        start = scalarizer.program.input(Element(added(starts, layout), 0), starts.dtype)
        return dataclasses.replace(table, start=start)

    scalarizer = Scalarizer.for_backend(backend).sharing(address)
    body = scalarizer.graph(recurrence.body, leaf)
    updates, finals, outputs = {}, {}, {}
    for i, result in enumerate(body):
        for k, node in enumerate(result.flat):
            if i < len(recurrence.updates):
                updates[Element(i, k)], finals[Element(i, k)] = node, Element(len(operands) + i, k)
            else:
                outputs[Element(len(operands) + i, k)] = node
    read = labels([*updates.values(), *outputs.values()])
    inputs = [label for label in read if label is not ACTIVE and label not in updates]
    domain = recurrence.domain
    lanes, arrays = _addressing(
        domain,
        [*operands, *recurrence.results],
        [*layouts, *recurrence.result_layouts],
    )
    return ScalarRecurrence(
        operands, lanes, domain.length, domain.reverse, arrays, updates, finals, outputs, inputs
    )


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
