"""A sweep's kernel as a scalar program, with every window unrolled."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.scalar.stencil import points_of, scalarize_kernel
from jaxstencil._ir.kernel import Tap, Within, interior_of
from jaxstencil._ir.program import ACTIVE, BOOL, MOST_NODES, Node, Place, in_order
from jaxstencil._ir.sweep import Sweep

# The label of the input that tells whether a lane's cell is in the domain.
PRESENT = "present"


@dataclasses.dataclass(frozen=True)
class ScalarSweep:
    """Inputs are labelled by `Point`, or `PRESENT`. `places` has the result and the element that
    each of `values` is. `interior_values` are the same within the `interior` ranges.

    `operands` are numbered as taps number them: the arrays, the types of the results that are
    read, and then what is computed from shared arrays beforehand.
    """

    operands: list[Any]
    places: list[tuple[int, int]]
    values: list[Node]
    interior: list[tuple[int, int]]
    interior_values: list[Node]

    @property
    def taps(self) -> list[tuple[Tap, int]]:
        """Each with the element that it reads."""
        return [(x.read, x.element) for x in points_of(self.values) if isinstance(x.read, Tap)]


def scalarize_sweep(sweep: Sweep, arrays: Sequence[Any], backend: str) -> ScalarSweep:
    operands = sweep.operands(arrays)
    scalar = scalarize_kernel(sweep.kernel, operands, backend, MOST_NODES, MOST_NODES)
    program, nodes = scalar.program, in_order(scalar.writes)
    if any(node.op == "fold" for node in nodes):
        raise Unsupported("it loops over a large array at each cell")
    known = {program.input(ACTIVE, BOOL): program.input(PRESENT, BOOL)}
    for node in nodes:
        if node.op == "input" and isinstance(place := node.params["label"], Place):
            known[node] = program.constant(place.first, node.dtype)
    values, interior_values = (
        program.substitute([write.args[0] for write in writes], known)
        for writes in (scalar.writes, scalar.interior_writes)
    )
    tests = [point.read for point in points_of(values) if isinstance(point.read, Within)]
    return ScalarSweep(
        [*operands, *scalar.shared],
        [(write.params["result"], write.params["label"].first) for write in scalar.writes],
        values,
        interior_of(sweep.kernel.shape, tests, ()),
        interior_values,
    )
