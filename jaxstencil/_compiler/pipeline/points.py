"""Recognises operations on a few cells of a field, and finds which cells those are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxstencil._base import compat, meshes
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.pipeline.roles import Role, Roles
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.index import Indices

_FEW = 4096
READS = frozenset({"gather", "slice", "dynamic_slice"})
WRITES = {
    "scatter-add": "add",
    "scatter-sub": "sub",
    "scatter": "set",
    "dynamic_update_slice": "set",
    "pad": "set",
}


def parts_of_write(step: Step) -> tuple[Value, Value, Sequence[Value]]:
    """The field that is written to, the values written, and what says where."""
    if step.name == "pad":
        return step.inputs[1], step.inputs[0], ()
    if step.name == "dynamic_update_slice":
        return step.inputs[0], step.inputs[1], step.inputs[2:]
    return step.inputs[0], step.inputs[2], step.inputs[1:2]


def check(roles: Roles, step: Step, values: Value, indices: Sequence[Value]) -> None:
    """Decline unless `values` are read from, or written to, a few fixed cells."""
    params, reason = step.eqn.params, None
    is_cropped = step.name == "pad" and min(map(min, params["padding_config"])) < 0
    if step.name == "scatter" and params["update_jaxpr"] is not None:
        reason = "the step changes points with `.at[...].apply`"
    elif is_cropped or not 0 < values.aval.size <= max(_FEW, math.prod(roles.shape) // 8):
        reason = f"`{step.name}` touches much of a field"
    elif any(roles[index] != Role.FIXED for index in indices):
        reason = f"the indices of `{step.name}` change from step to step"
    if reason:
        raise Unsupported(compat.located(reason, step.eqn))


def on_plane(step: Step, grid: Sequence[int], plane: Indices, *indices: Any) -> Any:
    """The flat index on the grid of each point, or -1 if it is not in this plane of its array."""
    shape = _field_shape(step)
    elements = flat(step, *indices)
    cells, is_here = jnp.zeros_like(elements), elements >= 0
    for dim, index in enumerate(plane):
        place = elements // math.prod(shape[dim + 1 :]) % shape[dim]
        if index.axis is None:
            is_here &= place == index.offset
        else:
            cells += (place - index.offset) * math.prod(grid[index.axis + 1 :])
    return jnp.where(is_here, cells, -1)


def _field_shape(step: Step) -> tuple[int, ...]:
    return (step.inputs[0].aval if step.name in READS else step.avals[0]).shape


def flat(step: Step, *indices: Any) -> Any:
    shape = _field_shape(step)
    with meshes.mesh_of(step.eqn):
        return _cells(step, shape, list(map(meshes.on_current_mesh, indices))).ravel()


def _cells(step: Step, shape: Sequence[int], indices: Sequence[Any]) -> Any:
    """The flat index of the cell behind each value that is read or written, or -1 if none is.

    It reads an array of indices as the operation reads a field. XLA never builds that array.
    """
    dtype = jnp.int32 if math.prod(shape) < 2**31 else jnp.int64
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    grid: Any = sum(
        lax.broadcasted_iota(dtype, shape, a) * stride for a, stride in enumerate(strides)
    )
    params = step.eqn.params
    if step.name == "gather":
        return step.eqn.primitive.bind(grid, *indices, **{**params, "fill_value": -1})
    if step.name in READS:
        return graph.bind_step(step, [grid, *indices])[0]
    written = parts_of_write(step)[1].aval.shape
    if step.name == "pad":
        return lax.slice(
            grid,
            [low for low, _, _ in params["padding_config"]],
            [size - high for size, (_, high, _) in zip(shape, params["padding_config"])],
            [gap + 1 for _, _, gap in params["padding_config"]],
        )
    if step.name == "dynamic_update_slice":
        return lax.dynamic_slice(grid, indices, written, allow_negative_indices=False)
    numbers = params["dimension_numbers"]
    window = iter(written[axis] for axis in numbers.update_window_dims)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    is_clipped = params["mode"] == lax.GatherScatterMode.CLIP
    return lax.gather(
        grid,
        indices[0],
        lax.GatherDimensionNumbers(
            numbers.update_window_dims,
            numbers.inserted_window_dims,
            numbers.scatter_dims_to_operand_dims,
            numbers.operand_batching_dims,
            numbers.scatter_indices_batching_dims,
        ),
        [1 if axis in single else next(window) for axis in range(len(shape))],
        mode="clip" if is_clipped else "fill",
        fill_value=-1,
    )
