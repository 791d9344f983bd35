"""Leading batch axes: how batching rules add them, and how they are sharded.

They stay real axes, outside any strides, so that XLA can split them between devices.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jaxstencil._base import meshes


def batch_shape(operands: Sequence[Any], rank: int) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(x.shape[:rank] for x in operands))


def batched_aval(
    operands: Sequence[Any], batch: Sequence[int], rest: Sequence[int], dtype: Any
) -> Any:
    """A result whose batch axes are sharded as those of the operands are."""
    aval = meshes.result_aval(operands, (*batch, *rest), dtype)
    spec, mesh = [None] * aval.ndim, aval.sharding.mesh
    for operand in operands:
        for axis, (size, names) in enumerate(zip(batch, operand.sharding.spec)):
            if names is not None and operand.shape[axis] == size:
                spec[axis], mesh = names, operand.sharding.mesh
    return aval.update(sharding=jax.NamedSharding(mesh, jax.P(*spec)))


def with_new_axis(arrays: Sequence[Any], dims: Sequence[int | None]) -> list[Any]:
    """The operands of a batching rule, with the mapped axis first, or else one of size 1."""
    return [x[None] if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(arrays, dims)]


def mapped_first(arrays: Sequence[Any], dims: Sequence[int | None]) -> list[Any]:
    """The same, except that an operand that is not mapped gains no axis."""
    return [jnp.moveaxis(x, dim, 0) if dim else x for x, dim in zip(arrays, dims)]


def in_front(axis: Any, array: Any, dim: int | None) -> Any:
    """One operand with the mapped axis first, broadcast along it if it is not mapped."""
    return batching.bdim_at_front(array, dim, axis.size, axis.explicit_mesh_axis)


def summed_to(x: Any, shape: Sequence[int]) -> Any:
    """The transpose of broadcasting from `shape`."""
    axes = tuple(axis for axis, size in enumerate(shape) if size != x.shape[axis])
    return x.sum(axes, dtype=x.dtype, keepdims=True) if axes else x


def whole_along(x: Any, axes: Container[int]) -> Any:
    """`x`, with no explicit sharding along these axes."""
    sharding = jax.typeof(x).sharding
    spec = [None if axis in axes else names for axis, names in enumerate(sharding.spec)]
    if spec == list(sharding.spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.P(*spec)))


def whole_after(x: Any, rank: int) -> Any:
    """`x`, with no explicit sharding after its `rank` batch axes."""
    return whole_along(x, range(rank, jnp.ndim(x)))


def sharded_like(x: Any, aval: Any) -> Any:
    is_alike = jax.typeof(x).sharding.spec == aval.sharding.spec
    return x if is_alike else jax.sharding.reshard(x, aval.sharding)
