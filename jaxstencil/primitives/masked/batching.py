"""Batching rules of the masked primitives."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import batching

from jaxstencil._base import compat
from jaxstencil._ir import jaxprs
from jaxstencil._ir.control.flow import Flow, Loop, Rewind, Switch, While
from jaxstencil._ir.control.lanes import Axis, Lanes
from jaxstencil._ir.jaxprs import call, split
from jaxstencil.primitives.batch_axes import mapped_first
from jaxstencil.primitives.masked import derivatives
from jaxstencil.primitives.masked.binding import bind, masked_tangent_p

Dims = Sequence[int | None]
Batched = tuple[list[Any], list[int | None]]


def batch(
    axis_data: Any, arrays: Sequence[Any], dims: Dims, *, flow: Flow, lanes: Lanes, backend: str
) -> Batched:
    batched = [dim is not None for dim in dims]
    is_collective = _uses_axis(flow, axis_data)
    if not any(batched) and not is_collective:
        return bind(flow, arrays, lanes, backend), [None] * len(flow.results)
    arrays = mapped_first(arrays, dims)
    # A lone branch is there so that its code is compiled for a lane.
    is_choice = isinstance(flow, Switch) and len(flow.jaxprs) > 1
    if is_collective or (is_choice and not batched[0] and not lanes.axes):
        return _as_one_lane(axis_data, arrays, batched, flow, lanes, backend)
    results = bind(flow, arrays, lanes.within(_axis(axis_data, arrays), batched), backend)
    if lanes.pooled:
        return results, [None if i in lanes.pooled else 0 for i in range(len(results))]
    if axis_data.size == 0 or axis_data.explicit_mesh_axis is not None:
        return results, [0] * len(results)
    # What is the same in every lane stays unbatched, as it does in JAX's own loops.
    varies = flow.follow([frozenset([0] if flag else []) for flag in batched])
    return (
        [x if flag else lax.index_in_dim(x, 0, keepdims=False) for x, flag in zip(results, varies)],
        [0 if flag else None for flag in varies],
    )


def batch_tangent(axis_data: Any, arrays: Sequence[Any], dims: Dims, **params: Any) -> Batched:
    batched = [dim is not None for dim in dims]
    if _uses_axis(params["flow"], axis_data):
        expanded = lambda *xs: derivatives.tangents(*xs, **params)
        results = _vmap(expanded, axis_data, batched)(*mapped_first(arrays, dims))
    elif any(batched):
        params["lanes"] = params["lanes"].within(_axis(axis_data, arrays), batched)
        results = masked_tangent_p.bind(*mapped_first(arrays, dims), **params)
    else:
        results = masked_tangent_p.bind(*arrays, **params)
        return results, [None] * len(results)
    return results, [0] * len(results)


def _as_one_lane(
    axis_data: Any, arrays: list[Any], batched: list[bool], flow: Flow, lanes: Lanes, backend: str
) -> Batched:
    """Put the batch inside the flow's code, for lanes that all go the same way or must meet."""
    agreed = None if batched[0] else _batched_code(flow, axis_data, batched[1:])
    if agreed is None:
        return _unmasked(axis_data, arrays, batched, flow, lanes, backend)
    flow, inputs, outputs = agreed
    arrays = [
        x if not needed else jnp.moveaxis(_with_axis(x, has, axis_data), 0, len(axes))
        for x, has, needed, axes in zip(arrays, batched, [False, *inputs], lanes.operands)
    ]
    dims = [len(axes) if flag else None for axes, flag in zip(lanes.results, outputs)]
    return bind(flow, arrays, lanes, backend), dims


