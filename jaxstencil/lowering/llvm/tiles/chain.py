"""The passes as scalar programs, with their integers as narrow as they can be."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxstencil._compiler.scalar.narrow import Narrower, Range
from jaxstencil._compiler.scalar.stencil import ScalarKernel, points_of, scalarize_kernel
from jaxstencil._compiler.windows.passes import Pass
from jaxstencil._ir.kernel import Kernel, Point, Tap
from jaxstencil._ir.program import Node, in_order
from jaxstencil.lowering.llvm.emit import check_size

_MOST_UNROLLED = 64
_PER_TRIP = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """`operands` and `results` are numbers of the chain's arrays."""

    kernel: Kernel
    scalar: ScalarKernel
    operands: tuple[int, ...]
    results: tuple[int, ...]

    @functools.cached_property
    def widest_bytes(self) -> int:
        return max((node.dtype.itemsize for node in in_order(self.scalar.writes)), default=4)

    @functools.cached_property
    def operations(self) -> int:
        """For one vector, counting every trip of a fold."""
        trips = lambda node: math.prod(getattr(loop, "trips", 1) for loop in node.loops)
        return sum(trips(x) for x in in_order(self.scalar.interior_writes) if x.op != "constant")

    @functools.cached_property
    def taps(self) -> list[Tap]:
        points = points_of(self.scalar.writes)
        return [x.read for x in points if isinstance(x.read, Tap) and x.read.spans]


class Chain:
    """Of the `arrays` that stages make, it holds just the types."""

    def __init__(self, passes: Sequence[Pass], arrays: Sequence[Any]):
        self.arrays = list(arrays)
        self.stages: list[Stage] = []
        self._ranges: dict[int, Range | None] = {}
        for each in passes:
            operands = [arrays[i] for i in each.operands]
            scalar = scalarize_kernel(each.kernel, operands, "llvm", _MOST_UNROLLED, _PER_TRIP)
            check_size(scalar.writes)
            shared = range(len(self.arrays), len(self.arrays) + len(scalar.shared))
            self.arrays += scalar.shared
            stage = Stage(each.kernel, scalar, (*each.operands, *shared), each.results)
            self.stages.append(self._narrowed(stage, is_last=each is passes[-1]))
        made = {i for stage in self.stages for i in stage.results}
        self.given = sorted({i for stage in self.stages for i in stage.operands} - made)

    def _narrowed(self, stage: Stage, *, is_last: bool) -> Stage:
        scalar, program = stage.scalar, stage.scalar.program
        narrower = Narrower(program)

        def given(node: Node) -> tuple[Node, Range | None]:
            point = node.params["label"]
            if not (isinstance(point, Point) and isinstance(point.read, Tap)):
                return node, None
            array = stage.operands[point.read.operand]
            return program.input(point, self.arrays[array].dtype), self._ranges.get(array)

        def narrowed(write: Node) -> Node:
            if is_last:
                return narrower.nodes[write]
            dtype = self.arrays[stage.results[write.params["result"]]].dtype
            return program.apply("write", narrower.as_type(write.args[0], dtype), **write.params)

        narrower.take([*scalar.writes, *scalar.interior_writes], given)
        for array, write in zip([] if is_last else stage.results, scalar.writes):
            dtype = narrower.nodes[write.args[0]].dtype
            self.arrays[array] = jax.ShapeDtypeStruct(self.arrays[array].shape, dtype)
            self._ranges[array] = narrower.ranges[write.args[0]]
        writes, interior = (list(map(narrowed, x)) for x in (scalar.writes, scalar.interior_writes))
        scalar = dataclasses.replace(scalar, writes=writes, interior_writes=interior)
        return dataclasses.replace(stage, scalar=scalar)
