"""Reverse mode for a loop over time steps, written as more such loops."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxstencil._base import compat, meshes
from jaxstencil._base.sizes import ceil_div, comparable
from jaxstencil._ir import graph
from jaxstencil._ir.graph import as_graph
from jaxstencil._ir.loop import Loop
from jaxstencil.primitives.steps import checkpoints
from jaxstencil.primitives.steps.primitive import row_of, run_steps
from jaxstencil.primitives.steps.totals import Total, with_plain_sums

# Arrays by their position among the step's inputs, or among its outputs.
Arrays = dict[int, Any]
# The cotangents of the carry, and the terms of those of the constants, summed so far.
Adjoints = tuple[Arrays, dict[int, list[Any]]]


def pull_back(
    jaxpr: core.ClosedJaxpr,
    loop: Loop,
    count: Any,
    primals: Sequence[Any],
    cotangents: Arrays,
    wanted: Sequence[int],
) -> Arrays:
    """The cotangents of the `wanted` inputs. `cotangents` has every carry that has a tangent."""
    consts, carry, xs = map(dict, loop.inputs(list(enumerate(primals))))
    carried = {i: x for i, x in cotangents.items() if i < loop.carries}
    rows = xs, {i: x for i, x in cotangents.items() if i >= loop.carries}
    if loop.reverse:
        rows = _mirrored(rows, count)
    sweeps = _Sweeps(jaxpr, loop, consts, wanted)
    sweeps.trace_adjoint(carry, carried, jax.tree.map(row_of, rows))
    adjoints: Adjoints = carried, {i: total.zeros() for i, total in sweeps.totals.items()}
    budget = checkpoints.budget(loop.length, loop.checkpoints)
    if sweeps.states_read and budget.slots:
        adjoints, by_row = _in_segments(sweeps, budget, count, carry, rows, adjoints)
    else:
        adjoints, by_row = sweeps.backward(
            count, loop.length, carry, rows, adjoints, sweeps.progress
        )
    carried, sums = adjoints
    return {
        **{i: total.finish(sums[i]) for i, total in sweeps.totals.items()},
        **{loop.consts + i: x for i, x in carried.items()},
        **(_mirrored(by_row, count) if loop.reverse else by_row),
    }


def _evaluate(
    outputs: Sequence[Any], inputs: Any, apply: Any = graph.bind_on_own_mesh
) -> list[Any]:
    return graph.evaluate(outputs, lambda value: inputs[value.label], apply=apply)


def _mirrored(rows: Any, count: Any) -> Any:
    """The first `count` rows of each array in the opposite order, and the rest where they are."""

    def mirror(array: Any) -> Any:
        index = jnp.arange(len(array), dtype=jnp.int32)
        return array[jnp.where(index < count, count - 1 - index, index)]

    return jax.tree.map(mirror, rows)


@dataclasses.dataclass
class _Sweeps:
    """Runs of steps in each direction. `rows` are the `xs` and the cotangents of the `ys`."""

    jaxpr: core.ClosedJaxpr
    loop: Loop
    consts: Arrays
    wanted: Sequence[int]

    @property
    def progress(self) -> str | None:
        return self.loop.progress and "gradient"

    def options(self, length: int | None, **more: Any) -> Loop:
        return Loop(length=length, checkpoints=self.loop.checkpoints, **more)

    def on_grid(self, length: int | None, **more: Any) -> Loop:
        return self.options(length, backend=self.loop.backend, **more)

    def trace_adjoint(self, state: Arrays, carried: Arrays, row: tuple[Arrays, Arrays]) -> None:
        """The step's pullback, as a graph, in which the part of the step that it needs is plain."""
        loop = self.loop

        def adjoint(state: Arrays, carried: Arrays, row: tuple[Arrays, Arrays]) -> Arrays:
            inputs, cotangents = {**self.consts, **state, **row[0]}, {**carried, **row[1]}

            def step(varied: Arrays) -> Arrays:
                results = self._step({**inputs, **varied})
                return {i: results[i] for i in cotangents}

            varied = {*self.wanted, *(loop.consts + i for i in carried)}
            results, pullback = jax.vjp(step, {i: inputs[i] for i in varied})
            axes = {i: meshes.varying_axes(jax.typeof(x)) for i, x in results.items()}
            return pullback({i: meshes.vary(x, axes[i]) for i, x in cotangents.items()})[0]

        with compat.plain_control_flow():
            traced, shapes = jax.make_jaxpr(adjoint, return_shape=True)(state, carried, row)
            outputs = as_graph(traced)[1]
            replay = lambda *leaves: _evaluate(outputs, leaves, with_plain_sums)
            traced = jax.make_jaxpr(replay)(*traced.in_avals)
        self._adjoint = dict(zip(sorted(shapes), as_graph(traced)[1]))
        largest = max((comparable(x.size) for x in state.values()), default=0)
        self.totals = {i: Total.of(x, largest) for i, x in self._adjoint.items() if i < loop.consts}
        read = {value.label for value in graph.inputs_of(self._adjoint.values())}
        self._states = sorted(state)
        self.states_read = [i for k, i in enumerate(self._states) if k in read]

    def forward(self, count: Any, length: int | None, state: Arrays, xs: Arrays) -> Arrays:
        step = lambda state, x: (self._following(state, x), None)
        return run_steps(step, count, state, xs, self.on_grid(length))[0]

    def backward(
        self,
        count: Any,
        length: int | None,
        state: Arrays,
        rows: tuple[Arrays, Arrays],
        adjoints: Adjoints,
        progress: str | None = None,
    ) -> tuple[Adjoints, Arrays]:
        """Reverse the steps from `state`."""

        def remember(state: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
            return self._following(state, x), {i: state[i] for i in self.states_read}

        def step_back(adjoints: Adjoints, x: Any) -> tuple[Any, Arrays]:
            (carried, sums), (state, row) = adjoints, x
            leaves = [*map(state.get, self._states), *jax.tree.leaves((carried, row))]
            values, tree = jax.tree.flatten(
                (
                    {i: self._adjoint[self.loop.consts + i] for i in carried},
                    {i: total.terms for i, total in self.totals.items()},
                    {i: self._adjoint[i] for i in row[0] if i in self.wanted},
                )
            )
            found = _evaluate(values, leaves)
            carried, terms, by_row = jax.tree.unflatten(tree, found)
            return (carried, jax.tree.map(lax.add, sums, terms)), by_row

        states: Arrays = {}
        if self.states_read:
            _, states = run_steps(remember, count, state, rows[0], self.on_grid(length))
        options = self.on_grid(length, reverse=True, progress=progress)
        return run_steps(step_back, count, adjoints, (states, rows), options)

    def _step(self, inputs: Arrays) -> list[Any]:
        return core.jaxpr_as_fun(self.jaxpr)(*(inputs[i] for i in range(len(inputs))))

    def _following(self, state: Arrays, x: Arrays) -> Arrays:
        """The next state, without the step's outputs or its prints."""
        inputs = {**self.consts, **state, **x}
        outputs = as_graph(self.jaxpr)[1][: self.loop.carries]
        return dict(zip(sorted(state), _evaluate(outputs, inputs)))


def _in_segments(
    sweeps: _Sweeps,
    budget: checkpoints.Budget,
    count: Any,
    initial: Arrays,
    rows: tuple[Arrays, Arrays],
    adjoints: Adjoints,
) -> tuple[Adjoints, Arrays]:
    size, length = budget.segment, sweeps.loop.length
    most = None if length is None else ceil_div(length, size)
    rows = jax.tree.map(lambda array: _grouped(array, size), rows)

    def advance(state: Arrays, start: Any, stop: Any) -> Arrays:
        if not rows[0]:
            return sweeps.forward((stop - start) * size, length, state, {})

        def one_segment(carry: tuple[Arrays, Any], _: None) -> tuple[tuple[Arrays, Any], None]:
            state, index = carry
            return (sweeps.forward(size, size, state, _row(rows[0], index)), index + 1), None

        options = sweeps.options(most)
        (state, _), _ = run_steps(one_segment, stop - start, (state, start), None, options)
        return state

    def reverse_segment(carry: Any, segment_rows: Any) -> tuple[Any, Arrays]:
        adjoints, stack, starts, filled, index = carry
        starts, top = checkpoints.fill_stack(starts, filled, index)

        def push(carry: tuple[Arrays, Any], _: None) -> tuple[tuple[Arrays, Any], None]:
            stack, slot = carry
            state = advance(_row(stack, slot), starts[slot], starts[slot + 1])
            return (_with_row(stack, slot + 1, state), slot + 1), None

        pushes = sweeps.options(budget.slots)
        (stack, _), _ = run_steps(push, top - filled, (stack, filled), None, pushes)
        state = advance(_row(stack, top), starts[top], index)
        steps = jnp.minimum(count - index * size, size)
        adjoints, by_row = sweeps.backward(steps, size, state, segment_rows, adjoints)
        top = jnp.where(starts[top] == index, top - 1, top)
        return (adjoints, stack, starts, top, index - 1), by_row

    segments = ceil_div(count, size)
    stack = {i: jnp.broadcast_to(x, (budget.slots, *x.shape)) for i, x in initial.items()}
    carry = adjoints, stack, jnp.zeros(budget.slots, jnp.int32), jnp.int32(0), segments - 1
    options = sweeps.options(most, reverse=True, progress=sweeps.progress)
    (adjoints, *_), by_row = run_steps(reverse_segment, segments, carry, rows, options)
    return adjoints, {i: lax.collapse(x, 0, 2)[:length] for i, x in by_row.items()}


def _grouped(array: Any, size: int) -> Any:
    """Rows in groups of `size`. The last group is filled out with rows that are never read."""
    if spare := -len(array) % size:
        array = jnp.concatenate([array, jnp.broadcast_to(array[:1], (spare, *array.shape[1:]))])
    return array.reshape(len(array) // size, size, *array.shape[1:])


def _row(arrays: Arrays, index: Any) -> Arrays:
    return {i: lax.dynamic_index_in_dim(x, index, keepdims=False) for i, x in arrays.items()}


def _with_row(arrays: Arrays, index: Any, row: Arrays) -> Arrays:
    return {i: lax.dynamic_update_index_in_dim(x, row[i], index, 0) for i, x in arrays.items()}
