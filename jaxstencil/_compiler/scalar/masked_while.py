"""A masked branch or loop as one scalar program, with its lanes in one flat row."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.scalar import control_flow
from jaxstencil._compiler.scalar.arrays import Nodes, elementwise, from_list
from jaxstencil._compiler.scalar.complex_numbers import (
    ComplexProgram,
    ComplexScalarizer,
    is_complex,
    parts,
)
from jaxstencil._compiler.scalar.scalarize import check_aval
from jaxstencil._ir import jaxprs
from jaxstencil._ir.control.flow import Flow, Loop, Switch
from jaxstencil._ir.control.lanes import Lanes
from jaxstencil._ir.control.varying import zeros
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
    """A complex array is two arrays here, of its real and its imaginary parts."""

    count: int
    operands: list[Any] = dataclasses.field(default_factory=list)
    results: list[jax.ShapeDtypeStruct] = dataclasses.field(default_factory=list)
    outputs: list[Node] = dataclasses.field(default_factory=list)
    places: list[Element] = dataclasses.field(default_factory=list)

    def read(self, program: ComplexProgram, x: Any, lane_dims: int) -> Nodes:
        """Add an operand, and give one lane's part of it."""
        if is_complex(x):
            halves = [self.read(program, half, lane_dims) for half in (x.real, x.imag)]
            return elementwise(program.pair, *halves)
        check_aval(jax.core.ShapedArray((), x.dtype))
        size = math.prod(shape := x.shape[lane_dims:])
        labels = [Element(len(self.operands), k, size if lane_dims else 0) for k in range(size)]
        self.operands.append(x)
        return from_list([program.input(label, x.dtype) for label in labels], shape)

    def write(self, nodes: Nodes, lane_shape: tuple[int, ...]) -> None:
        """Add a result, given one lane's part of it."""
        for half in zip(*(parts([node]) for node in nodes.flat)):
            self.outputs.extend(half)
            self.places.extend(Element(len(self.results), k, len(half)) for k in range(len(half)))
            self.results.append(jax.ShapeDtypeStruct(lane_shape + nodes.shape, half[0].dtype))


def lower_with(
    run: Callable[[FlatFlow], list[Any]],
    backend: str,
    arrays: Sequence[Any],
    flow: Flow,
    lanes: Lanes,
) -> list[Any]:
    """`run` computes the flat results."""
    _check(flow, lanes)
    results = list(map(zeros, map(lanes.aval, flow.results, lanes.results)))
    wanted = [i for i, aval in enumerate(flow.results) if aval.size and i not in lanes.unread]
    if 0 in lanes.shape() or not wanted:
        return results
    s, flat = ComplexScalarizer.for_backend(backend), FlatFlow(math.prod(lanes.shape()))
    inputs = [
        flat.read(s.program, lanes.spread(x, axes) if axes else x, len(lanes.axes) if axes else 0)
        for x, axes in zip(arrays, lanes.operands)
    ]
    outputs = control_flow.one_lane(s, flow, *inputs)
    for i in wanted:
        flat.write(outputs[i], lanes.shape())
    computed = iter(run(flat))
    for i in wanted:
        x = next(computed)
        x = lax.complex(x, next(computed)) if is_complex(flow.results[i]) else x
        results[i] = lanes.summed(x, lanes.all, lanes.results[i])
    return results


def _check(flow: Flow, lanes: Lanes) -> None:
    if isinstance(flow, Switch):
        names = {eqn.primitive.name for eqn in jaxprs.equations(flow.jaxprs)}
        if not lanes.axes or "masked_while" not in names:
            raise Unsupported("it is a branch with no batch of loops in it")
    if flow.effects:
        raise Unsupported("it has effects or collectives")
    if isinstance(flow, Loop) and (size := sum(x.size for x in flow.state)) > _LARGEST_STATE:
        raise Unsupported(f"its state has {size} values, and the limit is {_LARGEST_STATE}")
    avals = [aval for jaxpr in flow.jaxprs for aval in jaxpr.in_avals]
    avals += [var.aval for eqn in jaxprs.equations(flow.jaxprs) for var in eqn.outvars]
    for aval in avals:
        if math.prod(getattr(aval, "shape", ())) > _LARGEST_ARRAY:
            raise Unsupported(
                f"each lane uses an array of shape {aval.shape}, and the limit is "
                f"{_LARGEST_ARRAY} values"
            )
