"""Rolling statistics in native code. Summaries are kept in float64, whatever the data's type.

Each block of results takes two walks: one backwards from where its windows all overlap, storing
each summary, and one forwards, merging. Walks are serial, so the lanes of a vector take different
stretches of a line, or neighbouring lines where those are contiguous.

Stored summaries must stay in cache. So a long window is made of several blocks, and a first pass
summarises each whole block, for the middle that the windows of a block of results have in common.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from llvmlite import ir

from jaxstencil._base import compat
from jaxstencil._base.sizes import ceil_div, floor_power_of_two
from jaxstencil._compiler.scalar.arrays import from_list
from jaxstencil._compiler.scalar.scalarize import Scalarizer
from jaxstencil._ir.statistics import Total
from jaxstencil.lowering import registry, rolling_integers
from jaxstencil.lowering.llvm import host, native
from jaxstencil.lowering.llvm.builder import I32, Code, Int, Variable, scalar_type
from jaxstencil.lowering.llvm.emit import emit
from jaxstencil.lowering.llvm.memory import Memory

_WIDE = np.dtype(np.float64)
_LONGEST_WHOLE_WINDOW = 4096
_BLOCK_OF_LONG_WINDOW = 1000
_LONGEST_STRETCH = 16384
_MOST_NEIGHBOURS = 16
_WORK_PER_ELEMENT = 16


@dataclasses.dataclass(frozen=True)
class _Schedule:
    """A *job* is `stretch` blocks of `width` neighbouring lines. A vector takes `together` jobs.

    `jobs` counts them along the outer axes, along the line and across the lines.
    """

    block: int
    stretch: int
    width: int
    together: int
    jobs: tuple[int, int, int]

    @classmethod
    def of(cls, outer: int, blocks: int, channels: int, block: int) -> _Schedule:
        lanes = host.target().lanes([_WIDE])
        width = floor_power_of_two(min(channels, _MOST_NEIGHBOURS)) if channels >= lanes else 1
        across = ceil_div(channels, width)
        together = 1 if width > 1 else floor_power_of_two(min(lanes, outer * blocks * across))
        # Long stretches let each lane stream, but there must be enough of them to go round.
        share = outer * blocks * across // (16 * together)
        stretches = ceil_div(blocks, max(1, min(share, _LONGEST_STRETCH // (block * width))))
        return cls(block, ceil_div(blocks, stretches), width, together, (outer, stretches, across))

    @property
    def lanes(self) -> int:
        return self.width * self.together

    @property
    def units(self) -> int:
        return ceil_div(math.prod(self.jobs), self.together)

    @property
    def tasks(self) -> int:
        elements = self.units * self.lanes * self.stretch * self.block
        return native.task_count(elements * _WORK_PER_ELEMENT, self.units)


def lower(x: Any, *, dtype: Any = None, **params: Any) -> Any:
    if dtype is not None and x.dtype.itemsize == _WIDE.itemsize:
        return rolling_integers.lower(lower, x, dtype, **params)
    return _roll(x, jax.ShapeDtypeStruct(x.shape, x.dtype if dtype is None else dtype), **params)


def _roll(x: Any, like: Any, *, statistic: Total, axis: int, before: int, after: int) -> Any:
    outer, length = math.prod(x.shape[:axis]), x.shape[axis]
    channels, window = math.prod(x.shape[axis + 1 :]), before + after + 1
    pieces = 1
    if window > _LONGEST_WHOLE_WINDOW:
        pieces = min(window // _BLOCK_OF_LONG_WINDOW, math.isqrt(window))
    block, parts = window // pieces, len(statistic.empty)
    blocks = ceil_div(length, block)
    table_length = blocks + window // block - 1

    def run(count: int, emit_block: Any, operands: Sequence[Any], result: Any) -> Any:
        plan = _Schedule.of(outer, count, channels, block)
        registry.note(plan)

        def emit_task(task: native.Task) -> None:
            for lanes, is_inside in _each_block(task, plan, channels, length, before, window):
                walker = _Walker(task, statistic, lanes, length, before, window, is_inside)
                emit_block(walker, table_length)

        scratch = (block + 1) * parts * plan.lanes * _WIDE.itemsize
        made = native.call(emit_task, operands, [result], tasks=plan.tasks, scratch_bytes=scratch)
        return made[0]

    if pieces == 1:
        return run(blocks, _Walker.results, [x], like)
    # Pairs of 32-bit words hold the table's float64 values, which JAX may have switched off.
    table = jax.ShapeDtypeStruct((outer, table_length, parts, channels, 2), np.uint32)
    return run(blocks, _Walker.results, [x, run(table_length, _Walker.summary, [x], table)], like)


@dataclasses.dataclass(frozen=True)
class _Lanes:
    """For each job in a vector: its line's outer index and channel, and its current block."""

    code: Code
    plan: _Schedule
    channels: int
    jobs: Sequence[tuple[Int, Int, Int]]

    def load(
        self, array: Memory, length: int, index: Callable[[Int], Int], absent: float | None
    ) -> Any:
        """Element `index(block)` of each line. With `absent`, that may lie beyond the line."""
        code, width = self.code, self.plan.width
        vector = code.constant(0, array.dtype, self.plan.lanes)
        present = code.constant(True, bool, self.plan.lanes)
        for k, (outer, channel, block) in enumerate(self.jobs):
            wanted = index(block)
            nearest = wanted if absent is None else wanted.max(0).min(length - 1)
            memory = array + ((outer * length + nearest) * self.channels + channel)
            value = memory.load(width) if width > 1 else memory.load_scalar()
            vector = value if width > 1 else code.insert_element(vector, value, I32(k))
            if absent is not None:
                is_there = nearest.equals(wanted).value
                present = is_there if width > 1 else code.insert_element(present, is_there, I32(k))
        if array.dtype != _WIDE:
            widen = {"f": code.fpext, "i": code.sitofp, "u": code.uitofp}[array.dtype.kind]
            vector = widen(vector, self._vector_type(_WIDE))
        if absent is None:
            return vector
        return code.select(present, vector, code.filled(vector.type, absent))

    def store(
        self, array: Memory, length: int, index: Callable[[Int], Int], vector: Any, spare: Any
    ) -> None:
        """Given `spare` memory, an index may lie past the line's end, and its value goes there."""
        code = self.code
        if array.dtype != _WIDE:
            vector = code.fptrunc(vector, self._vector_type(array.dtype))
        for k, (outer, channel, block) in enumerate(self.jobs):
            wanted = index(block)
            memory = array + ((outer * length + wanted) * self.channels + channel)
            if spare is not None:
                pointer = code.select((wanted < length).value, memory.pointer, spare.pointer)
                memory = Memory(code, pointer, array.dtype)
            if self.plan.width > 1:
                memory.store(vector)
            else:
                memory.store_scalar(code.extract_element(vector, I32(k)))

    def _vector_type(self, dtype: np.dtype) -> ir.VectorType:
        return ir.VectorType(scalar_type(dtype), self.plan.lanes)


