"""Which values of a step its adjoint is given, so that it need not have the whole state.

They must cut every path from the state to the adjoint, and the cut with the fewest bytes is taken.
For a wave's velocity that is the Laplacian, and for elastic moduli three fields out of nine.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from jaxstencil._base.sizes import any_symbolic
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Value
from jaxstencil._ir.program import Program

# The largest array's capacity, and more than all arrays have together.
_SCALE, _UNLIMITED = 1 << 10, 1 << 29


def residuals(
    outputs: Sequence[Value], state: Iterable[Value], cotangents: Iterable[Value]
) -> list[Value]:
    """`state` and `cotangents` are inputs behind the adjoint's `outputs`."""
    of_state, backward = (
        graph.depending_on(outputs, {x.label for x in inputs}.__contains__)
        for inputs in (state, cotangents)
    )
    forward = [x for x in graph.ancestors(outputs) if x in of_state and x not in backward]
    given = [x for x in forward if x.label is not None]
    if not given or any_symbolic(x.aval.size for x in given):
        return given
    used = {*outputs, *(x for value in backward if value.step for x in value.step.inputs)}
    # Arrays of other shapes might keep the loop that saves them from being fused. And a rule may
    # have cast a value to automatic mesh axes, which a loop on explicit ones cannot stack.
    form = lambda x: (x.aval.shape, x.aval.sharding.mesh.auto_axes)
    forms, largest = set(map(form, given)), max(1, *(size_in_bytes([x]) for x in given))

    def capacity(value: Value) -> int:
        is_plain = getattr(value.aval, "dtype", None) in Program.dtypes
        if value.label is None and not (is_plain and form(value) in forms):
            return _UNLIMITED
        return 1 + _SCALE * size_in_bytes([value]) // largest

    # The flow runs from the adjoint, at node 0, to the state, at 1. A value is an edge on the way.
    entry = {value: 2 * k for k, value in enumerate(forward, 1)}
    edges = {(0, entry[value]): _UNLIMITED for value in forward if value in used}
    for value, node in entry.items():
        edges[node, node + 1] = capacity(value)
        onward = [entry[x] for x in value.step.inputs if x in entry] if value.step else [1]
        edges |= {(node + 1, other): _UNLIMITED for other in onward}
    near = _near_side_of_least_cut(edges, 2 * len(forward) + 2)
    return [value for value, node in entry.items() if node in near and node + 1 not in near]


def size_in_bytes(values: Iterable[Value]) -> int:
    return sum(math.prod(x.aval.shape) * x.aval.dtype.itemsize for x in values)


def _near_side_of_least_cut(edges: dict[tuple[int, int], int], nodes: int) -> set[int]:
    """Of equal cuts, the nearest to node 0, which leaves the least to compute again."""
    from scipy.sparse import csgraph, csr_array  # It takes long to import.

    ends = np.array(list(edges), np.int32).T
    capacities = csr_array((np.array(list(edges.values()), np.int32), ends), shape=(nodes, nodes))
    has_room = capacities - csgraph.maximum_flow(capacities, 0, 1).flow > 0
    return set(csgraph.breadth_first_order(has_room, 0, return_predecessors=False).tolist())
