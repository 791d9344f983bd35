"""A stencil kernel as a scalar program, and its interior, where no boundary has any effect."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxstencil._compiler.scalar.arrays import Nodes, from_list
from jaxstencil._compiler.scalar.scalarize import Scalarizer, check_aval
from jaxstencil._ir.graph import Value
from jaxstencil._ir.kernel import Kernel, Point, Span, Within, interior_of, with_spans
from jaxstencil._ir.program import ACTIVE, BOOL, Node, labels


@dataclasses.dataclass(frozen=True)
class ScalarKernel:
    """`results[i]` has a node for each trailing element of result `i`.

    `interior_results` are the same at cells within the `interior` ranges, where every tap is inside
    its array and every `Within` is true.
    """

    scalarizer: Scalarizer
    results: list[list[Node]]
    interior: list[tuple[int, int]]
    interior_results: list[list[Node]]


def scalar_results(
    scalarizer: Scalarizer, kernel: Kernel, node_at: Callable[[Point, Any], Node]
) -> list[list[Node]]:
    """A node for each trailing element of each result. `node_at(point, dtype)` gives the inputs."""

    def leaf(value: Value) -> Nodes:
        check_aval(value.aval)
        read, spans = value.label, value.label.spans
        box = [len(span.offsets) for span in spans]
        nodes = []
        for index in np.ndindex(*box):
            point = [Span(s.axis, s.offsets[k], stride=s.stride) for s, k in zip(spans, index)]
            for element in range(value.aval.size // int(np.prod(box))):
                nodes.append(node_at(Point(with_spans(read, point), element), value.aval.dtype))
        return from_list(nodes, value.aval.shape)

    return [list(array.flat) for array in scalarizer.graph(kernel.body, leaf)]


def scalarize_kernel(kernel: Kernel, operands: Sequence[Any], backend: str) -> ScalarKernel:
    scalarizer = Scalarizer.for_backend(backend)
    program = scalarizer.program
    results = scalar_results(scalarizer, kernel, program.input)
    every = [node for result in results for node in result]
    points = points_of(every)
    always = program.constant(True, BOOL)
    tests = {program.input(p, BOOL): always for p in points if isinstance(p.read, Within)}
    inside = iter(program.substitute(every, tests))
    interior_results = [[next(inside) for _ in result] for result in results]
    interior = interior_of(kernel.shape, [point.read for point in points], operands)
    return ScalarKernel(scalarizer, results, interior, interior_results)


def points_of(nodes: Iterable[Node]) -> list[Point]:
    return [label for label in labels(nodes) if label is not ACTIVE]
