"""The part of a time step that works on the grid, as a function of one block of it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.pipeline import points
from jaxstencil._compiler.pipeline.fields import Feed
from jaxstencil._compiler.pipeline.opened import opened
from jaxstencil._compiler.pipeline.roles import Role, Roles
from jaxstencil._ir import graph, movement
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.kernel import Kernel
from jaxstencil._ir.kernel_view import kernel_of
from jaxstencil._ir.loop import Loop
from jaxstencil._ir.placement import backend_name
from jaxstencil._transforms import blocks
from jaxstencil._transforms.blocks import Block
from jaxstencil.lowering.sharded.seams import Axes


class ByShape(Roles):
    """Where every field has the shape of the stencils, which is what lets a block stand for it."""

    def __init__(self, jaxpr: core.ClosedJaxpr, loop: Loop):
        if jaxpr.effects:
            raise Unsupported("the step has effects, such as a print or a collective")
        inputs, outputs = opened(jaxpr)
        shapes = {kernel.shape for kernel in map(kernel_of, graph.steps_behind(outputs)) if kernel}
        shapes &= {value.aval.shape for value in loop.inputs(inputs)[1]}
        if len(shapes) != 1:
            raise Unsupported("the stencils and the fields of the state are not all of one shape")
        (shape,) = shapes
        super().__init__(inputs, outputs, loop, shape, [x for x in inputs if x.aval.shape == shape])

    def role(self, value: Value) -> Role:
        if (latest := super().role(value)) == Role.FIXED:
            return latest
        if self._is_stencil(value):
            latest = max(latest, Role.GRID)
        if value.aval.shape == self.shape:
            return max(latest, Role.GRID)
        return Role.AFTER if latest == Role.GRID else latest

    def readings(self) -> list[Value]:
        """What is taken from the grid at each step: whole fields that are outputs, or less."""
        return [value for value in self.values if self._is_reading(value)]

    def _is_reading(self, value: Value) -> bool:
        if self[value] != Role.AFTER:
            return self[value] == Role.GRID and value in self.ys
        inputs = value.step.inputs if value.step else ()
        return self._is_stencil(value) or any(self[x] == Role.GRID for x in inputs)

    def _is_stencil(self, value: Value) -> bool:
        return getattr(kernel_of(value.step), "shape", None) == self.shape


@dataclasses.dataclass(frozen=True)
class Input:
    """An array from off the grid. If `timed`, it has a row for each step before its `axes`."""

    feed: Feed
    axes: Axes
    timed: bool


@dataclasses.dataclass(frozen=True)
class _Scope:
    block: Block
    shape: tuple[int, ...]
    known: dict[Any, Any]


Rule = Callable[[_Scope], Any]


class LocalStep:
    """`read[i]` is taken from the grid at each step, and follows its axes `read_axes[i]`."""

    def __init__(self, roles: ByShape, apply_kernel: Callable[..., list[Any]]):
        self._apply_kernel = apply_kernel
        self._roles, self._every_axis = roles, tuple(range(len(roles.shape)))
        self.inputs: dict[Input, None] = {}
        pairs = [pair for pair in zip(roles.carry, roles.following) if roles[pair[0]] == Role.GRID]
        self.carry = [old for old, _ in pairs]
        self._rules = {
            value: self._rule(value)
            for value in roles.values
            if roles[value] == Role.GRID and value.step is not None
        }
        self._following = [self._operand(new, self._every_axis) for _, new in pairs]
        self.read = roles.readings()
        readings = list(map(self._reading, self.read))
        self._readings, self.read_axes = [x for x, _ in readings], [axes for _, axes in readings]

    def __call__(
        self, block: Block, carry: Sequence[Any], inputs: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        known = dict(zip([*self.carry, *self.inputs], [*carry, *inputs], strict=True))
        scope = _Scope(block, carry[0].shape, known)
        for value, rule in self._rules.items():
            known[value] = rule(scope)
        return [rule(scope) for rule in self._following], [rule(scope) for rule in self._readings]

    def _operand(self, value: Value, axes: Sequence[int]) -> Rule:
        """`value` on the block, where its leading axes are those `axes` of the grid."""
        role, step = self._roles[value], value.step
        if role == Role.AFTER:
            raise Unsupported("a field depends on a sum or on points of a field")
        if role == Role.GRID and value not in self._roles.xs:
            if tuple(axes) != self._every_axis:
                raise Unsupported("a stencil takes a whole field as a parameter")
            return lambda scope: scope.known[value]
        if step is None and value.label is None and not value.aval.shape:
            return lambda scope: jnp.asarray(value.constant, value.aval.dtype)
        is_field = value.aval.shape == self._roles.shape and tuple(axes) == self._every_axis
        if is_field and step and step.name == "broadcast_in_dim":
            return self._rule(value)
        followed = (axis if size > 1 else None for axis, size in zip(axes, value.aval.shape))
        return self._input(Feed((value,)), tuple(followed), timed=role != Role.FIXED)

    def _input(self, feed: Feed, axes: Axes, *, timed: bool) -> Rule:
        self.inputs[key := Input(feed, axes, timed)] = None
        return lambda scope: scope.known[key]

    def _rule(self, value: Value) -> Rule:
        step = value.step
        assert step is not None
        if (kernel := kernel_of(step)) is not None:
            return self._stencil(step, kernel, value.index)
        if step.name in movement.UNCHANGED:
            return self._operand(step.inputs[value.index], self._every_axis)
        if step.name == "broadcast_in_dim":
            axes = step.eqn.params["broadcast_dimensions"]
            small = self._operand(step.inputs[0], axes)
            return lambda scope: lax.broadcast_in_dim(small(scope), scope.shape, axes)
        if step.name in points.WRITES:
            return self._write(step)
        if step.name not in movement.ELEMENTWISE:
            raise Unsupported(f"the step makes a field with `{step.eqn.primitive.name}`")
        operands = [self._operand(x, self._every_axis[: x.aval.ndim]) for x in step.inputs]
        return lambda scope: graph.bind_step(step, [x(scope) for x in operands])[0]

    def _stencil(self, step: Step, kernel: Kernel, result: int) -> Rule:
        if kernel.shape != self._roles.shape:
            raise Unsupported("a stencil changes the shape of its field")
        operands = list(map(self._operand, step.inputs, kernel.operand_axes))
        backend = backend_name(step.eqn.params["backend"])

        def rule(scope: _Scope) -> Any:
            if step not in scope.known:
                local = blocks.on_block(kernel, [x(scope) for x in operands], scope.block)
                scope.known[step] = self._apply_kernel(*local, backend=backend)
            return scope.known[step][result]

        return rule

    def _write(self, step: Step) -> Rule:
        target, written, indices = points.parts_of_write(step)
        field, values = self._operand(target, self._every_axis), self._operand(written, ())
        where, op = self._points(step, written, indices, owned_only=False), points.WRITES[step.name]

        def rule(scope: _Scope) -> Any:
            at = jnp.broadcast_to(field(scope), scope.shape).at[where(scope)]
            return getattr(at, "subtract" if op == "sub" else op)(
                values(scope).ravel(), mode="drop"
            )

        return rule

    def _points(
        self, step: Step, values: Value, indices: Sequence[Value], owned_only: bool
    ) -> Rule:
        """Indices into the block, which are out of range for the points that are not in it."""
        points.check(self._roles, step, values, indices)
        shape = self._roles.shape
        cells = self._input(
            Feed(tuple(indices), functools.partial(points.flat, step)), (), timed=False
        )

        def rule(scope: _Scope) -> tuple[Any, ...]:
            flat = cells(scope)
            index = [flat // math.prod(shape[a + 1 :]) % size for a, size in enumerate(shape)]
            is_here = flat >= 0
            for axis, extent in scope.block.items():
                index[axis] = (index[axis] - extent.start.astype(flat.dtype)) % shape[axis]
                is_here &= extent.is_owned(index[axis]) if owned_only else True
            return (jnp.where(is_here, index[0], scope.shape[0]), *index[1:])

        return rule

    def _reading(self, value: Value) -> tuple[Rule, Axes]:
        step = value.step
        if self._roles[value] == Role.GRID:
            return self._operand(value, self._every_axis), self._every_axis
        assert step is not None
        if (kernel := kernel_of(step)) is not None:
            return self._stencil(step, kernel, value.index), kernel.kept[value.index]
        if step.name not in (*points.READS, "reduce_sum"):
            raise Unsupported(f"the step reads a field with `{step.eqn.primitive.name}`")
        field = self._operand(step.inputs[0], self._every_axis)
        if step.name in points.READS:
            where = self._points(step, value, step.inputs[1:], owned_only=True)
            zero = value.aval.dtype.type(0).item()
            return lambda scope: field(scope).at[where(scope)].get(mode="fill", fill_value=zero), ()
        summed = step.eqn.params["axes"]

        def total(scope: _Scope) -> Any:
            terms = field(scope)
            for axis in scope.block.keys() & summed:
                is_owned = scope.block[axis].is_owned(
                    jnp.arange(scope.shape[axis], dtype=jnp.int32)
                )
                is_owned = lax.broadcast_in_dim(is_owned, scope.shape, [axis])
                terms = lax.select(is_owned, terms, jnp.zeros_like(terms))
            return lax.reduce_sum(terms, summed)

        return total, tuple(axis for axis in self._every_axis if axis not in summed)
