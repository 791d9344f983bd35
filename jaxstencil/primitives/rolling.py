"""A statistic of the values from `before` each element to `after` it, along one axis.

Floats keep their type. Integers come with one more parameter, the `dtype` of the result.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jaxstencil._ir.statistics import Extreme, Spread, Sum, Total, from_pivot
from jaxstencil.lowering import built_in, registry
from jaxstencil.lowering.offsets import index_dtype
from jaxstencil.lowering.xla import rolling as plain
from jaxstencil.primitives.tangents import zero_tangent

rolling_p = registry.define_primitive("rolling", multiple_results=False)


def _batch(arrays: Sequence[Any], dims: Sequence[Any], *, axis: int, **params: Any) -> Any:
    if arrays[0].size == 0:
        return arrays[0].astype(params.get("dtype", arrays[0].dtype)), dims[0]
    return rolling_p.bind(*arrays, axis=axis + (dims[0] <= axis), **params), dims[0]


@functools.partial(jax.jit, static_argnames=("statistic", "backend", "axis", "before", "after"))
def _tangent(
    tangent: Any, result: Any, x: Any, *, statistic: Total, backend: str, **window: int
) -> Any:
    """Like the statistics, their tangents use no value from outside a window."""
    if isinstance(statistic, Extreme):
        tangent = _at_extreme(tangent, lax.stop_gradient(x), statistic, backend, **window)
    elif isinstance(statistic, Spread):
        tangent = _of_variance(tangent, x, statistic, backend, **window)
        if statistic.is_root:
            # The root has no derivative at zero. This takes the subgradient 0 in place of NaN.
            tangent = jnp.where(result > 0, tangent / jnp.where(result > 0, 2 * result, 1), 0)
    else:
        total = functools.partial(rolling_p.bind, statistic=Total(), backend=backend, **window)
        tangent = total(jnp.where(x == x, tangent, 0))
        if isinstance(statistic, Sum) and statistic.is_mean:
            tangent /= jnp.maximum(total((x == x).astype(x.dtype)), 1)
    return jnp.where(result == result, tangent, 0)


def _running(x: Any, statistic: Total, backend: str) -> Any:
    last = x.ndim - 1
    return rolling_p.bind(
        x, statistic=statistic, axis=last, before=x.shape[last] - 1, after=0, backend=backend
    )


def _at_extreme(tangent: Any, x: Any, statistic: Extreme, backend: str, **window: int) -> Any:
    blocks = plain.Blocks(x.shape[window["axis"]], **window)
    halves = blocks.halves(x if statistic.is_max else -x, jnp.nan)
    greatest = _running(halves, Extreme(1, is_max=True), backend)
    dtype, last = index_dtype(blocks.length + 2 * blocks.window), halves.ndim - 1
    is_record = halves == greatest
    steps = lax.cummax(
        jnp.where(is_record, lax.broadcasted_iota(dtype, halves.shape, last), 0), last
    )
    (end, start), (back, forth) = blocks.paired(greatest), blocks.paired(steps)
    seam = (
        lax.broadcasted_iota(dtype, end.shape, end.ndim - 2) + 1
    ) * blocks.window - blocks.before
    index = seam - 1 + jnp.where((start > end) | (end != end), forth, -back)
    return jnp.take_along_axis(tangent, blocks.joined(index), blocks.axis, mode="clip")


def _of_variance(tangent: Any, x: Any, statistic: Spread, backend: str, **window: int) -> Any:
    """Twice the sum of `(x - mean) * tangent`, with each half measured from its own pivot."""
    blocks = plain.Blocks(x.shape[window["axis"]], **window)
    # An infinity would turn the zero cotangents of its windows into NaN for its neighbours.
    halves = blocks.halves(jnp.where(jnp.isinf(x), jnp.nan, x), jnp.nan)
    tangents = jnp.where(halves == halves, blocks.halves(tangent, 0), 0)
    pivot, difference = from_pivot(halves)
    sums = lambda values: blocks.paired(_running(values, Total(), backend))
    (m, n), totals = sums((halves == halves).astype(x.dtype)), sums(difference)
    gap = jnp.where((m > 0) & (n > 0), pivot[..., 1, :, :] - pivot[..., 0, :, :], 0)
    total, count = totals[0] + totals[1], jnp.maximum(m + n, 1)
    means = (total + n * gap) / count, (total - m * gap) / count
    parts = zip(sums(difference * tangents), means, sums(tangents))
    end, start = (moment - mean * weight for moment, mean, weight in parts)
    freedom = count - statistic.ddof
    return blocks.joined((end + start) * (2 / jnp.where(freedom > 0, freedom, 1)))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    result = rolling_p.bind(*primals, **params)
    if "dtype" in params:
        return result, zero_tangent(result)
    if params["statistic"] == Total():
        return result, rolling_p.bind(*tangents, **params)
    with jax.disable_jit(False):
        return result, _tangent(*tangents, result, *primals, **params)


def _transpose(cotangent: Any, x: Any, *, before: int, after: int, **params: Any) -> list[Any]:
    if params["statistic"] != Total():
        raise ValueError("A rolling statistic skips NaN and is not linear. Use jax.vjp.")
    if isinstance(cotangent, ad.Zero):
        return [None]
    return [rolling_p.bind(cotangent, before=after, after=before, **params)]


rolling_p.def_abstract_eval(
    lambda x, **params: x.update(dtype=params.get("dtype", x.dtype), weak_type=False)
)
batching.primitive_batchers[rolling_p] = _batch
ad.primitive_jvps[rolling_p] = _jvp
ad.primitive_transposes[rolling_p] = _transpose
registry.register_lowering(rolling_p, "xla", plain.lower)
built_in.register_llvm(rolling_p, "rolling")
