"""Sorts the values of a step by when they can be computed."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core

from jaxstencil._base import compat
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.pipeline import points
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Step, Value, as_graph
from jaxstencil._ir.kernel_view import kernel_of
from jaxstencil._ir.loop import Loop
from jaxstencil._ir.placement import backend_name

# On one block of the grid, these give their operand.
UNCHANGED = frozenset(
    "copy name optimization_barrier pvary reshard sharding_constraint stop_gradient".split()
)
_FEW_POINTS = 4096


class Role(enum.IntEnum):
    FIXED = 0  # once, before the loop
    BEFORE = 1  # for every step, before the grid's turn: clocks, wavelets
    GRID = 2
    AFTER = 3  # for every step, from readings of the grid: traces, energies


@dataclasses.dataclass(frozen=True)
class Feed:
    """An operand of the grid's part: `make(*values)`, of values that need nothing from the grid."""

    values: tuple[Value, ...]
    make: Callable[..., Any] = lambda array: array


def _without_custom_rules(outputs: Sequence[Value]) -> list[Value]:
    """Every derivative has been taken by now, so functions such as `relu` can be inlined."""

    def inlined(step: Step, inputs: Sequence[Value]) -> list[Value]:
        if step.name in ("custom_jvp_call", "custom_vjp_call"):
            called = compat.closed(step.eqn.params["call_jaxpr"])
            leaves, results = as_graph(called)
            return rebuilt(results, dict(zip(leaves, inputs)).__getitem__)
        return graph.copy_step(step, inputs)

    def rebuilt(values: Sequence[Value], leaf: Callable[[Value], Value]) -> list[Value]:
        return graph.evaluate(values, leaf, constant=lambda value: value, apply=inlined)

    return rebuilt(outputs, lambda value: value)


class Roles:
    """`roles[value]`, for a step whose stencils all allow one of `backends`, if any are given."""

    def __init__(self, jaxpr: core.ClosedJaxpr, loop: Loop, backends: Sequence[str] = ()):
        if jaxpr.effects:
            raise Unsupported("the step has effects, such as a print or a collective")
        self.inputs, outputs = as_graph(jaxpr)
        self.outputs = _without_custom_rules(outputs)
        self.values = graph.ancestors(self.outputs)
        self.consts, self.carry, self.xs = loop.inputs(self.inputs)
        self.following, self.ys = loop.outputs(self.outputs)
        self.shape = self._grid_shape(backends)
        self._roles = dict.fromkeys(self.consts, Role.FIXED)
        for value in (*self.carry, *self.xs):
            self._roles[value] = Role.GRID if value.aval.shape == self.shape else Role.BEFORE
        while True:
            self._roles.update((v, self._role(v)) for v in self.values if v.label is None)
            late = [
                old
                for old, new in zip(self.carry, self.following)
                if self[old] == Role.BEFORE and self[new] > Role.BEFORE
            ]
            if not late:
                break
            self._roles.update(dict.fromkeys(late, Role.AFTER))

    def __getitem__(self, value: Value) -> Role:
        return self._roles[value]

    def readings(self) -> list[Value]:
        """What is taken from the grid at each step: whole fields that are outputs, or less."""
        return [value for value in self.values if self._is_reading(value)]

    def check_points(self, step: Step, values: Value, indices: Sequence[Value]) -> None:
        """Decline unless `values` are read from, or written to, a few fixed cells."""
        if step.name == "scatter" and step.eqn.params["update_jaxpr"] is not None:
            raise Unsupported("the step changes points with `.at[...].apply`")
        most = max(_FEW_POINTS, math.prod(self.shape) // 8)
        if not (points.is_plain(step) and 0 < values.aval.size <= most):
            raise Unsupported(f"`{step.name}` touches much of a field. Write that as a stencil")
        if any(self[index] != Role.FIXED for index in indices):
            raise Unsupported(f"the indices of `{step.name}` change from step to step")

    def _is_reading(self, value: Value) -> bool:
        if self[value] != Role.AFTER:
            return self[value] == Role.GRID and value in self.ys
        step = value.step
        return step is not None and (
            getattr(kernel_of(step), "shape", None) == self.shape
            or any(self[x] == Role.GRID for x in step.inputs)
        )

    def _role(self, value: Value) -> Role:
        if value.step is None:
            return Role.FIXED
        latest = max((self[x] for x in value.step.inputs), default=Role.FIXED)
        if latest == Role.FIXED:
            return latest
        kernel = kernel_of(value.step)
        if kernel is not None and kernel.shape == self.shape:
            latest = max(latest, Role.GRID)
        if value.aval.shape == self.shape:
            return max(latest, Role.GRID)
        return Role.AFTER if latest == Role.GRID else latest

    def _grid_shape(self, backends: Sequence[str]) -> tuple[int, ...]:
        steps = [value.step for value in self.values if value.step and kernel_of(value.step)]
        if not steps:
            raise Unsupported("the step calls no stencil, outside any loop or branch of its own")
        asked = {backend_name(step.eqn.params["backend"]) for step in steps}
        if backends and (others := asked - set(backends)):
            raise Unsupported(f"a stencil asks for backend={min(others)!r}")
        carried = {value.aval.shape for value in self.carry}
        shapes = {step.eqn.params["kernel"].shape for step in steps} & carried
        if len(shapes) != 1:
            raise Unsupported("the stencils and the fields of the state are not all of one shape")
        return shapes.pop()
