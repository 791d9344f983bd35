"""A ring insert in plain JAX, in the forms that XLA updates in place."""

from __future__ import annotations

from typing import Any

import jax
from jax import lax


def lower(storage: Any, rows: Any, slots: Any, *, masked: bool) -> Any:
    write = _update_slice if slots.shape == (1,) and not masked else _scatter
    sharding = jax.typeof(storage).sharding
    if sharding.mesh.explicit_axes:
        # The result is laid out as the storage is, which JAX cannot infer for a scatter.
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            return jax.sharding.auto_axes(write, out_sharding=sharding)(storage, rows, slots)
    return write(storage, rows, slots)


def _update_slice(storage: Any, rows: Any, slots: Any) -> Any:
    return lax.dynamic_update_slice_in_dim(
        storage, rows, slots.reshape(()), 0, allow_negative_indices=False
    )


def _scatter(storage: Any, rows: Any, slots: Any) -> Any:
    axis = slots.ndim - 1
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(axis + 1, rows.ndim)),
        inserted_window_dims=(axis,),
        scatter_dims_to_operand_dims=(axis,),
        operand_batching_dims=tuple(range(axis)),
        scatter_indices_batching_dims=tuple(range(axis)),
    )
    # A skipped row's slot is out of bounds, so it is dropped.
    return lax.scatter(storage, slots[..., None], rows, numbers, unique_indices=True, mode="drop")
