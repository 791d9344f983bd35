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
from jaxstencil._ir import graph
from jaxstencil._ir.kernel import Extension, Kernel, Point, Read, Span, Tap, with_spans
from jaxstencil._ir.program import Node, in_order
from jaxstencil.lowering.llvm.emit import check_size

# The most terms that are unrolled, and the terms in each trip of a loop over more. The later ones
# are for a body that is otherwise too long for its rows to be taken together.
_UNROLLINGS = (64, 32), (27, 8), (27, 1)
_MOST_REPEATED = 128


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
    def ops(self) -> list[str]:
        return [node.op for node in in_order(self.scalar.writes) if node.op != "constant"]

    @functools.cached_property
    def takes_rows_together(self) -> bool:
        """Rows share their loads and their weights, and one has work while another waits."""
        is_plain = [x.op for x in self.scalar.writes] in (["write"], ["write"] * 2)
        is_whole = all(len(kept) == len(self.kernel.shape) for kept in self.kernel.kept)
        is_short = len(self.ops) <= _MOST_REPEATED and "loop" not in self.ops
        return is_plain and is_whole and is_short and (len(self.taps) > 2 or "fold" in self.ops)

    @functools.cached_property
    def taps(self) -> list[Tap]:
        points = points_of(self.scalar.writes)
        return [x.read for x in points if isinstance(x.read, Tap) and x.read.spans]


class Chain:
    """Of the `arrays` that stages make, it holds just the types."""

    def __init__(self, passes: Sequence[Pass], arrays: Sequence[Any]):
        self.arrays, self._types = list(arrays), arrays
        self.stages: list[Stage] = []
        self._ranges: dict[int, Range | None] = {}
        # A stage that only shifts an array is left out, and its readers read that.
        self._shifts: dict[int, tuple[int, Extension, Sequence[Span]]] = {}
        for each in passes:
            stage = self._stage(each)
            self.arrays += stage.scalar.shared
            stage = self._narrowed(stage, is_last=each is passes[-1])
            if (tap := self._only_read(stage)) is None:
                self.stages.append(stage)
            elif each is not passes[-1]:
                source, rules = stage.operands[tap.operand], stage.kernel.extensions[tap.operand]
                self._shifts[stage.results[0]] = source, rules, tap.spans
            elif not self._is_last_result(stage.operands[tap.operand], stage.kernel):
                self.stages.append(stage)
        made = {i for stage in self.stages for i in stage.results}
        self.given = sorted({i for stage in self.stages for i in stage.operands} - made)

    def _stage(self, each: Pass) -> Stage:
        kernel, operands, stages = each.kernel, [self._types[i] for i in each.operands], []
        widest = max((x.largest_size for x in graph.steps_behind(kernel.body)), default=0)
        has_choice = widest > _UNROLLINGS[-1][0] and sum(size > 1 for size in kernel.shape) > 1
        for unrolling in _UNROLLINGS if has_choice else _UNROLLINGS[:1]:
            scalar = scalarize_kernel(kernel, operands, "llvm", *unrolling)
            shared = range(len(self.arrays), len(self.arrays) + len(scalar.shared))
            stages.append(Stage(kernel, scalar, (*each.operands, *shared), each.results))
            if stages[-1].takes_rows_together:
                return stages[-1]
        check_size(stages[0].scalar.writes)
        return stages[0]

    def _only_read(self, stage: Stage) -> Tap | None:
        """The tap of a stage that does nothing but shift an array."""
        (write, *others), rank = stage.scalar.writes, len(stage.kernel.shape)
        point = write.args[0].params.get("label") if write.op == "write" else None
        if others or not (isinstance(point, Point) and isinstance(tap := point.read, Tap)):
            return None
        is_plain = [(x.axis, x.stride) for x in tap.spans] == [(a, 1) for a in range(rank)]
        return tap if is_plain and self.arrays[stage.operands[tap.operand]].ndim == rank else None

    def _is_last_result(self, array: int, kernel: Kernel) -> bool:
        """Whether the stage before makes just that array, and it is what the kernel returns."""
        if not self.stages or self.stages[-1].results != (array,):
            return False
        types = kernel.results[0], self._types[array], self.arrays[array]
        return len({(x.shape, x.dtype) for x in types}) == 1

    def _narrowed(self, stage: Stage, *, is_last: bool) -> Stage:
        scalar, program = stage.scalar, stage.scalar.program
        narrower = Narrower(program)

        def given(node: Node) -> tuple[Node, Range | None]:
            point = node.params["label"]
            if not (isinstance(point, Point) and isinstance(point.read, Tap)):
                return node, None
            array = stage.operands[point.read.operand]
            if array in self._shifts:
                point = _shifted(point, self._shifts[array][2])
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
        return self._reading_sources(dataclasses.replace(stage, scalar=scalar))

    def _reading_sources(self, stage: Stage) -> Stage:
        """With a kernel and operands to match the reads that go past a shift."""
        operands, extensions, shifts = list(stage.operands), list(stage.kernel.extensions), {}
        for k, array in enumerate(stage.operands):
            if array in self._shifts:
                operands[k], extensions[k], shifts[k] = self._shifts[array]

        def moved(read: Read) -> Read:
            if isinstance(read, Tap) and read.operand in shifts:
                return _shifted(Point(read), shifts[read.operand]).read
            return read

        body = tuple(graph.relabel(stage.kernel.body, moved)) if shifts else stage.kernel.body
        kernel = dataclasses.replace(stage.kernel, body=body, extensions=tuple(extensions))
        return Stage(kernel, stage.scalar, tuple(operands), stage.results)


def _shifted(point: Point, by: Sequence[Span]) -> Point:
    spans = [x._replace(start=x.start + shift.start) for x, shift in zip(point.read.spans, by)]
    moving = [x._replace(first=x.first + shift.start) for x, shift in zip(point.moving, by)]
    return Point(with_spans(point.read, spans), point.element, (*moving, *point.moving[-1:]))
