"""Reverses a loop a segment at a time, with more loops of the same kind."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxstencil._base.sizes import ceil_div
from jaxstencil._ir.loop import Loop
from jaxstencil.primitives.steps import checkpoints
from jaxstencil.primitives.steps.primitive import run_steps
from jaxstencil.primitives.steps.pullback import Adjoints, Arrays, Pullback, Rows


@dataclasses.dataclass(frozen=True)
class Sweeps:
    """Runs in each direction that keep at most `states`. Each step is a `block` of the user's."""

    pullback: Pullback
    loop: Loop
    states: int
    block: int = 1

    @property
    def budget(self) -> checkpoints.Budget:
        return checkpoints.budget(self.loop.length, self.states, self.pullback.share)

    def reverse(
        self, count: Any, state: Arrays, rows: Rows, carried: Arrays
    ) -> tuple[Arrays, Arrays, Arrays]:
        """The cotangents of the carry, of the constants, and of the `xs`."""
        totals, progress = self.pullback.totals, self.loop.progress and "gradient"
        adjoints = carried, {i: total.zeros() for i, total in totals.items()}
        if self.pullback.kept and self.budget.slots:
            run = self._in_segments(count, state, rows, adjoints, progress)
        else:
            run = self._backward(count, self.loop.length, state, rows, adjoints, progress)
        (carried, sums), by_row = run
        return carried, {i: total.finish(sums[i]) for i, total in totals.items()}, by_row

    def forward(self, count: Any, length: int | None, state: Arrays, xs: Arrays) -> Arrays:
        options = self._on_grid(length, "a gradient's run to the start of a segment")
        return run_steps(self.pullback.advance, count, state, xs, options)[0]

    def options(self, length: int | None, **more: Any) -> Loop:
        return Loop(length=length, checkpoints=self.loop.checkpoints, may_stop_early=True, **more)

    def _on_grid(self, length: int | None, purpose: str, **more: Any) -> Loop:
        return self.options(length, backend=self.loop.backend, purpose=purpose, **more)

    def _backward(
        self,
        count: Any,
        length: int | None,
        state: Arrays,
        rows: Rows,
        adjoints: Adjoints,
        progress: str | None = None,
    ) -> tuple[Adjoints, Arrays]:
        kept: list[Any] = []
        if self.pullback.kept:
            options = self._on_grid(length, "a gradient's run that keeps what the adjoint needs")
            _, kept = run_steps(self.pullback.remember, count, state, rows[0], options)
        options = self._on_grid(length, f"the adjoint: {self}", reverse=True, progress=progress)
        return run_steps(self.pullback.step_back, count, adjoints, (kept, rows), options)

    def _in_segments(
        self, count: Any, initial: Arrays, rows: Rows, adjoints: Adjoints, progress: str | None
    ) -> tuple[Adjoints, Arrays]:
        size, length = self.budget.segment, self.loop.length
        most = None if length is None else ceil_div(length, size)
        segments = jnp.asarray(ceil_div(count, size), jnp.int32)
        rows = jax.tree.map(lambda array: grouped(array, size), rows)
        starts = (_AllStarts if self.budget.keeps_every_start else _Stack)(self, most, rows[0])

        def reverse_segment(carry: Any, segment_rows: Rows) -> tuple[Any, Arrays]:
            adjoints, held, index = carry
            held, state = starts.take(held, index)
            steps = jnp.minimum(count - index * size, size)
            adjoints, by_row = self._backward(steps, size, state, segment_rows, adjoints)
            return (adjoints, held, index - 1), by_row

        carry = adjoints, starts.first(initial, segments), segments - 1
        options = self.options(most, reverse=True, progress=progress)
        (adjoints, *_), by_row = run_steps(reverse_segment, segments, carry, rows, options)
        return adjoints, {i: lax.collapse(x, 0, 2)[:length] for i, x in by_row.items()}

    def __str__(self) -> str:
        if not self.pullback.kept:
            return "it keeps no states"
        kept = " and ".join(f"{x.aval.dtype}{list(x.aval.shape)}" for x in self.pullback.kept)
        (segment, slots, keeps_every_start), block = self.budget, self.block
        text = f"it keeps {kept} for each of {segment} "
        text += "steps" if block == 1 else f"blocks of {block} steps"
        if slots:
            text += f" in a segment, and {slots} states at the starts of segments"
        return text if keeps_every_start else f"{text}, by the binomial rule"


