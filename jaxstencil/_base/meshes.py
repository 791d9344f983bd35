"""What an array's type says about devices: its mesh, and the `shard_map` axes that it varies on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core


def varying_axes(aval: Any) -> frozenset[Any]:
    """The `shard_map` axes along which a value differs between devices."""
    return aval.manual_axis_type.varying


def vary(array: Any, axes: Iterable[Any]) -> Any:
    """Cast an array to vary along those `shard_map` axes too."""
    missing = frozenset(axes) - varying_axes(jax.typeof(array))
    return lax.pcast(array, tuple(missing), to="varying") if missing else array


def varying_like(array: Any, like: Any) -> Any:
    """Cast `array` to vary along every `shard_map` axis that `like`, an array or a type, does."""
    aval = like if isinstance(like, jax.core.ShapedArray) else jax.typeof(like)
    return vary(array, varying_axes(aval))


def off_mesh() -> contextlib.AbstractContextManager[Any]:
    """Trace code for one cell, so that it can run under any kind of mesh axis."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.manual_axes:
        return contextlib.nullcontext()
    return without_mesh()


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def on_current_mesh(array: Any, spec: Any = ()) -> Any:
    """Cast an array between a mesh with explicit axes and the same mesh with automatic ones."""
    mesh, own = jax.sharding.get_abstract_mesh(), jax.typeof(array).sharding.mesh
    if mesh.empty or ((own.empty or own == mesh) and not any(spec)):
        return array
    return jax.sharding.reshard(array, jax.NamedSharding(mesh, jax.P(*spec)))


def on_mesh_of(array: Any, aval: Any) -> Any:
    """The same cast, to the mesh and the split of a type."""
    if not isinstance(array, jax.Array) or aval.sharding.mesh.empty:
        return array
    if jax.typeof(array).sharding.mesh == aval.sharding.mesh:
        return array
    with jax.sharding.use_abstract_mesh(aval.sharding.mesh):
        return on_current_mesh(array, aval.sharding.spec)


def mesh_of(eqn: core.JaxprEqn) -> contextlib.AbstractContextManager[Any]:
    """The mesh under which an equation was traced."""
    with eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
    return contextlib.nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh)


def on_mesh(aval: Any, mesh: Any) -> Any:
    """The type of a constant names no mesh, and so cannot yet be split or vary along its axes."""
    if not aval.sharding.mesh.empty:
        return aval
    return aval.update(sharding=jax.sharding.NamedSharding(mesh, aval.sharding.spec))


def with_varying_axes(aval: Any, axes: frozenset[Any]) -> Any:
    if axes:
        aval = on_mesh(aval, jax.sharding.get_abstract_mesh())
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=axes))


def vary_together(arrays: Sequence[Any]) -> list[Any]:
    """Cast arrays to vary along the same `shard_map` axes, so that cotangents get summed."""
    union = frozenset().union(*(varying_axes(jax.typeof(array)) for array in arrays))
    return [vary(array, union) for array in arrays]


def result_aval(operands: Sequence[Any], shape: Sequence[int], dtype: Any) -> Any:
    """An unsharded result that varies along the `shard_map` axes that the operands do."""
    if not operands:
        return jax.core.ShapedArray(tuple(shape), dtype)
    like = operands[0]
    sharding = like.sharding.update(spec=jax.sharding.PartitionSpec(*[None] * len(shape)))
    return like.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def unvarying(aval: Any) -> Any:
    return with_varying_axes(aval, frozenset())


def scattered(array: Any, indices: Any, values: Any, *, is_unique: bool) -> Any:
    """`array.at[indices].set(values)`, which drops what is out of range.

    The result is laid out as the array is, which JAX cannot infer on explicit axes.
    """
    mesh = jax.sharding.get_abstract_mesh()
    layout = jax.typeof(array).sharding.spec if mesh.explicit_axes else None
    return array.at[indices].set(
        values,
        mode="drop",
        unique_indices=is_unique,
        wrap_negative_indices=False,
        out_sharding=layout,
    )


def zero_rows(rows: int, row: Any) -> Any:
    """A stack of zeros, each split as the type `row` is, whether or not a mesh has been set."""
    stacked: Any = core.unmapped_aval(rows, 0, row)
    if not any(stacked.sharding.spec):
        return jnp.zeros(stacked.shape, stacked.dtype)
    with jax.sharding.use_abstract_mesh(stacked.sharding.mesh):
        return jnp.zeros(stacked.shape, stacked.dtype, out_sharding=stacked.sharding)
