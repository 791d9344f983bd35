"""Picks cells from a box by indices that depend on data, with an adjoint that can be a loop."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._compiler.scalar.as_sums import sum_at

_MOST_UNROLLED = 16
# Each pick is a sum of its own, since an adjoint can share only scalars between cells.
_MOST_PICKS = 64


def picked(box: Any, indices: Sequence[Any]) -> Any:
    """`box[*indices]`, for indices of one shape that are in bounds."""
    choices, trailing = box.shape[: len(indices)], box.shape[len(indices) :]
    shape = indices[0].shape + trailing
    if math.prod(choices) <= _MOST_UNROLLED or math.prod(shape) > _MOST_PICKS:
        return box.at[tuple(indices)].get(mode="promise_in_bounds")
    pick = _with_summed_tangent if jnp.issubdtype(box.dtype, jnp.inexact) else _cell
    values = [
        pick(box[(..., *element)], [index[place] for index in indices])
        for place in np.ndindex(indices[0].shape)
        for element in np.ndindex(trailing)
    ]
    return jnp.stack(values).reshape(shape) if shape else values[0]


def _cell(box: Any, indices: Sequence[Any]) -> Any:
    starts = [index.astype("int32") for index in indices]
    return lax.dynamic_slice(box, starts, [1] * box.ndim, allow_negative_indices=False).reshape(())


_with_summed_tangent = jax.custom_jvp(_cell)


@_with_summed_tangent.defjvp
def _tangent(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return _with_summed_tangent(*primals), sum_at(tangents[0], primals[1])
