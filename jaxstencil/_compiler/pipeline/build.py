"""Turns the part of a step that works on the grid into a pipeline."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.pipeline import points
from jaxstencil._compiler.pipeline.fields import Fields
from jaxstencil._compiler.pipeline.roles import UNCHANGED, Feed, Role, Roles
from jaxstencil._compiler.scalar.arrays import from_list
from jaxstencil._compiler.scalar.scalarize import Scalarizer, check_aval
from jaxstencil._compiler.scalar.stencil import scalar_results
from jaxstencil._ir import graph, movement
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.kernel import Kernel, Point, Tap
from jaxstencil._ir.kernel_view import kernel_of
from jaxstencil._ir.pipeline import Field, Operand, Parameter, Pipeline, Points, Reading, Source
from jaxstencil._ir.program import Node

# These cost less to repeat at every step than a second copy of a coefficient costs to read.
_CHEAP = frozenset(["add", "sub", "mul", "neg", "square", "integer_pow", "convert_element_type"])


@dataclasses.dataclass(frozen=True)
class Plan:
    """`read[i]` is the value of the step that `pipeline.readings[i]` gives, at each step."""

    pipeline: Pipeline
    feeds: list[Feed]
    read: list[Value]


def plan(roles: Roles, backend: str) -> Plan:
    return _Builder(roles, backend).plan()


class _Builder:
    def __init__(self, roles: Roles, backend: str):
        self.roles, self.shape = roles, roles.shape
        self.scalarizer = Scalarizer.for_backend(backend)
        self.program = self.scalarizer.program
        self.fields = Fields(self.program, self.shape)
        self.feeds: dict[Feed, Operand] = {}
        self.nodes: dict[Value, Node] = {}
        self.stencils: dict[Step, list[Node]] = {}
        self.users = collections.Counter(roles.outputs)
        for step in {value.step for value in roles.values if value.step}:
            self.users.update(step.inputs)

    def plan(self) -> Plan:
        roles = self.roles
        pairs = [pair for pair in zip(roles.carry, roles.following) if roles[pair[0]] == Role.GRID]
        for value in roles.inputs:
            if roles[value] == Role.GRID:
                check_aval(_scalar(value))
        carried = [Field(old.aval.dtype) for old, _ in pairs]
        self.nodes.update((old, self.fields.at(field)) for (old, _), field in zip(pairs, carried))
        for value in roles.values:
            if roles[value] == Role.GRID:
                self.node(value)
        following = [self.node(new) for _, new in pairs]
        read = roles.readings()
        readings = list(map(self._reading, read))
        pipeline = self.fields.finish(carried, following, readings)
        return Plan(pipeline, list(self.feeds), read)

    def node(self, value: Value) -> Node:
        """The value at one cell of the grid, to whose shape it broadcasts."""
        if value not in self.nodes:
            self.nodes[value] = self._node(value)
        return self.nodes[value]

    def _node(self, value: Value) -> Node:
        step, role = value.step, self.roles[value]
        if role == Role.AFTER:
            raise Unsupported(f"a field depends on {_described(self._first_reading(value))}")
        if step is None or value.aval.shape != self.shape:
            return self._spread(value, range(value.aval.ndim))
        if step.name == "broadcast_in_dim" and self.roles[step.inputs[0]] < Role.GRID:
            return self._spread(step.inputs[0], step.eqn.params["broadcast_dimensions"])
        if role == Role.FIXED and not self._is_cheap(step):
            return self._spread(value, range(value.aval.ndim))
        if (kernel := kernel_of(step)) is not None:
            return self._stencil(step, kernel)[value.index]
        if step.name in UNCHANGED:
            return self.node(step.inputs[value.index])
        if step.name in points.WRITES:
            return self._write(step)
        if step.name not in movement.ELEMENTWISE:
            raise Unsupported(f"the step makes a field with {_described(value)}")
        return self._elementwise(step)

    def _is_cheap(self, step: Step) -> bool:
        fields = {x for x in step.inputs if x.aval.shape == self.shape}
        return step.name in _CHEAP and len(fields) <= 1 and step.eqn.params.get("y", 2) > 0

    def _elementwise(self, step: Step) -> Node:
        leaves = [Value(_scalar(x), label=self.node(x)) for x in step.inputs]
        (result,) = step.eqn.outvars
        eqn = step.eqn.replace(outvars=[type(result)(_scalar(result))])
        value = Value(_scalar(result), Step(eqn, tuple(leaves)))
        return self.scalarizer.graph([value], lambda leaf: from_list([leaf.label], ()))[0].item()

    def _spread(self, value: Value, axes: Sequence[int]) -> Node:
        """A value that is computed elsewhere, and whose axes are `axes` of the grid."""
        check_aval(_scalar(value))
        if value.aval.size == 1:
            return self._parameter(value, 0)
        long = tuple(axis for axis, size in zip(axes, value.aval.shape) if size > 1)
        if list(long) != sorted(long):
            raise Unsupported("the step transposes an array onto the grid")
        return self.fields.at(self.fields.loaded(self._operand(value), long, value.aval.dtype))

    def _parameter(self, value: Value, element: int) -> Node:
        if value.step is None and value.label is None:
            return self.program.constant(np.ravel(value.constant)[element], value.aval.dtype)
        return self.program.input(Parameter(self._operand(value), element), value.aval.dtype)

    def _operand(self, value: Value) -> Operand:
        if self.roles[value] == Role.AFTER:
            raise Unsupported(f"a field depends on {_described(self._first_reading(value))}")
        if self.roles[value] == Role.GRID and value not in self.roles.xs:
            raise Unsupported("a stencil takes a whole field as a parameter")
        return self._feed(Feed((value,)), timed=self.roles[value] != Role.FIXED)

    def _feed(self, feed: Feed, *, timed: bool) -> Operand:
        return self.feeds.setdefault(feed, Operand(len(self.feeds), timed))

    def _stencil(self, step: Step, kernel: Kernel) -> list[Node]:
        if step in self.stencils:
            return self.stencils[step]
        if kernel.shape != self.shape or any(value.aval.shape for value in kernel.body):
            raise Unsupported("a stencil changes the shape of its field")

        def read(point: Point, dtype: Any) -> Node:
            tap = point.read
            if any(span.stride != 1 for span in tap.spans):
                raise Unsupported("a stencil has a stride")
            if not isinstance(tap, Tap):
                return self.program.input(point, dtype)
            value = step.inputs[tap.operand]
            if not tap.spans:
                return self._parameter(value, point.element)
            axes = [span.axis for span in tap.spans]
            if value.aval.shape != tuple(self.shape[axis] for axis in axes):
                raise Unsupported(f"a stencil reads an array of shape {value.aval.shape}")
            node = self.node(value) if len(axes) == len(self.shape) else self._spread(value, axes)
            return self.fields.shifted(node, tap.spans, kernel.extensions[tap.operand])

        results = scalar_results(self.scalarizer, kernel, read)
        self.stencils[step] = [node for (node,) in results]
        return self.stencils[step]

    def _write(self, step: Step) -> Node:
        target, values, indices = points.parts_of_write(step)
        where = self._points(step, values, indices)
        source = Source(points.WRITES[step.name], where, self._operand(values))
        follows_write = target.step is not None and target.step.name in points.WRITES
        is_unseen = follows_write and self.roles[target] == Role.GRID and self.users[target] == 1
        return self.fields.written(self.node(target), source, in_place=is_unseen)

    def _points(self, step: Step, values: Value, indices: Sequence[Value]) -> Points:
        self.roles.check_points(step, values, indices)
        feed = Feed(tuple(indices), functools.partial(points.flat, step, self.shape))
        return Points(self._feed(feed, timed=False), values.aval.size)

    def _first_reading(self, value: Value) -> Value:
        readings = [x for x in self.roles.readings() if self.roles[x] == Role.AFTER]
        return next(x for x in [*graph.ancestors([value]), *readings] if x in readings)

    def _reading(self, value: Value) -> Reading:
        step, field_of = value.step, self.fields.readable
        if self.roles[value] == Role.GRID:
            return Reading("whole", field_of(self.node(value)))
        assert step is not None
        if step.name in points.READS:
            where = self._points(step, value, step.inputs[1:])
            return Reading("points", field_of(self.node(step.inputs[0])), where)
        if (kernel := kernel_of(step)) is not None:
            kept, summed = kernel.kept[value.index], self._stencil(step, kernel)[value.index]
        elif step.name == "reduce_sum":
            kept = tuple(a for a in range(len(self.shape)) if a not in step.eqn.params["axes"])
            summed = self.node(step.inputs[0])
        else:
            raise Unsupported(f"the step reads a field with {_described(value)}")
        if kept != tuple(range(len(kept))):
            raise Unsupported("the step sums a field along an axis and keeps a later one")
        return Reading("total", field_of(summed), kept=len(kept))


def _scalar(value: Any) -> Any:
    return jax.core.ShapedArray((), value.aval.dtype, value.aval.weak_type)


def _described(value: Value) -> str:
    return "the state" if value.step is None else f"`{value.step.eqn.primitive.name}`"
