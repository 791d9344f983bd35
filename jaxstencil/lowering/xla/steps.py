"""A loop over time steps, one at a time. Each stencil in the step runs on its own back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxstencil._base import meshes
from jaxstencil._base.sizes import comparable
from jaxstencil._ir import graph
from jaxstencil._ir.graph import as_graph
from jaxstencil._ir.loop import Loop
from jaxstencil.lowering.chunks import counted_loop, in_chunks

# Copying an array smaller than this costs less than compiling the step again.
_SMALLEST_FIELD = 1024
_MOST_TIME_LEVELS = 7


def lower(count: Any, *arrays: Any, jaxpr: core.ClosedJaxpr, loop: Loop) -> list[Any]:
    consts = loop.inputs(arrays)[0]
    step = lambda carry, x: loop.outputs(core.jaxpr_as_fun(jaxpr)(*consts, *carry, *x))
    return with_step(step, count, arrays, jaxpr, loop)


def with_step(
    step: Any, count: Any, arrays: Sequence[Any], jaxpr: core.ClosedJaxpr, loop: Loop
) -> list[Any]:
    """`step(carry, x)` stands in for `jaxpr`. It is traced once, however often a trip calls it."""
    _, carry, xs = loop.inputs(arrays)
    y_types, together = loop.outputs(jaxpr.out_avals)[1], _steps_per_trip(jaxpr, loop)
    step = jax.jit(step, inline=True)
    run = lambda count, carry, xs, loop: repeat(step, count, carry, xs, y_types, loop, together)
    return in_chunks(run, count, carry, xs, loop)


def repeat(
    step: Any,
    count: Any,
    carry: Sequence[Any],
    xs: Sequence[Any],
    y_types: Sequence[Any],
    loop: Loop,
    together: int = 1,
) -> tuple[list[Any], list[Any]]:
    """Run `step(carry, x) -> (carry, y)` as `loop` says, with `together` steps in each trip."""

    def one_step(done: Any, state: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
        carry, ys = state
        row = count - 1 - done if loop.reverse else done
        carry, y = step(carry, [lax.dynamic_index_in_dim(x, row, keepdims=False) for x in xs])
        if together > 1:
            # Otherwise XLA fuses the steps, and computes each value once for every reader.
            carry, y = lax.optimization_barrier((carry, y))
        return list(carry), [lax.dynamic_update_index_in_dim(a, b, row, 0) for a, b in zip(ys, y)]

    state = list(carry), [meshes.zero_rows(loop.length or 0, aval) for aval in y_types]
    return counted_loop(count, one_step, state, min(together, loop.length or together))


def _steps_per_trip(jaxpr: core.ClosedJaxpr, loop: Loop) -> int:
    """One more than the number of time levels, such as 3 for `(u, previous)`."""
    inputs, outputs = as_graph(jaxpr)
    fields = [i for i in range(loop.carries) if comparable(outputs[i].aval.size) >= _SMALLEST_FIELD]
    is_nested = lambda eqn: isinstance(eqn.params.get("loop"), Loop)
    if not fields or any(graph.contains(eqn, is_nested) for eqn in jaxpr.jaxpr.eqns):
        return 1
    carried = loop.inputs(inputs)[1]
    older = {i: carried.index(outputs[i]) for i in fields if outputs[i] in carried}

    def levels(i: int) -> int:
        seen = {i}
        while i in older and older[i] not in seen:
            seen.add(i := older[i])
        return len(seen)

    return min(max(map(levels, fields)), _MOST_TIME_LEVELS) + 1
