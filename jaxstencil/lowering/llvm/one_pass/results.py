"""Where a pass over the domain puts each vector of its results."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxstencil._base.sizes import round_up
from jaxstencil._ir.kernel import Kernel
from jaxstencil.lowering.llvm import native
from jaxstencil.lowering.llvm.builder import Int
from jaxstencil.lowering.llvm.memory import Memory, store_interleaved
from jaxstencil.lowering.llvm.native import Task
from jaxstencil.lowering.llvm.one_pass.schedule import Schedule

# Up to this many trailing elements are interleaved in registers, and more go through memory.
_MOST_SHUFFLED = 4


class Results:
    """A result that is summed over some axes goes to the task's own copy, which starts at zero.

    If the sum runs along the row, it first collects in a vector for each of its elements. Other
    results with trailing axes collect there too, since a scatter for each element compiles slowly.
    """

    def __init__(self, task: Task, kernel: Kernel, plan: Schedule, scratch: Memory):
        self.code, self.kernel, self.plan = task.code, kernel, plan
        self.avals = kernel.results
        self.memories = list(task.results)
        self.row_sums: dict[int, Memory] = {}
        self.collected: dict[int, Memory] = {}
        for i, (aval, kept) in enumerate(zip(self.avals, kernel.kept)):
            if len(kept) < len(kernel.shape):
                self.memories[i] += task.index * aval.size
                self.code.zero_bytes(self.memories[i].pointer, aval.size * aval.dtype.itemsize)
            if plan.axis not in kept:
                self.row_sums[i] = scratch.viewed_as(aval.dtype)
                self.code.zero_bytes(scratch.pointer, _vector_bytes(kernel, plan, i))
            elif len(kept) == len(kernel.shape) and kernel.body[i].aval.size > 1:
                self.collected[i] = scratch.viewed_as(aval.dtype)
            scratch += _vector_bytes(kernel, plan, i)

    @staticmethod
    def call(
        emit_task: Callable[[Task], None],
        kernel: Kernel,
        plan: Schedule,
        arrays: Sequence[Any],
        scratch_bytes: int,
    ) -> list[Any]:
        """Run the tasks, and add up their sums. Scratch memory gets room for results at its end."""
        is_sum = [len(kept) < len(kernel.shape) for kept in kernel.kept]
        shapes = [
            jax.ShapeDtypeStruct((plan.tasks,) * summed + result.shape, result.dtype)
            for result, summed in zip(kernel.results, is_sum)
        ]
        scratch_bytes += sum(_vector_bytes(kernel, plan, i) for i in range(len(kernel.body)))
        results = native.call(
            emit_task, arrays, shapes, tasks=plan.tasks, scratch_bytes=scratch_bytes
        )
        return [x.sum(0, dtype=x.dtype) if summed else x for x, summed in zip(results, is_sum)]

    @contextlib.contextmanager
    def writing(
        self, cell: dict[int, Int], x: Int, mask: Int | None, is_whole: Int | None = None
    ) -> Iterator[Callable[[int, Any, Any], None]]:
        """Yields `write(result, element, vector)`. Where `is_whole`, stores need not be masked."""
        code, plan, body = self.code, self.plan, self.kernel.body
        starts = [self._row_start(i, cell) for i in range(len(body))]
        pending: list[Any] = []
        through_memory: dict[int, int] = {}

        def masked_if_needed(store: Callable[[Int | None], None]) -> None:
            if is_whole is None:
                return store(mask)
            with code.if_else(is_whole.value, likely=True) as (whole, partial):
                with whole:
                    store(None)
                with partial:
                    store(mask)

        def write(i: int, element: Any, vector: Any) -> None:
            kept, size = self.kernel.kept[i], body[i].aval.size
            if i in self.row_sums:
                if mask is not None:
                    vector = code.select(mask.value, vector, vector.type(None))
                total = self.row_sums[i] + element * plan.lanes
                total.store(total.combined("add", total.load(plan.lanes), vector))
                return
            step = math.prod(self.avals[i].shape[kept.index(plan.axis) + 1 :]) // plan.channels
            target = starts[i] + x * step

            def store(mask: Int | None) -> None:
                place, value = target + element, vector
                if len(kept) < len(self.kernel.shape):
                    value = place.combined("add", place.load(plan.lanes, mask, step), value)
                place.store(value, mask, step)

            if i not in self.collected:
                masked_if_needed(store)
            elif size == step <= _MOST_SHUFFLED:
                pending.append(vector)
                if element == size - 1:
                    masked_if_needed(functools.partial(store_interleaved, target, pending))
                    pending.clear()
            else:
                (self.collected[i] + element * plan.lanes).store(vector)
                through_memory[i] = step

        yield write
        for i, step in through_memory.items():
            self._store_collected(i, starts[i], x, step, mask)

    def finish_row(self, cell: dict[int, Int]) -> None:
        code, lanes = self.code, self.plan.lanes
        for i, sums in self.row_sums.items():
            start = self._row_start(i, cell)
            with code.loop(0, self.kernel.body[i].aval.size) as element:
                total, target = sums + element * lanes, start + element
                vector = total.load(lanes)
                total.store(vector.type(None))
                target.add_lanes(vector)

    def _store_collected(self, i: int, start: Memory, x: Int, step: int, mask: Int | None) -> None:
        code, lanes = self.code, self.plan.lanes
        # Pieces are whole vectors long, so only the end of the row can cut one short.
        count = lanes if mask is None else (self.plan.row_length - x).min(lanes)
        with code.loop(0, count) as lane, code.loop(0, self.kernel.body[i].aval.size) as element:
            value = (self.collected[i] + (element * lanes + lane)).load_scalar()
            (start + ((x + lane) * step + element)).store_scalar(value)

    def _row_start(self, i: int, cell: dict[int, Int]) -> Memory:
        memory, shape = self.memories[i], self.avals[i].shape
        for k, axis in enumerate(self.kernel.kept[i]):
            if axis in cell:
                memory += cell[axis] * math.prod(shape[k + 1 :])
        return memory


def _vector_bytes(kernel: Kernel, plan: Schedule, i: int) -> int:
    aval = kernel.body[i].aval
    return round_up(aval.size * aval.dtype.itemsize * plan.lanes, 64)
