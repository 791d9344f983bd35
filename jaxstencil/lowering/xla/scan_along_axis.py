"""A recurrence as one loop around a batched step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._ir import graph
from jaxstencil._ir.placement import without_types
from jaxstencil._ir.recurrence import Layout, Recurrence, lane_sharding, spread
from jaxstencil.lowering.xla.rounding import unfused


def lower(*arrays: Any, recurrence: Recurrence) -> list[Any]:
    sharding = lane_sharding(recurrence, list(map(jax.typeof, arrays)))
    mesh = sharding(()).mesh
    if not mesh.explicit_axes:
        return _loop(recurrence, arrays)
    # Not every operation of a step has a rule for the type of its result on such a mesh.
    splits = list(map(sharding, recurrence.result_layouts))
    return without_types(lambda *arrays: _loop(recurrence, arrays), mesh, splits, *arrays)


def _loop(recurrence: Recurrence, arrays: Sequence[Any]) -> list[Any]:
    domain, count = recurrence.domain, len(recurrence.updates)
    layouts = [domain.lane_axes] * count + list(recurrence.layouts[count:])
    hidden_zero = lax.optimization_barrier(np.int32(0))
    step_all_lanes = _batched_step(recurrence, layouts, hidden_zero)
    # XLA would replace a loop of one step by its body, and then round it differently, by fusing
    # it with what lies around. So that loop gets room for two steps, and a hidden count.
    room, steps = (2, hidden_zero + 1) if domain.length == 1 else (domain.length, domain.length)

    def time_first(x: Any, layout: Layout) -> Any:
        x = jnp.moveaxis(x, layout.index(domain.axis), 0)
        return x if x.shape[0] == room else jnp.concatenate([x, x])

    streams = {i: time_first(arrays[i], x) for i, x in enumerate(layouts) if domain.axis in x}

    def step(done: Any, carried: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
        states, outputs = carried
        time = domain.length - 1 - done if domain.reverse else done
        at_time = {"axis": 0, "allow_negative_indices": False}
        inputs = [
            lax.dynamic_index_in_dim(streams[i], time, keepdims=False, **at_time)
            if i in streams
            else arrays[i]
            for i in range(count, len(arrays))
        ]
        results = step_all_lanes([*states, *inputs])
        return results[:count], [
            lax.dynamic_update_index_in_dim(ys, y, time, **at_time)
            for ys, y in zip(outputs, results[count:])
        ]

    initial = [
        spread(x, layout, domain, domain.lane_axes)
        for x, layout in zip(arrays[:count], recurrence.layouts)
    ]
    blank = [
        time_first(jnp.zeros(y.shape, y.dtype), domain.axes) for y in recurrence.results[count:]
    ]
    with jax.disable_jit(False):
        final, outputs = lax.fori_loop(0, steps, step, (initial, blank))
    return [*final, *(jnp.moveaxis(ys[: domain.length], 0, domain.axis) for ys in outputs)]


def _batched_step(
    recurrence: Recurrence, layouts: Sequence[Layout], zero: Any
) -> Callable[..., list[Any]]:
    """The step for all lanes, of operands that have lost their time axis."""

    def step(items: Sequence[Any]) -> list[Any]:
        apply = unfused(recurrence.body, zero)
        return graph.evaluate(recurrence.body, lambda value: items[value.label], apply=apply)

    lane_axes = recurrence.domain.lane_axes
    for k, axis in reversed(list(enumerate(lane_axes))):
        remaining = [[other for other in layout if other in lane_axes[k:]] for layout in layouts]
        dims = [axes.index(axis) if axis in axes else None for axes in remaining]
        step = jax.vmap(step, (dims,), axis_size=recurrence.domain.shape[axis])
    return step
