"""A masked branch or loop as one scalar program, with its lanes in one flat row."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.parts import code, types
from jaxstencil._compiler.scalar import control_flow
from jaxstencil._compiler.scalar.arrays import flatten, from_list
from jaxstencil._compiler.scalar.scalarize import Scalarizer, check_aval
from jaxstencil._compiler.scalar.shared import MOST_UNROLLED, Operands, Table
from jaxstencil._ir import jaxprs
from jaxstencil._ir.control.flow import Flow, Loop, Switch, count_loops
from jaxstencil._ir.control.lanes import Axes, Lanes
from jaxstencil._ir.control.varying import zeros
from jaxstencil._ir.graph import Value
from jaxstencil._ir.program import Node

# Past these, a lane's own arrays fill the vectors, and XLA runs them as fast and compiles sooner.
_LARGEST_STATE = 256
_LARGEST_ARRAY = 1024


@dataclasses.dataclass(frozen=True)
class Element:
    """The label of an input, or the place of an output. Lane `i` has it at `i * step + offset`."""

    array: int
    offset: int
    step: int


@dataclasses.dataclass(frozen=True)
class FlatFlow:
    count: int
    operands: list[Any]
    results: list[jax.ShapeDtypeStruct]
    outputs: list[Node]
    places: list[Element]


def lower_with(
    run: Callable[[FlatFlow], list[Any]],
    backend: str,
    arrays: Sequence[Any],
    flow: Flow,
    lanes: Lanes,
) -> list[Any]:
    """`run` computes the flat results."""
    _check(flow, lanes)
    results, avals = flow.results, [x for each in flow.jaxprs for x in each.in_avals]
    avals += [x.aval for eqn in jaxprs.equations(flow.jaxprs) for x in eqn.outvars]
    if not any(map(types.has_parts, avals)):
        return _on_plain_types(run, backend, arrays, flow, lanes)
    flow, lanes = code.of_flow(flow, lanes, arrays)
    parts = _on_plain_types(run, backend, types.all_split(arrays), flow, lanes)
    return types.all_joined(parts, results)


def _on_plain_types(
    run: Callable[[FlatFlow], list[Any]],
    backend: str,
    arrays: Sequence[Any],
    flow: Flow,
    lanes: Lanes,
) -> list[Any]:
    results = list(map(zeros, map(lanes.aval, flow.results, lanes.results)))
    wanted = [i for i, aval in enumerate(flow.results) if aval.size and i not in lanes.unread]
    if 0 in lanes.shape() or not wanted:
        return results
    operands = _Operands(backend, lanes)
    inputs = list(map(operands.of_one_lane, arrays, lanes.operands))
    outputs = control_flow.one_lane(operands.scalarizer, flow, *inputs)
    kept = [outputs[i] for i in wanted]
    flat = FlatFlow(
        math.prod(lanes.shape()),
        list(operands.arrays),
        [jax.ShapeDtypeStruct(lanes.shape() + x.shape, x.flat[0].dtype) for x in kept],
        flatten(kept),
        [Element(i, k, x.size) for i, x in enumerate(kept) for k in range(x.size)],
    )
    for i, x in zip(wanted, run(flat)):
        results[i] = lanes.summed(x, lanes.all, lanes.results[i])
    return results


class _Operands:
    """Gathers the arrays that the code reads."""

    def __init__(self, backend: str, lanes: Lanes):
        self.lanes, self.arrays = lanes, Operands()
        plain = Scalarizer.for_backend(backend)
        self.scalarizer = plain.sharing(self._address, largest_array=_LARGEST_ARRAY)

    def of_one_lane(self, x: Any, axes: Axes) -> Any:
        shape, shared = x.shape[len(axes) :], self.scalarizer.shared
        check_aval(x, math.inf)
        assert shared is not None
        whole, size = Value(jax.typeof(x), constant=x), math.prod(shape)
        if not axes:
            return shared.array(whole)
        if size > MOST_UNROLLED:
            table, starts = Table.for_each(x, len(axes))
            return dataclasses.replace(table, start=self.of_one_lane(starts, axes).item())
        labels = [Element(len(self.arrays), k, size) for k in range(size)]
        self.arrays.append(self.lanes.spread(x, axes))
        return from_list([self.scalarizer.program.input(label, x.dtype) for label in labels], shape)

    def _address(self, value: Value, element: int) -> Node:
        label = Element(self.arrays.number(value), element, 0)
        return self.scalarizer.program.input(label, value.aval.dtype)


def _check(flow: Flow, lanes: Lanes) -> None:
    if isinstance(flow, Switch) and not (lanes.axes and count_loops(flow.jaxprs)):
        raise Unsupported("it is a branch with no batch of loops in it")
    if flow.effects:
        raise Unsupported("it has effects or collectives")
    if isinstance(flow, Loop) and (size := sum(x.size for x in flow.state)) > _LARGEST_STATE:
        raise Unsupported(f"its state has {size} values, and the limit is {_LARGEST_STATE}")
