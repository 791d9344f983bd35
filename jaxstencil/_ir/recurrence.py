"""The representation of a recurrence.

Its domain is a box with one axis for time. The other axes number the lanes, which never meet. At
each time, one pure function maps a lane's state and inputs to its next state and its outputs.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxstencil._base.sizes import comparable
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Value

# The axis of the domain that each leading axis of an array follows. The array is the same along
# the domain's other axes. Its remaining axes belong to the item that one lane sees at one time.
Layout = tuple[int, ...]

# A state with more values than this stays in memory, if a step touches few of them.
MOST_IN_REGISTERS = 32


@dataclasses.dataclass(frozen=True)
class Domain:
    shape: tuple[int, ...]
    axis: int
    reverse: bool

    @property
    def length(self) -> int:
        return self.shape[self.axis]

    @property
    def axes(self) -> Layout:
        return tuple(range(len(self.shape)))

    @property
    def lane_axes(self) -> Layout:
        return tuple(axis for axis in self.axes if axis != self.axis)

    def sizes(self, layout: Layout) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in layout)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Recurrence:
    """What a recurrence computes, apart from how any back end schedules it.

    The inputs of `updates` and `outputs` are labelled by operand. The first operands are the
    initial states, one for each update. The results are the final states and then the outputs.
    `spent` names operands that nothing reads afterwards, whose memory an output may take over.
    """

    domain: Domain
    layouts: tuple[Layout, ...]
    updates: tuple[Value, ...]
    outputs: tuple[Value, ...]
    spent: tuple[int, ...] = ()

    @property
    def body(self) -> tuple[Value, ...]:
        return self.updates + self.outputs

    @property
    def result_layouts(self) -> list[Layout]:
        return [self.domain.lane_axes] * len(self.updates) + [self.domain.axes] * len(self.outputs)

    @functools.cached_property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(self.domain.sizes(layout) + value.aval.shape, value.aval.dtype)
            for layout, value in zip(self.result_layouts, self.body)
        ]

    def items(self, operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        """What one lane sees of each operand at one time."""
        return [
            jax.ShapeDtypeStruct(x.shape[len(layout) :], x.dtype)
            for x, layout in zip(operands, self.layouts, strict=True)
        ]

    def step(self, items: Sequence[Any]) -> list[Any]:
        """One lane's next states, followed by its outputs."""
        return graph.evaluate(self.body, lambda value: items[value.label])

    def __repr__(self) -> str:
        return (
            f"Recurrence(shape={self.domain.shape}, axis={self.domain.axis}, "
            f"reverse={self.domain.reverse}, states={len(self.updates)}, "
            f"outputs={len(self.outputs)})"
        )


def assemble(
    domain: Domain,
    layout_of: Callable[[Any], Layout],
    updates: Mapping[Any, Value],
    outputs: Sequence[Value],
    wanted: Iterable[Hashable],
    spent: Container[Hashable] = (),
) -> tuple[Recurrence, list[Any]]:
    """A recurrence for `outputs` and the `wanted` final states, and the labels of its operands.

    The graph's inputs may have any labels, and `updates` is keyed by those of the states. States
    and inputs that nothing needs are left out.
    """
    read = dict.fromkeys([*wanted, *(value.label for value in graph.inputs_of(outputs))])
    expanded: set[Hashable] = set()
    while pending := [label for label in read if label in updates and label not in expanded]:
        expanded.update(pending)
        inputs = graph.inputs_of(updates[label] for label in pending)
        read.update(dict.fromkeys(value.label for value in inputs))
    states = [label for label in updates if label in read]
    labels = states + [label for label in read if label not in updates]
    numbers = {label: number for number, label in enumerate(labels)}
    body = graph.relabel([*(updates[label] for label in states), *outputs], numbers.__getitem__)
    recurrence = Recurrence(
        domain,
        tuple(map(layout_of, labels)),
        tuple(body[: len(states)]),
        tuple(body[len(states) :]),
        tuple(numbers[label] for label in labels if label in spent),
    )
    return recurrence, labels


def lane_sharding(recurrence: Recurrence, avals: Sequence[Any]) -> Callable[[Layout], Any]:
    """The explicit sharding for each layout. Lanes are split as the largest operand has them."""
    names: dict[int, Any] = {}
    for aval, layout in sorted(
        zip(avals, recurrence.layouts), key=lambda pair: -comparable(pair[0].size)
    ):
        for axis, name in zip(layout, aval.sharding.spec):
            is_free = set(jax.tree.leaves(names)).isdisjoint(jax.tree.leaves(name))
            if name is not None and is_free and axis != recurrence.domain.axis:
                names.setdefault(axis, name)
    # An array that was made outside any mesh has an empty one.
    mesh = max((aval.sharding.mesh for aval in avals), key=lambda mesh: len(mesh.axis_names))
    return lambda layout: jax.NamedSharding(mesh, jax.P(*map(names.get, layout)))


def batch(recurrence: Recurrence, size: int, axis: int, dims: Sequence[int | None]) -> Recurrence:
    """Insert a lane axis in the domain at `axis`, which operand `i` follows on its `dims[i]`."""
    old = recurrence.domain
    moved = lambda other: other + (other >= axis)
    layouts = []
    for layout, dim in zip(recurrence.layouts, dims):
        axes = tuple(map(moved, layout))
        layouts.append(axes if dim is None else (*axes[:dim], axis, *axes[dim:]))
    domain = Domain((*old.shape[:axis], size, *old.shape[axis:]), moved(old.axis), old.reverse)
    return dataclasses.replace(recurrence, domain=domain, layouts=tuple(layouts))


def spread(x: Any, layout: Layout, domain: Domain, target: Layout) -> Any:
    """An array in `layout`, broadcast to the layout `target`, whose axes are in order."""
    item_axes = range(len(layout), x.ndim)
    order = sorted(range(len(layout)), key=layout.__getitem__)
    missing = [k for k, axis in enumerate(target) if axis not in layout]
    expanded = jnp.expand_dims(jnp.transpose(x, (*order, *item_axes)), missing)
    return jnp.broadcast_to(expanded, domain.sizes(target) + x.shape[len(layout) :])


def collect(x: Any, layout: Layout, target: Layout) -> Any:
    """The transpose of `spread`: sums an array in `layout` down to the layout `target`."""
    if summed := [k for k, axis in enumerate(layout) if axis not in target]:
        x = jnp.sum(x, summed, dtype=x.dtype)
    kept = [axis for axis in layout if axis in target]
    return jnp.transpose(x, (*map(kept.index, target), *range(len(target), x.ndim)))
