"""The step of a recurrence as a scalar program, and where its values lie in memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.scalar.arrays import from_list
from jaxstencil._compiler.scalar.scalarize import Scalarizer, check_aval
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
    """Input nodes are labelled by `Element`. There is at least one lane axis."""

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
    scalarizer, items = Scalarizer.for_backend(backend), recurrence.items(operands)
    if any(x.size == 0 for x in [*operands, *recurrence.results]):
        raise Unsupported("one of its values is an empty array")
    for item in items:
        check_aval(item)
    nodes = [
        from_list(
            [scalarizer.program.input(Element(i, k), item.dtype) for k in range(item.size)],
            item.shape,
        )
        for i, item in enumerate(items)
    ]
    body = scalarizer.graph(recurrence.body, lambda value: nodes[value.label])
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
        [*recurrence.layouts, *recurrence.result_layouts],
    )
    return ScalarRecurrence(
        lanes, domain.length, domain.reverse, arrays, updates, finals, outputs, inputs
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
