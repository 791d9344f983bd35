"""Batching. A batched loop repeats the batched step, whose stencils have one more axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import batching

from jaxstencil._base import compat
from jaxstencil._ir.loop import Loop
from jaxstencil.primitives.batch_axes import in_front
from jaxstencil.primitives.steps.primitive import bind, run_steps, steps_p


def batch(
    axis: Any,
    operands: Sequence[Any],
    dims: Sequence[int | None],
    *,
    jaxpr: core.ClosedJaxpr,
    loop: Loop,
    backend: str,
) -> tuple[list[Any], list[int | None]]:
    (count, *arrays), (count_dim, *array_dims) = operands, dims
    if count_dim is not None:
        return _lane_by_lane(axis.size, lambda n, *xs: bind(n, xs, jaxpr, loop), operands, dims)
    batched = [dim is not None for dim in array_dims]
    while True:
        consts, carried, xs = loop.inputs(batched)
        forced = carried + [False] * (len(jaxpr.out_avals) - loop.carries)
        mapped, results = compat.batch_jaxpr(jaxpr, axis, batched, forced)
        if (grown := [*consts, *results[: loop.carries], *xs]) == batched:
            break
        batched = grown
    for i, dim in enumerate(array_dims):
        if batched[i]:
            arrays[i] = jnp.moveaxis(
                in_front(axis, arrays[i], dim), 0, int(i >= len(consts + carried))
            )
    dims = [int(i >= loop.carries) if is_batched else None for i, is_batched in enumerate(results)]
    return bind(count, arrays, mapped, loop), dims


def _lane_by_lane(
    size: int, fun: Callable[..., list[Any]], operands: Sequence[Any], dims: Sequence[int | None]
) -> tuple[list[Any], list[int | None]]:
    """Lanes with different numbers of steps run in turn, so that none takes a step too many."""
    lanes = [None if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims)]

    def one_lane(_: None, lane: Sequence[Any]) -> tuple[None, list[Any]]:
        return None, fun(*(x if own is None else own for x, own in zip(operands, lane)))

    _, results = run_steps(one_lane, size, None, lanes, Loop(length=size))
    return results, [0] * len(results)


batching.fancy_primitive_batchers[steps_p] = batch
