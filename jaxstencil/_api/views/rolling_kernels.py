"""The rolling statistics that are stencils: those of order, and those of two series."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._api.arguments.convert import as_array
from jaxstencil._api.views.rolling import checked_window
from jaxstencil._compiler.windows.keys import key_of
from jaxstencil._ir.kernel import (
    ZERO_FILL,
    Reader,
    Span,
    Tap,
    Within,
    check_window_size,
    make_kernel,
    trace_body,
)
from jaxstencil.primitives.batch_axes import sharded_like, whole_along
from jaxstencil.primitives.stencil import apply_kernel

# `statistic(windows, present, count, dtype, *scalars)`. A cell is present unless a series lacks it.
Statistic = Callable[..., Any]


def roll(
    statistic: Statistic,
    series: dict[str, Any],
    scalars: Sequence[Any],
    window: Any,
    axis: Any,
    min_count: Any,
    center: Any,
) -> jax.Array:
    arrays = [as_array(x, name) for name, x in series.items()]
    for name, x in zip(series, arrays):
        if jnp.iscomplexobj(x):
            raise TypeError(f"{name} must be real for this statistic, got {x.dtype}.")
        if x.shape != arrays[0].shape:
            raise ValueError(f"x and y must have one shape, got {arrays[0].shape} and {x.shape}.")
    axis, before, after, least = checked_window(arrays[0], window, axis, min_count, center)
    # One cell past each end stands for all that lie there.
    length = arrays[0].shape[axis]
    reach = min(before, length), min(after, length)
    check_window_size(sum(reach) + 1)
    scalars = [float(after - reach[1])] if statistic in (argmin, argmax) else scalars
    return _roll(arrays, scalars, statistic, axis, *reach, min(least, length + 1))


@functools.partial(jax.jit, static_argnums=range(2, 7))
def _roll(
    arrays: list[Any],
    scalars: list[Any],
    statistic: Statistic,
    axis: int,
    before: int,
    after: int,
    least: int,
) -> Any:
    like, shape = jax.typeof(arrays[0]), arrays[0].shape
    floats = [x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else float for x in arrays]
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*(jnp.result_type(x) for x in floats))
    working = dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
    lines = [whole_along(jnp.asarray(x), [axis]) for x in arrays]
    lines = [_from_least(x, axis) for x in lines] if statistic in (cov, corr) else lines
    operands = [*lines, *(jnp.asarray(x, working) for x in scalars)]
    span = Span(axis, -before, before + after + 1)
    spans = tuple(span if a == axis else Span(a) for a in range(len(shape)))

    def body(read: Reader) -> list[Any]:
        windows = [read(Tap(spans, i)) for i in range(len(lines))]
        present = read(Within((span,), 0, shape[axis]))
        present = functools.reduce(lax.bitwise_and, (x == x for x in windows), present)
        count = present.sum(dtype=np.int32)
        given = [read(Tap((), i)) for i in range(len(lines), len(operands))]
        value = statistic(windows, present, count, working, *given)
        return [jnp.where(count >= least, value, jnp.nan).astype(dtype)]

    extensions = [(ZERO_FILL,) * x.ndim for x in operands]
    kernel, used = make_kernel(shape, extensions, trace_body(operands, body))
    return sharded_like(apply_kernel(kernel, [operands[i] for i in used], backend="auto")[0], like)


def _from_least(x: Any, axis: int) -> Any:
    """Integers such as times differ by far less than their size, which a float would round."""
    if x.dtype.kind not in "iu" or x.dtype.itemsize < 4 or not x.size:
        return x
    return lax.bitcast_convert_type(x - x.min(axis, keepdims=True), f"u{x.dtype.itemsize}")


def _sorted(window: Any, present: Any, dtype: np.dtype) -> Callable[[Any], Any]:
    ordered = jnp.sort(jnp.where(present, window.astype(dtype), jnp.nan))
    return lambda rank: lax.dynamic_index_in_dim(ordered, rank, keepdims=False)


def median(windows: list[Any], present: Any, count: Any, dtype: np.dtype) -> Any:
    at = _sorted(windows[0], present, dtype)
    low, high = at(jnp.maximum(count - 1, 0) >> 1), at(count >> 1)
    return jnp.where(count & 1 == 1, low, 0.5 * low + 0.5 * high)


def quantile(windows: list[Any], present: Any, count: Any, dtype: np.dtype, q: Any) -> Any:
    at, last = _sorted(windows[0], present, dtype), jnp.maximum(count - 1, 0)
    place = jnp.clip(q, 0, 1) * last.astype(dtype)
    rank = place.astype(np.int32)
    low, high, part = at(rank), at(jnp.minimum(rank + 1, last)), place - rank.astype(dtype)
    # An infinity must neither be subtracted from itself, nor count where its share is zero.
    gap = jnp.where((low == high) | ((part == 0) & jnp.isinf(high - low)), 0, high - low)
    value = jnp.where(jnp.isinf(low), low, low + gap * part)
    return jnp.where((q >= 0) & (q <= 1), value, jnp.nan)


def rank(windows: list[Any], present: Any, count: Any, dtype: np.dtype) -> Any:
    (x,), last = windows, (count - 1).astype(dtype)
    signs = (x < x[-1]).astype(np.int32) - (x > x[-1]).astype(np.int32)
    balance = jnp.where(present, signs, 0).sum(dtype=np.int32).astype(dtype)
    return jnp.where(present[-1], balance / jnp.maximum(last, 1), jnp.nan)


def argmin(windows: list[Any], present: Any, count: Any, dtype: np.dtype, beyond: Any) -> Any:
    return _age_of_least(key_of(windows[0], ties_zeros=True), present).astype(dtype) + beyond


def argmax(windows: list[Any], present: Any, count: Any, dtype: np.dtype, beyond: Any) -> Any:
    return _age_of_least(~key_of(windows[0], ties_zeros=True), present).astype(dtype) + beyond


def _age_of_least(keys: Any, present: Any) -> Any:
    greatest = np.asarray(np.iinfo(keys.dtype).max, keys.dtype)
    keys = jnp.where(present, keys, greatest)
    # An integer can be as great as what stands for a missing one.
    return jnp.where(keys.min() == greatest, present[::-1].argmax(), keys[::-1].argmin())


def cov(windows: list[Any], present: Any, count: Any, dtype: np.dtype, ddof: Any) -> Any:
    x, y = (_centred(window, present, count, dtype) for window in windows)
    freedom = count.astype(dtype) - ddof
    return jnp.where(freedom > 0, (x * y).sum() / jnp.where(freedom > 0, freedom, 1), jnp.nan)


def corr(windows: list[Any], present: Any, count: Any, dtype: np.dtype) -> Any:
    x, y = (_centred(window, present, count, dtype) for window in windows)
    # A rounded mean would give a flat series a spread.
    varies = [_varies(lax.stop_gradient(window), present) for window in windows]
    squares = [(each * each).sum() for each in (x, y)]
    is_defined = varies[0] & varies[1] & (squares[0] != 0) & (squares[1] != 0)
    first, second = (jnp.sqrt(jnp.where(is_defined, each, 1)) for each in squares)
    return jnp.where(is_defined, (x * y).sum() / first / second, jnp.nan)


def _centred(window: Any, present: Any, count: Any, dtype: np.dtype) -> Any:
    values = jnp.where(present, window.astype(dtype), 0)
    return jnp.where(present, values - values.sum() / jnp.maximum(count, 1).astype(dtype), 0)


def _varies(window: Any, present: Any) -> Any:
    keys = key_of(window, ties_zeros=True)
    low, high = np.array([np.iinfo(keys.dtype).min, np.iinfo(keys.dtype).max], keys.dtype)
    return jnp.where(present, keys, high).min() < jnp.where(present, keys, low).max()
