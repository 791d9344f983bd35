"""A stencil kernel as a scalar program, and its interior, where no boundary has any effect."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._base import compat
from jaxstencil._compiler.scalar.as_sums import as_sums
from jaxstencil._compiler.scalar.loops import Looper
from jaxstencil._compiler.scalar.scalarize import INLINED, Scalarizer
from jaxstencil._compiler.scalar.shared import MOST_UNROLLED
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.kernel import (
    Kernel,
    Point,
    Position,
    Reader,
    Tap,
    Within,
    box_shape,
    interior_of,
    trace_body,
)
from jaxstencil._ir.program import BOOL, MOST_NODES, Node, Program, labels


@dataclasses.dataclass(frozen=True)
class ScalarKernel:
    """`writes` store every element of every result.

    `interior_writes` do the same at cells within the `interior` ranges, where every tap is inside
    its array and every `Within` is true. Loops read the `shared` arrays, which are numbered after
    the kernel's operands. The first is the table of their offsets.
    """

    program: Program
    writes: list[Node]
    interior: list[tuple[int, int]]
    interior_writes: list[Node]
    shared: list[Any]


def unrolled(scalarizer: Scalarizer, kernel: Kernel) -> tuple[list[list[Node]], dict[int, Value]]:
    """A node for each trailing element of each result, and the shared values by their numbers."""
    results: list[list[Node]] = [[] for _ in kernel.body]
    looper = Looper(scalarizer, kernel, MOST_NODES, MOST_NODES)
    for write in looper.writes():
        results[write.params["result"]].append(write.args[0])
    return results, {number: value for value, number in looper.shared.items()}


def scalarize_kernel(
    kernel: Kernel,
    operands: Sequence[Any],
    backend: str,
    most_unrolled: int = MOST_NODES,
    per_trip: int = 1,
) -> ScalarKernel:
    scalarizer = Scalarizer.for_backend(backend)
    program, kernel = scalarizer.program, _with_sums(opened(kernel))
    looper = Looper(scalarizer, kernel, most_unrolled, per_trip)
    writes = program.with_folds_joined(looper.writes())
    shared = []
    if looper.shared or looper.table.size:
        values = graph.evaluate(list(looper.shared), lambda value: operands[value.label.operand])
        shared = [jnp.asarray(x, value.aval.dtype) for x, value in zip(values, looper.shared)]
        shared.insert(0, jnp.asarray(looper.table if looper.table.size else [0], "int32"))
    points = points_of(writes)
    always = program.constant(True, BOOL)
    tests = {program.input(p, BOOL): always for p in points if isinstance(p.read, Within)}
    interior = interior_of(kernel.shape, [point.read for point in points], [*operands, *shared])
    return ScalarKernel(program, writes, interior, program.substitute(writes, tests), shared)


def opened(kernel: Kernel) -> Kernel:
    """So that terms can be followed through a call that has a derivative rule of its own."""
    if not any(step.name in INLINED for step in graph.steps_behind(kernel.body)):
        return kernel

    def copy(step: Step, inputs: Sequence[Value]) -> Sequence[Value]:
        if step.name not in INLINED:
            return graph.copy_step(step, inputs)
        arguments, results = graph.as_graph(compat.closed(step.eqn.params["call_jaxpr"]))
        given = dict(zip(arguments, inputs))
        return graph.evaluate(results, given.get, constant=lambda value: value, apply=copy)

    return _copied(kernel, copy)


def with_tables_whole(kernel: Kernel, operands: Sequence[Any]) -> Kernel:
    """A table for each entry of a batch is a part of one shared table."""
    indexing = filter(graph.may_index, graph.steps_behind(kernel.body))
    tables = {x for step in indexing for x in step.inputs if _is_table_by_cell(kernel, x, operands)}
    if not tables:
        return kernel

    def body(read: Reader) -> list[Any]:
        def leaf(value: Value) -> Any:
            if value not in tables:
                return read(value.label)
            starts = [read(Position((span,))) for span in value.label.spans]
            sizes = (1,) * len(starts) + value.aval.shape
            starts += [np.int32(0)] * value.aval.ndim
            whole = read(Tap((), value.label.operand))
            part = lax.dynamic_slice(whole, starts, sizes, allow_negative_indices=False)
            return part.reshape(value.aval.shape)

        return graph.evaluate(kernel.body, leaf)

    return dataclasses.replace(kernel, body=tuple(trace_body(operands, body)))


def _is_table_by_cell(kernel: Kernel, value: Value, operands: Sequence[Any]) -> bool:
    tap = value.label
    if not (isinstance(tap, Tap) and tap.spans and value.aval.size > MOST_UNROLLED):
        return False
    ends = zip(kernel.touched(tap.operand), operands[tap.operand].shape)
    is_inside = all(low >= 0 and high < size for (low, high), size in ends)
    return is_inside and kernel.taps[tap.operand] == (tap,) and not box_shape(tap)


def _with_sums(kernel: Kernel) -> Kernel:
    def copy(step: Step, inputs: Sequence[Value]) -> Sequence[Value]:
        if (summed := as_sums(step)) is None:
            return graph.copy_step(step, inputs)
        with jax.numpy_dtype_promotion("standard"):
            return graph.from_jaxpr(compat.make_jaxpr(summed, *(x.aval for x in inputs)), inputs)

    return _copied(kernel, copy) if any(map(as_sums, graph.steps_behind(kernel.body))) else kernel


def _copied(kernel: Kernel, copy: Callable[[Step, Sequence[Value]], Sequence[Value]]) -> Kernel:
    body = graph.evaluate(kernel.body, lambda x: x, constant=lambda x: x, apply=copy)
    return dataclasses.replace(kernel, body=tuple(body))


def points_of(nodes: Iterable[Node]) -> list[Point]:
    return [label for label in labels(nodes) if isinstance(label, Point)]