@dataclasses.dataclass(frozen=True)
class _AllStarts:
    """Gives the state at the start of each of at `most` segments, from the last to the first."""

    sweeps: Sweeps
    most: int | None
    xs: Arrays

    def first(self, initial: Arrays, segments: Any) -> Any:
        """What is held before the first call of `take`."""
        size = self.sweeps.budget.segment

        def advance(carry: tuple[Arrays, Any], xs: Arrays) -> tuple[Any, Arrays]:
            state, left = carry
            return (
                self.sweeps.forward(jnp.where(left > 1, size, 0), size, state, xs),
                left - 1,
            ), state

        options = self.sweeps.options(self.most)
        return run_steps(advance, segments, (initial, segments), self.xs, options)[1]

    def take(self, held: Any, index: Any) -> tuple[Any, Arrays]:
        return held, _row(held, index)


class _Stack(_AllStarts):
    """The same, with fewer slots than segments."""

    def first(self, initial: Arrays, segments: Any) -> Any:
        slots = self.sweeps.budget.slots
        stack = {i: jnp.broadcast_to(x, (slots, *x.shape)) for i, x in initial.items()}
        return stack, jnp.zeros(slots, jnp.int32), jnp.int32(0)

    def take(self, held: Any, index: Any) -> tuple[Any, Arrays]:
        stack, starts, filled = held
        starts, top = checkpoints.fill_stack(starts, filled, index)

        def push(carry: tuple[Arrays, Any], _: None) -> tuple[tuple[Arrays, Any], None]:
            stack, slot = carry
            state = self._advance(_row(stack, slot), starts[slot], starts[slot + 1])
            return (_with_row(stack, slot + 1, state), slot + 1), None

        pushes = self.sweeps.options(self.sweeps.budget.slots)
        (stack, _), _ = run_steps(push, top - filled, (stack, filled), None, pushes)
        state = self._advance(_row(stack, top), starts[top], index)
        return (stack, starts, jnp.where(starts[top] == index, top - 1, top)), state

    def _advance(self, state: Arrays, start: Any, stop: Any) -> Arrays:
        sweeps, size = self.sweeps, self.sweeps.budget.segment
        if not self.xs:
            return sweeps.forward((stop - start) * size, sweeps.loop.length, state, {})

        def one_segment(carry: tuple[Arrays, Any], _: None) -> tuple[tuple[Arrays, Any], None]:
            state, index = carry
            return (sweeps.forward(size, size, state, _row(self.xs, index)), index + 1), None

        options = sweeps.options(self.most)
        return run_steps(one_segment, stop - start, (state, start), None, options)[0][0]


def grouped(array: Any, size: int) -> Any:
    """Rows in groups of `size`. The last group is filled out with rows that are never read."""
    if spare := -len(array) % size:
        array = jnp.concatenate([array, jnp.broadcast_to(array[:1], (spare, *array.shape[1:]))])
    return array.reshape(len(array) // size, size, *array.shape[1:])


def _row(arrays: Arrays, index: Any) -> Arrays:
    return {i: lax.dynamic_index_in_dim(x, index, keepdims=False) for i, x in arrays.items()}


def _with_row(arrays: Arrays, index: Any, row: Arrays) -> Arrays:
    return {i: lax.dynamic_update_index_in_dim(x, row[i], index, 0) for i, x in arrays.items()}
