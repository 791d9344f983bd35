"""The ring insert primitive: rows written into chosen slots of one array.

    storage [*batch, capacity, *item], rows [*batch, n, *item], slots int32 [*batch, n] -> storage

A slot is below `capacity`, or is `SKIP` (-1), and within one ring no other slot repeats. `masked`
is false if no slot is `SKIP`. Counting is left to the caller, so the primitive is linear in
`storage` and `rows` together, and its tangent and half of its adjoint are inserts again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jaxstencil._base import meshes
from jaxstencil.lowering import built_in, registry
from jaxstencil.primitives.batch_axes import in_front
from jaxstencil.primitives.fence import fence
from jaxstencil.primitives.ring_read import gather

ring_insert_p = registry.define_primitive("ring_insert", multiple_results=False)


def write_rows(storage: Any, rows: Any, slots: Any, *, masked: bool, backend: str) -> Any:
    """Bind the primitive, so that no back end ever sees an empty array."""
    if rows.size == 0:
        return storage
    operands = meshes.vary_together([storage, rows, slots])
    return ring_insert_p.bind(*operands, masked=masked, backend=backend)


def _abstract_eval(storage: Any, rows: Any, slots: Any, *, masked: bool, backend: str) -> Any:
    axis = slots.ndim - 1
    if (
        not 0 <= axis < storage.ndim
        or slots.shape[:axis] != storage.shape[:axis]
        or rows.shape != (*slots.shape, *storage.shape[axis + 1 :])
        or (rows.dtype, slots.dtype) != (storage.dtype, jnp.int32)
    ):
        raise TypeError(
            "ring_insert_p takes storage [*batch, capacity, *item], rows [*batch, n, *item] of the "
            f"same dtype, and int32 slots [*batch, n]; got {storage}, {rows} and {slots}."
        )
    return storage.update(weak_type=False)


def _batch(
    axis: Any, arrays: Sequence[Any], dims: Sequence[int | None], **params: Any
) -> tuple[Any, int | None]:
    if all(dim is None for dim in dims):
        return ring_insert_p.bind(*arrays, **params), None
    leading = [in_front(axis, array, dim) for array, dim in zip(arrays, dims)]
    return write_rows(*leading, **params), 0


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    storage, rows = map(ad.instantiate_zeros, tangents[:2])
    return ring_insert_p.bind(*primals, **params), write_rows(storage, rows, primals[2], **params)


def _transpose(cotangent: Any, storage: Any, rows: Any, slots: Any, **params: Any) -> list[Any]:
    """What lands on a written slot belongs to its row, and the rest to the old storage."""
    if isinstance(cotangent, ad.Zero):
        return [None, None, None]
    read = lambda ring, at: gather(ring, [at], masked=params["masked"])
    for _ in range(slots.ndim - 1):
        read = jax.vmap(read)
    slots, (taken,) = fence(slots, [read(cotangent, slots)])
    rest = None
    if ad.is_undefined_primal(storage):
        rest = write_rows(cotangent, jnp.zeros_like(taken), slots, **params)
    return [rest, taken if ad.is_undefined_primal(rows) else None, None]


ring_insert_p.def_abstract_eval(_abstract_eval)
batching.fancy_primitive_batchers[ring_insert_p] = _batch
ad.primitive_jvps[ring_insert_p] = _jvp
ad.primitive_transposes[ring_insert_p] = _transpose
built_in.register_xla(ring_insert_p, "ring_insert")
built_in.register_llvm(ring_insert_p, "ring_rows", "insert")
built_in.register_triton(ring_insert_p, "ring_insert")