def _each_block(
    task: native.Task, plan: _Schedule, channels: int, length: int, before: int, window: int
) -> Iterator[tuple[_Lanes, bool]]:
    """Yields twice inside the task's loops: for blocks whose windows are all inside, and the rest.

    Jobs past the last repeat it, and the last lines are moved back to fill a vector.
    """
    code, starts = task.code, []
    with code.loop(*task.share(plan.units, plan.tasks)) as unit:
        for k in range(plan.together):
            job = (unit * plan.together + k).min(math.prod(plan.jobs) - 1)
            outer, stretch, group = code.unravel(job, plan.jobs)
            channel = (group * plan.width).min(channels - plan.width)
            starts.append((outer, channel, stretch * plan.stretch))
        with code.loop(0, plan.stretch) as done:
            jobs = [(outer, channel, first + done) for outer, channel, first in starts]
            least = greatest = jobs[0][2]
            for _, _, block in jobs[1:]:
                least, greatest = least.min(block), greatest.max(block)
            fits = (greatest + 1) * plan.block + (window - before) <= length
            with code.if_else(((least * plan.block >= before) & fits).value) as branches:
                for branch, is_inside in zip(branches, (True, False)):
                    with branch:
                        yield _Lanes(code, plan, channels, jobs), is_inside


@dataclasses.dataclass(frozen=True)
class _Walker:
    """Emits the work for one block. Shifts count from the start of the block's first window."""

    task: native.Task
    statistic: Total
    lanes: _Lanes
    length: int
    before: int
    window: int
    is_inside: bool

    def summary(self, table_length: int) -> None:
        """Put the summary of the whole block in the table, where its parts are consecutive."""
        summary, table = self._empty(), self.task.results[0].viewed_as(_WIDE)
        with self.task.code.loop(0, self.lanes.plan.block) as shift:
            self._extend(summary, shift)
        for k, part in enumerate(summary):
            index = lambda block, k=k: block * len(summary) + k
            self.lanes.store(table, table_length * len(summary), index, part.get(), self._slot(0))

    def results(self, table_length: int) -> None:
        code, statistic, plan = self.task.code, self.statistic, self.lanes.plan
        parts, lanes = len(statistic.empty), plan.lanes
        summary = self._empty()
        with code.loop(0, plan.block) as done:
            j = (plan.block - 1) - done
            self._extend(summary, j)
            for k, part in enumerate(summary):
                (self._slot(j) + k * lanes).store(part.get())
        summary = self._middle(table_length)
        with code.loop(0, plan.block) as j:
            (result,) = self._inline(
                lambda *both: [statistic.result(statistic.merged(both[:parts], both[parts:]))],
                *((self._slot(j) + k * lanes).load(lanes) for k in range(parts)),
                *(part.get() for part in summary),
            )
            spare = None if self.is_inside else self._slot(plan.block)
            index = lambda block: block * plan.block + j
            self.lanes.store(self.task.results[0], self.length, index, result, spare)
            self._extend(summary, j + self.window)

    def _middle(self, table_length: int) -> list[Variable]:
        """The summary of what follows the block in its first window."""
        code, summary, size = self.task.code, self._empty(), self.lanes.plan.block
        parts, pieces = len(summary), self.window // size
        if size == self.window:
            return summary
        table = self.task.operands[1].viewed_as(_WIDE)
        with code.loop(1, pieces) as piece:
            index = lambda k, block: (block + piece) * parts + k
            whole = [
                self.lanes.load(table, table_length * parts, functools.partial(index, k), absent)
                for k, absent in enumerate(self.statistic.empty)
            ]
            merge = lambda *both: self.statistic.merged(both[:parts], both[parts:])
            self._update(summary, merge, *whole)
        with code.loop(pieces * size, self.window) as shift:
            self._extend(summary, shift)
        return summary

    def _empty(self) -> list[Variable]:
        code, lanes = self.task.code, self.lanes.plan.lanes
        return [code.variable(code.constant(part, _WIDE, lanes)) for part in self.statistic.empty]

    def _slot(self, number: Int | int) -> Memory:
        size = len(self.statistic.empty) * self.lanes.plan.lanes
        return self.task.scratch.viewed_as(_WIDE) + number * size

    def _extend(self, summary: Sequence[Variable], shift: Int) -> None:
        index = lambda block: block * self.lanes.plan.block + (shift - self.before)
        absent = None if self.is_inside else self.statistic.absent
        value = self.lanes.load(self.task.operands[0], self.length, index, absent)
        self._update(summary, lambda *xs: self.statistic.extended(xs[:-1], xs[-1]), value)

    def _update(self, summary: Sequence[Variable], fun: Callable[..., Any], *vectors: Any) -> None:
        for part, new in zip(summary, self._inline(fun, *(p.get() for p in summary), *vectors)):
            part.set(new)

    def _inline(self, fun: Callable[..., Sequence[Any]], *vectors: Any) -> list[Any]:
        """Emit a JAX function of float64 scalars."""
        with jax.enable_x64():
            jaxpr = compat.make_jaxpr(fun, *[jax.ShapeDtypeStruct((), _WIDE)] * len(vectors))
        scalarizer = Scalarizer.for_backend("llvm")
        inputs = [from_list([scalarizer.program.input(i, _WIDE)], ()) for i in range(len(vectors))]
        outputs = [nodes.item() for nodes in scalarizer.jaxpr(jaxpr, inputs)]
        load = lambda node: vectors[node.params["label"]]
        return emit(self.task.code, self.lanes.plan.lanes, outputs, load)