def _batched_code(
    flow: Flow, axis_data: Any, inputs: list[bool]
) -> tuple[Flow, list[bool], list[bool]] | None:
    """The flow for a whole batch and what it has batched, or None if its test differs by lane."""
    if isinstance(flow, Switch):
        each = [compat.batch_jaxpr(branch, axis_data, inputs)[1] for branch in flow.jaxprs]
        outputs = list(map(any, zip(*each)))
        for_batch = lambda branch: compat.batch_jaxpr(branch, axis_data, inputs, outputs)[0]
        return flow.map_jaxprs(for_batch), inputs, outputs

    def settled(jaxpr: Any, fixed: list[bool], carry: list[bool]) -> tuple[Any, list[bool]]:
        while True:
            least = carry + [False] * (len(jaxpr.out_avals) - len(carry))
            whole, outputs = compat.batch_jaxpr(jaxpr, axis_data, fixed + carry, least)
            if list(outputs[: len(carry)]) == carry:
                return whole, list(outputs)
            carry = list(outputs[: len(carry)])

    assert isinstance(flow, Loop)
    consts, state, carry = split(inputs, len(flow.consts), len(flow.state))
    body, state = settled(flow.body, consts, state)
    other, outputs = settled(flow.jaxprs[1], consts + state, carry)
    whole = dataclasses.replace(flow, jaxprs=(body, other))
    if isinstance(flow, Rewind):
        return whole, consts + state + outputs[: len(carry)], outputs
    return None if outputs[0] else (whole, consts + state, state)


def _unmasked(
    axis_data: Any, arrays: list[Any], batched: list[bool], flow: Flow, lanes: Lanes, backend: str
) -> Batched:
    """Every lane takes part in a collective, so none can sit out."""
    warnings.warn(
        f"A branch or loop uses a collective over the vmap axis {axis_data.name!r}, so it runs on "
        "every lane, as it does under jax.vmap, and is not masked. Move the collective outside it.",
        stacklevel=2,
    )
    if isinstance(flow, Rewind):
        raise ValueError(
            f"Cannot differentiate a loop that uses a collective over the vmap axis "
            f"{axis_data.name!r} while its lanes stop at different times. Make cond_fun the same "
            "in every lane, for example with lax.pmax."
        )

    def one_lane(control: Any, *operands: Any) -> list[Any]:
        if isinstance(flow, Switch):
            options = zip(*(call(branch, *operands) for branch in flow.jaxprs))
            return [lax.select_n(control, *each) for each in options]
        assert isinstance(flow, While)
        return _run_while_any(flow, axis_data.name, control, operands, backend)

    def all_lanes(*operands: Any) -> list[Any]:
        results = lanes.map(one_lane, lanes.operands)(*operands)
        return [lanes.summed(x, lanes.all, axes) for x, axes in zip(results, lanes.results)]

    results = _vmap(all_lanes, axis_data, batched)(*arrays)
    return results, [0] * len(results)


def _run_while_any(
    loop: While, name: Any, mask: Any, operands: Sequence[Any], backend: str
) -> list[Any]:
    is_live = lambda mask, xs: mask[0] & call(loop.test, *xs)[0]

    def body(mask: Any, xs: Any) -> list[Any]:
        live, old = is_live(mask, xs), xs[len(loop.consts) :]
        return [lax.select(live, *pair) for pair in zip(call(loop.body, *xs), old)]

    test = lambda mask, xs: [lax.pmax(is_live(mask, xs).astype(np.int32), name) > 0]
    parts = [jaxprs.trace(fun, [jax.typeof(mask)], loop.body.in_avals) for fun in (body, test)]
    together = dataclasses.replace(loop, jaxprs=tuple(parts))
    return bind(together, [np.True_, mask, *operands], None, backend)


def _uses_axis(flow: Flow, axis_data: Any) -> bool:
    names = set(map(compat.axis_of_effect, flow.effects)) - {None}
    return axis_data.name in names


def _axis(axis_data: Any, arrays: Sequence[Any]) -> Axis:
    if axis_data.explicit_mesh_axis is None:
        return Axis(axis_data.size, axis_data.spmd_name)
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    mesh = next(mesh for mesh in meshes if not mesh.empty)
    return Axis(axis_data.size, axis_data.spmd_name, axis_data.explicit_mesh_axis, mesh)


def _with_axis(x: Any, has_it: bool, axis_data: Any) -> Any:
    return x if has_it else batching.broadcast(x, axis_data.size, 0, axis_data.explicit_mesh_axis)


def _vmap(fun: Callable[..., Any], axis_data: Any, batched: Sequence[bool]) -> Callable[..., Any]:
    return jax.vmap(
        fun,
        tuple(0 if flag else None for flag in batched),
        axis_name=axis_data.name,
        axis_size=axis_data.size,
        spmd_axis_name=axis_data.spmd_name,
    )
