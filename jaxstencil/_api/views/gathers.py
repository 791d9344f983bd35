"""Recognises `a[jnp.arange(n), k]`, in which row `i` of the result needs only row `i` of `a`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxstencil._ir.graph import Step, Value


def as_batched(step: Step) -> tuple[Callable[..., Any], list[Value]] | None:
    """The same gather with batching dimensions, and its arguments, if some indices only count."""
    (x, indices), params = step.inputs, step.eqn.params
    numbers = params["dimension_numbers"]
    if indices.step is None or indices.step.name != "concatenate" or numbers.operand_batching_dims:
        return None
    columns, last = indices.step.inputs, indices.aval.ndim - 1
    if indices.step.eqn.params["dimension"] != last or len(columns) != indices.aval.shape[last]:
        return None
    batch: dict[int, int] = {}
    for axis, column in zip(numbers.start_index_map, columns):
        dim = _counted_dim(column)
        if dim is None or dim == last or dim in batch.values():
            continue
        if axis in numbers.collapsed_slice_dims and column.aval.shape[dim] == x.aval.shape[axis]:
            batch[axis] = dim
    kept = {axis: c for axis, c in zip(numbers.start_index_map, columns) if axis not in batch}
    if not batch or not kept:
        return None
    batched = numbers._replace(
        collapsed_slice_dims=tuple(a for a in numbers.collapsed_slice_dims if a not in batch),
        start_index_map=tuple(kept),
        operand_batching_dims=tuple(sorted(batch)),
        start_indices_batching_dims=tuple(batch[axis] for axis in sorted(batch)),
    )

    def gather(x: Any, *columns: Any) -> Any:
        options = {name: params[name] for name in ("slice_sizes", "mode", "fill_value")}
        return lax.gather(x, lax.concatenate(columns, last), batched, **options)

    return gather, [x, *kept.values()]


def _counted_dim(value: Value) -> int | None:
    """The dimension along which the value is 0, 1, 2..., if it is the same along all others."""
    if (step := value.step) is None or value.aval.dtype not in (np.int32, np.int64):
        return None
    if step.name == "iota":
        return step.eqn.params["dimension"]
    if step.name == "convert_element_type":
        return _counted_dim(step.inputs[0])
    if step.name == "broadcast_in_dim" and (dim := _counted_dim(step.inputs[0])) is not None:
        moved = step.eqn.params["broadcast_dimensions"][dim]
        return moved if value.aval.shape[moved] == step.inputs[0].aval.shape[dim] else None
    # Indexing adds the length to negative indices, of which a count has none.
    if step.name == "select_n" and (test := step.inputs[0].step) and test.name == "lt":
        index, bound = test.inputs
        is_known = bound.constant is not None and not isinstance(bound.constant, jax.Array)
        is_zero = is_known and not np.any(bound.constant)
        return _counted_dim(index) if is_zero and index is step.inputs[1] else None
    return None
