"""Rows read from chosen slots of one ring's storage.

It is a gather, and a primitive only so that a large one can run as native code, which fetches rows
ahead of their use. Batched and tangent reads are JAX's own gather.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jaxstencil._base import meshes
from jaxstencil.lowering import built_in, registry

SKIP = -1

# Short of either, waiting for memory costs less than loading and calling native code.
_LEAST_ROWS = 64
_LEAST_STORAGE_BYTES = 8 << 20

_ring_read_p = registry.define_primitive("ring_read", multiple_results=False)


def read_rows(storage: Any, slots: Any, *, masked: bool) -> Any:
    """`storage[slots]`, for int32 slots in range. If `masked`, a slot of `SKIP` reads zeros."""
    if (
        slots.size < _LEAST_ROWS
        or jax.dtypes.issubdtype(storage.dtype, jax.dtypes.extended)
        or storage.size * storage.dtype.itemsize < _LEAST_STORAGE_BYTES
        or jax.typeof(storage).sharding.mesh.explicit_axes
    ):
        return gather(storage, slots, masked=masked)
    operands = meshes.vary_together([storage, slots])
    return _ring_read_p.bind(*operands, masked=masked, backend="auto")


def gather(storage: Any, slots: Any, *, masked: bool) -> Any:
    in_range = jnp.maximum(slots, 0) if masked else slots
    rows = storage.at[in_range].get(mode="promise_in_bounds", wrap_negative_indices=False)
    if not masked:
        return rows
    wanted = jnp.expand_dims(slots != SKIP, range(slots.ndim, rows.ndim))
    return jnp.where(wanted, rows, jnp.zeros_like(rows))


def _abstract_eval(storage: Any, slots: Any, *, masked: bool, backend: str) -> Any:
    return meshes.result_aval([storage], (*slots.shape, *storage.shape[1:]), storage.dtype)


def _batch(arrays: Sequence[Any], dims: Sequence[Any], *, masked: bool, backend: str) -> Any:
    return jax.vmap(functools.partial(gather, masked=masked), tuple(dims))(*arrays), 0


def _tangent(tangent: Any, storage: Any, slots: Any, *, masked: bool, backend: str) -> Any:
    return gather(tangent, slots, masked=masked)


def _transpose(cotangent: Any, storage: Any, slots: Any, *, masked: bool, backend: str) -> Any:
    read = lambda linear: gather(linear, slots, masked=masked)
    return *jax.linear_transpose(read, storage.aval)(ad.instantiate_zeros(cotangent)), None


_ring_read_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[_ring_read_p] = _batch
ad.defjvp(_ring_read_p, _tangent, None)
ad.primitive_transposes[_ring_read_p] = _transpose
registry.register_lowering(_ring_read_p, "xla", gather)
built_in.register_llvm(_ring_read_p, "ring_rows", "read")
