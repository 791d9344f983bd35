"""`shard`: the stencils that a function calls run on the shards of a mesh."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxstencil._api.arguments.checks import check_function
from jaxstencil._ir.kernel import Kernel
from jaxstencil._ir.placement import Placed, Placement
from jaxstencil.primitives.stencil import apply_kernel

# JAX keys its caches on this, so a function that was jitted outside `shard` is traced again inside.
_sharding = jax.make_user_context(None)


def shard(fun: Callable[..., Any], mesh: Mesh, spec: PartitionSpec) -> Callable[..., Any]:
    """`fun`, with every stencil that it calls split between the devices of `mesh`.

    Each device runs the stencil's own back end on its shard, and exchanges halos with its
    neighbours. `iterate` and `scan` exchange one deep halo for several steps.

    Args:
        fun: a stencil, or any function that calls stencils. It takes and gives whole arrays.
        mesh: a `jax.sharding.Mesh`.
        spec: which axes of the mesh split each axis of the grid, such as `jax.P("x", "y")`.
    """
    check_function(fun, "fun")
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh; got {mesh!r}.")
    if not isinstance(spec, PartitionSpec) or PartitionSpec.UNCONSTRAINED in spec:
        raise TypeError(f"spec must name mesh axes or None, as in jax.P('x', None); got {spec!r}.")
    names = [name for entry in Placement.of_spec(mesh, spec, len(spec)).names for name in entry]
    if not set(names) <= set(mesh.axis_names) or len(set(names)) < len(names):
        raise ValueError(f"spec may name each of {mesh.axis_names} once, got {spec}.")
    if mesh.explicit_axes and mesh.auto_axes:
        raise ValueError("mesh has both explicit and automatic axes. Make them all of one type.")
    return functools.update_wrapper(_Sharded(fun, NamedSharding(mesh, spec)), fun, updated=())


class _Sharded:
    def __init__(self, fun: Callable[..., Any], sharding: NamedSharding):
        self._fun, self._sharding = fun, sharding

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with _sharding(self._sharding):
            return self._fun(*args, **kwargs)


def apply_placed(kernel: Kernel, arrays: Sequence[Any], backend: str) -> list[Any]:
    """Apply a kernel as the innermost `shard` says, if there is one."""
    if (sharding := _sharding.value) is None or jax.sharding.get_abstract_mesh().manual_axes:
        return apply_kernel(kernel, arrays, backend=backend)
    mesh, rank = sharding.mesh, len(kernel.shape)
    placement = Placement.of_spec(mesh, sharding.spec, rank)

    def constrained(array: Any, axes: Sequence[int]) -> Any:
        wanted = NamedSharding(mesh, placement.spec(axes, rank))
        return jax.lax.with_sharding_constraint(array, wanted)

    def resharded(array: Any, axes: Sequence[int]) -> Any:
        split = placement.split(rank)
        if any(size % placement.shards(split.get(k, ())) for k, size in zip(axes, array.shape)):
            raise ValueError(
                f"An array of shape {array.shape} does not split evenly as {sharding.spec} over "
                f"{dict(mesh.shape)}. Pad it, or use a mesh with AxisType.Auto axes."
            )
        wanted = NamedSharding(mesh, placement.spec(axes, rank))
        # `reshard` changes only the type. `out_shardings` tells an outer `jit` the devices too.
        return jax.jit(lambda x: jax.sharding.reshard(x, wanted), out_shardings=wanted)(array)

    if mesh.auto_axes:
        results = apply_kernel(kernel, arrays, backend=Placed(backend, placement))
        return list(map(constrained, results, kernel.kept))
    return apply_kernel(kernel, list(map(resharded, arrays, kernel.operand_axes)), backend=backend)
