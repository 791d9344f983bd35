"""Turns a function of small arrays into a scalar program.

An array becomes a NumPy array of nodes. This happens after differentiation, so custom derivative
rules have been used by now, and their calls can be inlined.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxstencil._base import compat
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.scalar.arrays import Nodes, elementwise, from_list
from jaxstencil._compiler.scalar.lines import Line, chosen
from jaxstencil._compiler.scalar.shared import MOST_UNROLLED, Shared, Table
from jaxstencil._ir import graph, movement, tables
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.program import ACTIVE, BOOL, MOST_NODES, Node, Program

_LARGEST_ARRAY = 16384
INLINED = ("custom_jvp_call", "custom_vjp_call")


@dataclasses.dataclass(frozen=True)
class Scalarizer:
    """`active` tells the lanes that reach this code, so that loops can end in the others."""

    program: Program
    backend: str
    active: Node
    shared: Shared | None = None
    largest_array: int = _LARGEST_ARRAY
    lines: tuple[Line, ...] = ()

    @classmethod
    def for_backend(cls, backend: str, most_nodes: int = MOST_NODES) -> Scalarizer:
        program = Program(most_nodes)
        return cls(program, backend, program.input(ACTIVE, BOOL))

    def sharing(self, address: Callable[[Value, int], Node], **changes: Any) -> Scalarizer:
        """One that can read shared arrays from memory, where `address(value, k)` says they are."""
        return dataclasses.replace(self, shared=Shared(self.program, address), **changes)

    def constants(self, value: Any, aval: Any) -> Nodes:
        check_aval(aval, self.largest_array)
        nodes = [self.program.constant(x, aval.dtype) for x in np.asarray(value).flat]
        return from_list(nodes, aval.shape)

    def nodes(self, array: Nodes | Table | Line) -> Nodes:
        if isinstance(array, Line):
            return array.unrolled()
        if not isinstance(array, Table):
            return array
        aval = jax.ShapeDtypeStruct(array.shape, array.whole.aval.dtype)
        if array.whole.is_concrete and array.start is None:
            return self.constants(array.whole.constant, aval)
        check_aval(aval, self.largest_array)
        assert self.shared is not None
        return self.shared.unrolled(array)

    def _constant(self, value: Value) -> Any:
        if self.shared is None:
            return self.constants(value.constant, value.aval)
        check_aval(value.aval, math.inf)
        if value.aval.size > MOST_UNROLLED:
            return Table(value, value.aval.shape)
        return self.shared.known_as(self.constants(value.constant, value.aval), value)

    def graph(
        self,
        outputs: Sequence[Value],
        leaf: Callable[[Value], Nodes],
        known: dict[Value, Any] | None = None,
    ) -> list[Nodes]:
        return list(map(self.nodes, self.arrays(outputs, leaf, known)))

    def arrays(
        self,
        outputs: Sequence[Value],
        leaf: Callable[[Value], Any],
        known: dict[Value, Any] | None = None,
    ) -> list[Any]:
        """As `graph`, but a table or a line stays one."""
        return graph.evaluate(outputs, leaf, known=known, constant=self._constant, apply=self.step)

    def jaxpr(self, jaxpr: core.ClosedJaxpr, arrays: Sequence[Nodes]) -> list[Nodes]:
        if jaxpr.effects:
            raise Unsupported("it has effects")
        _, outputs = graph.as_graph(jaxpr)
        return self.graph(outputs, lambda value: arrays[value.label])

    def function(self, fun: Callable[..., Any], *nodes: Node) -> Node:
        """Apply a JAX function of scalars."""
        jaxpr = _traced(fun, tuple(((), node.dtype) for node in nodes), ())
        return self.jaxpr(jaxpr, [from_list([node], ()) for node in nodes])[0].item()

    def only_where(self, condition: Node) -> Scalarizer:
        return dataclasses.replace(self, active=self.program.apply("and", self.active, condition))

    def step(self, step: Step, arrays: Sequence[Any]) -> Sequence[Any]:
        """An array may be a table or a line."""
        for aval in step.avals:
            check_aval(aval, math.inf)
        if step.name in movement.UNCHANGED:
            return arrays
        if step.name == "jaxstencil_guard":
            return arrays[1:]
        if self.shared is None or (values := self.shared.results(step, arrays)) is None:
            return self._in_lanes(step, arrays)
        if step.largest_size > MOST_UNROLLED and (not arrays or Table in map(type, arrays)):
            return list(map(self.shared.array, values))
        return list(map(self.shared.known_as, self._in_lanes(step, arrays), values))

    def _in_lanes(self, step: Step, arrays: Sequence[Any]) -> Sequence[Any]:
        name, params = step.name, step.eqn.params
        if arrays and isinstance(table := arrays[0], Table) and _keeps_order(step):
            return [dataclasses.replace(table, shape=step.avals[0].shape)]
        is_line = bool(arrays) and isinstance(arrays[0], Line)
        if is_line and _keeps_order(step):
            return [arrays[0].reshape(step.avals[0].shape)]
        if name == "select_n" and len(arrays) == 3 and isinstance(arrays[1], Line):
            test, *others = set(self.nodes(arrays[0]).flat)
            tests = [self.program.apply("not", test), test]
            if test.dtype == BOOL and not others and (line := chosen(arrays[1:], tests)):
                return [line]
        if name in INLINED:
            return self.jaxpr(compat.closed(params["call_jaxpr"]), arrays)
        if not graph.holds_code(step) or name.startswith("scatter"):
            kept = int(name in graph.LOOK_UPS or (is_line and graph.is_write(step)))
            arrays = [*arrays[:kept], *map(self.nodes, arrays[kept:])]
            for aval in step.avals[kept:]:
                check_aval(aval, self.largest_array)
        if movement.is_move(name):
            return movement.move(name, list(arrays), params)
        if name in tables.UNROLLED:
            results = tables.UNROLLED[name](self, step, *arrays, **params)
            return results if isinstance(results, list) else [results]
        if name in tables.OPS[self.backend]:
            return [self._elementwise(step, arrays)]
        types = tuple((x.aval.shape, x.aval.dtype) for x in step.inputs)
        if (
            decomposition := tables.DECOMPOSITIONS.get(name, tables.STAND_INS.get(name))
        ) is not None:
            jaxpr = _traced(decomposition, types, tuple(params.items()))
            _check_decomposition(step, jaxpr)
            return self.jaxpr(jaxpr, arrays)
        if (expansion := compat.expansion(step.eqn)) is not None:
            return self.jaxpr(_traced.__wrapped__(expansion, types, ()), arrays)
        raise Unsupported(tables.no_rule_for(step.eqn.primitive.name))

    def _elementwise(self, step: Step, arrays: Sequence[Nodes]) -> Nodes:
        (aval, *others), shapes = step.avals, [x.shape for x in arrays]
        if others or np.broadcast_shapes(*shapes) != aval.shape:
            raise Unsupported(f"`{step.eqn.primitive.name}` is not elementwise here")
        # JAX's parameters for its own arithmetic say nothing that the types do not.
        params = {} if step.name in movement.ELEMENTWISE else step.eqn.params
        if step.name in ("mul", "pow"):
            arrays = [elementwise(lambda x: self.program.convert(x, aval.dtype), x) for x in arrays]
        return elementwise(
            lambda *xs: self.program.apply(step.name, *xs, dtype=aval.dtype, **params), *arrays
        )


@functools.lru_cache(maxsize=256)
def _traced(fun: Callable[..., Any], types: Any, params: Any) -> core.ClosedJaxpr:
    avals = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in types]
    is_wide = any(np.dtype(dtype).itemsize == 8 for _, dtype in types)
    with jax.enable_x64(is_wide), jax.numpy_dtype_promotion("standard"):
        return compat.make_jaxpr(functools.partial(fun, **dict(params)), *avals)


def _check_decomposition(step: Step, jaxpr: core.ClosedJaxpr) -> None:
    got = [(aval.shape, aval.dtype.name) for aval in jaxpr.out_avals]
    expected = [(aval.shape, aval.dtype.name) for aval in step.avals]
    name = step.eqn.primitive.name
    if got != expected:
        raise TypeError(
            f"The decomposition of {name} returned {got}, where {expected} was expected."
        )
    if any(
        graph.contains(eqn, lambda e: e.primitive is step.eqn.primitive) for eqn in jaxpr.jaxpr.eqns
    ):
        raise TypeError(f"The decomposition of {name} uses {name}. Write it in other operations.")


def _keeps_order(step: Step) -> bool:
    return step.name == "squeeze" or (step.name == "reshape" and not step.eqn.params["dimensions"])


def check_aval(aval: Any, largest: float = _LARGEST_ARRAY) -> None:
    if getattr(aval, "dtype", None) not in Program.dtypes:
        raise Unsupported(f"it has no code for values of type {getattr(aval, 'dtype', aval)}")
    if aval.size > largest:
        raise Unsupported(
            f"it unrolls an array of shape {aval.shape}, and the limit is {largest} values"
        )
