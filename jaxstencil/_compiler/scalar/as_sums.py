"""Writes work that is indexed by data as sums over a window, which can be loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._compiler.scalar.shared import whole_of
from jaxstencil._ir.graph import Step
from jaxstencil._ir.guard import zero_unless
from jaxstencil._ir.kernel import axes_varied

_MOST_SCATTERED = 64
# Below these sizes unrolled code is the faster, and above them XLA's gather by far.
_PICKED_BY_LOOP = range(257, 16385)
_INTO_LINE = lax.ScatterDimensionNumbers((), (0,), (0,))


def as_sums(step: Step) -> Callable[..., Any] | None:
    """A function of the step's inputs that does its work, if the step is too large to unroll."""
    if step.name == "scatter-add" and step.eqn.params["dimension_numbers"] == _INTO_LINE:
        bins, _, weights = (x.aval for x in step.inputs)
        if bins.size < 1 << 16 and weights.ndim == 1 and weights.size > _MOST_SCATTERED:
            return functools.partial(_histogram, step.eqn.params["mode"])
    if step.name == "dynamic_slice" and step.avals[0].size == 1:
        box = step.inputs[0]
        is_large = box.aval.size in _PICKED_BY_LOOP and isinstance(box.aval.dtype, np.dtype)
        if is_large and box.aval.dtype.kind in "biuf" and axes_varied([box])[whole_of(box)]:
            return _cell
    return None


def sum_at(box: Any, indices: Sequence[Any]) -> Any:
    """`box[*indices]` for scalars that are in bounds, but for the sign of a zero."""
    matches = [x == lax.broadcasted_iota(x.dtype, box.shape, a) for a, x in enumerate(indices)]
    return zero_unless(functools.reduce(jnp.logical_and, matches), box).sum(dtype=box.dtype)


def _histogram(mode: Any, bins: Any, indices: Any, weights: Any) -> Any:
    indices = indices.astype(jnp.promote_types(indices.dtype, "uint16"))
    if mode == lax.GatherScatterMode.CLIP:
        indices = jnp.clip(indices, 0, len(bins) - 1)
    is_in_bin = indices == lax.broadcasted_iota(indices.dtype, (1, len(bins)), 1)
    return bins + jnp.where(is_in_bin, weights[:, None], 0).sum(0, dtype=bins.dtype)


def _cell(box: Any, *starts: Any) -> Any:
    wide = [x.astype("int32") if x.dtype.itemsize < 4 else x for x in starts]
    indices = [jnp.clip(x, 0, size - 1) for x, size in zip(wide, box.shape)]
    if box.dtype.kind == "f":
        bits = lax.bitcast_convert_type(box, f"int{8 * box.dtype.itemsize}")
        value = lax.bitcast_convert_type(sum_at(bits, indices), box.dtype)
    else:
        value = sum_at(box, indices)
    return value.reshape((1,) * box.ndim)
