"""Hands a sweep's bands to the threads, and makes each wait for those that it reads.

Jobs are taken in order, and wait only for earlier ones. So those have all begun, and the threads
cannot wait for one another in a circle, however few of them run.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxstencil._base.sizes import ceil_div, steps_of
from jaxstencil._compiler.scalar.sweep import ScalarSweep, scalarize_sweep
from jaxstencil._ir.kernel import ZERO_FILL
from jaxstencil._ir.sweep import Sweep
from jaxstencil._transforms import derive
from jaxstencil.lowering import registry
from jaxstencil.lowering.llvm import native
from jaxstencil.lowering.llvm.builder import I8, Int
from jaxstencil.lowering.llvm.emit import check_size
from jaxstencil.lowering.llvm.host import CACHE_LINE
from jaxstencil.lowering.llvm.launcher import HUGE_PAGE
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.sweep.buffers import Buffers
from jaxstencil.lowering.llvm.sweep.rows import Array, Band
from jaxstencil.lowering.llvm.sweep.schedule import Schedule, schedule
from jaxstencil.lowering.llvm.sweep.steps import Steps
from jaxstencil.lowering.llvm.sweep.tile import Tile
from jaxstencil.lowering.storage import on_plain_sweep

# Each counter has a cache line of its own.
_COUNTER_WORDS = CACHE_LINE // 4


@on_plain_sweep
def lower(*arrays: Any, sweep: Sweep) -> list[Any]:
    if len(sweep.reverse) > 1:
        return _on_rows(sweep, arrays)
    one_row = derive.batch_sweep(sweep, 1, [False] * sweep.count)
    return [result[0] for result in _on_rows(one_row, arrays)]


def _on_rows(sweep: Sweep, arrays: Sequence[Any]) -> list[Any]:
    scalar = scalarize_sweep(sweep, arrays, "llvm")
    check_size(scalar.values)
    plan = schedule(sweep, scalar)
    registry.note(plan)
    buffers, kernel = Buffers(sweep, scalar, plan), sweep.kernel
    order = [*plan.counts, plan.column_axis]

    axes = [sorted(each, key=order.index) for each in kernel.operand_axes[: sweep.count]]
    operands = [
        jnp.moveaxis(x, [sorted(each).index(a) for a in each], range(len(each)))
        for x, each in zip(arrays, axes)
    ]
    operands += scalar.operands[len(kernel.extensions) :]
    results = []
    for i, value in enumerate(kernel.body):
        sizes = dict(enumerate(kernel.shape))
        if (kept := buffers.kept_rows(i)) is not None:
            sizes[plan.row_axis] = kept * plan.counts[plan.row_axis]
        shape = (*map(sizes.__getitem__, order), *value.aval.shape)
        results.append(jax.ShapeDtypeStruct(shape, value.aval.dtype))
    has_waits = plan.tasks > 1 and bool(plan.waits(sweep))
    # The next job to take, and then the tiles that each job has done.
    counters = [jnp.zeros((1 + math.prod(plan.job_shape), _COUNTER_WORDS), jnp.int32)] * has_waits

    def emit_task(task: native.Task) -> None:
        made = [_array(*pair, order, None) for pair in zip(task.results, results)]
        given = [
            _array(memory, x, each, dict(zip(sorted(each), rules)))
            for memory, x, each, rules in zip(task.operands, operands, axes, kernel.extensions)
        ]
        given += [made[i] for i in sweep.fed]
        given += [Array(memory, {}, {}, {}) for memory in task.operands[sweep.count :]]
        worker = _Worker(task, sweep, scalar, plan, buffers, given, made)
        worker.take_jobs(task.results[-1]) if has_waits else worker.run_share()

    found = native.call(
        emit_task,
        operands + counters,
        results + counters,
        tasks=plan.tasks,
        scratch_bytes=buffers.size,
        aliases={len(operands): len(results)} if has_waits else {},
    )
    return [jnp.moveaxis(x, range(len(order)), order) for x in found[: sweep.shown]]


def _array(memory: Memory, like: Any, axes: Sequence[int], rules: Any) -> Array:
    sizes, strides = (dict(zip(axes, each)) for each in (like.shape, steps_of(like.shape)))
    return Array(memory, sizes, strides, rules or dict.fromkeys(axes, ZERO_FILL))


@dataclasses.dataclass(frozen=True)
class _Worker:
    task: native.Task
    sweep: Sweep
    scalar: ScalarSweep
    plan: Schedule
    buffers: Buffers
    operands: list[Array]
    results: list[Array]

    def run_share(self) -> None:
        jobs = self.task.share(math.prod(self.plan.job_shape), self.plan.tasks)
        with self.task.code.loop(*jobs) as job:
            self._run(job, None)

    def take_jobs(self, counters: Memory) -> None:
        code = self.task.code
        for memory, like in zip(self.task.results, self.sweep.results):
            self._touch_pages(memory, like.size * like.dtype.itemsize)
        with code.forever() as leave_unless:
            job = code.fetch_add(counters.pointer)
            leave_unless(job < math.prod(self.plan.job_shape))
            self._run(job, counters + _COUNTER_WORDS)

    def _touch_pages(self, memory: Memory, size: int) -> None:
        """Threads that write side by side would each wait while every new page is cleared."""
        code = self.task.code
        with code.loop(*self.task.share(ceil_div(size, HUGE_PAGE), self.plan.tasks)) as page:
            byte = memory.viewed_as("u1") + page * HUGE_PAGE
            code.cmpxchg(byte.pointer, I8(0), I8(0), "monotonic")

    def _run(self, job: Int, progress: Memory | None) -> None:
        code, plan, scratch = self.task.code, self.plan, self.task.scratch
        with code.loop(0, math.prod(plan.band_shape)) as number:
            place = [*code.unravel(job, plan.job_shape), *code.unravel(number, plan.band_shape)]
            corner = dict(zip(plan.counts, place))
            corner[plan.row_axis] *= plan.rows
            band = Band(self.sweep, plan, corner, scratch + self.buffers.staging)
            tile_at = functools.partial(
                Tile, band, self.scalar, self.buffers, self.operands, self.results, scratch
            )
            tile_at(code.int(0)).forget()
            with code.loop(0, plan.tiles) as done:
                if progress is not None:
                    self._wait(progress, place, done)
                _run_tile(tile_at(done * plan.steps))
                if progress is not None:
                    code.fetch_add((progress + job * _COUNTER_WORDS).pointer)

    def _wait(self, progress: Memory, place: Sequence[Int], done: Int) -> None:
        code, plan = self.task.code, self.plan
        for offset, ahead in plan.waits(self.sweep).items():
            other = [index + distance for index, distance in zip(place, offset)]
            tests = ((i >= 0) & (i < count) for i, count in zip(other, plan.counts.values()))
            with code.when(functools.reduce(Int.__and__, tests)):
                job, band = (
                    sum(index * step for index, step in zip(indices, steps_of(shape)))
                    for indices, shape in [
                        (other[: plan.job_axes], plan.job_shape),
                        (other[plan.job_axes :], plan.band_shape),
                    ]
                )
                needed = (done + 1 + ahead).min(plan.tiles) + band * plan.tiles
                code.wait_for((progress + job * _COUNTER_WORDS).pointer, needed)


def _run_tile(tile: Tile) -> None:
    is_interior = tile.is_interior()
    tile.fill(is_interior)
    if is_interior is None:
        Steps(tile, interior=False).emit()
    else:
        with tile.code.if_else(is_interior.value) as (inside, elsewhere):
            with inside:
                Steps(tile, interior=True).emit()
            with elsewhere:
                Steps(tile, interior=False).emit()
    tile.drain()
