"""What the functions in `jaxstencil.rolling` share."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxstencil._api.arguments.checks import static_bool, static_int
from jaxstencil._api.arguments.convert import as_array
from jaxstencil._api.views import arguments
from jaxstencil._ir.statistics import Extreme, Spread, Total
from jaxstencil.primitives.batch_axes import sharded_like, whole_along
from jaxstencil.primitives.rolling import rolling_p


def roll(
    statistic: Callable[[int], Total],
    x: Any,
    window: Any,
    axis: Any,
    min_count: Any,
    center: Any,
    backend: str = "auto",
) -> jax.Array:
    """`statistic` is made from the least number of values that a window must hold."""
    x = as_array(x, "x")
    axis, before, after, least = checked_window(x, window, axis, min_count, center)
    # No window reaches further than from one end of the data to the other.
    furthest = max(x.shape[axis] - 1, 0)
    before, after = min(before, furthest), min(after, furthest)
    return _roll(x, statistic(min(least, furthest + 2)), axis, before, after, backend)


def checked_window(
    x: Any, window: Any, axis: Any, min_count: Any, center: Any
) -> tuple[int, int, int, int]:
    """The axis, how far a window reaches before its element and after it, and the least count."""
    window, axis = static_int(window, "window", 1), arguments.checked_axis(axis, x.ndim)
    least = window if min_count is None else static_int(min_count, "min_count", 1)
    if least > window:
        raise ValueError(f"min_count must be at most the window, {window}; got {least}.")
    after = (window - 1) // 2 if static_bool(center, "center") else 0
    return axis, window - 1 - after, after, least


def checked_quantile(q: Any) -> Any:
    array = as_array(q, "q")
    if array.ndim or jnp.iscomplexobj(array):
        raise TypeError(f"q must be one real number, got {q!r}. For several, use jax.vmap.")
    if not isinstance(array, jax.core.Tracer) and not 0 <= float(array) <= 1:
        raise ValueError(f"q must be from 0 to 1, got {q}.")
    return array


def checked_ddof(ddof: Any) -> float:
    if not isinstance(ddof, numbers.Real):
        raise TypeError(f"ddof must be a number that is known when tracing, got {ddof!r}.")
    if not 0 <= float(ddof) < math.inf:
        raise ValueError(f"ddof must be finite and at least 0, got {ddof}.")
    return float(ddof)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _roll(x: Any, statistic: Total, axis: int, before: int, after: int, backend: str) -> Any:
    x = jnp.asarray(x)
    is_complex = jnp.iscomplexobj(x)
    if is_complex and isinstance(statistic, Extreme):
        raise TypeError(
            f"x must be real to have a least or greatest value, got {x.dtype}. Roll abs(x), or "
            "x.real and x.imag separately."
        )
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.result_type(float)
    if x.size == 0:
        return x.real if is_complex and isinstance(statistic, Spread) else x.astype(dtype)
    window = {"axis": axis, "before": before, "after": after, "backend": backend}
    bind = functools.partial(rolling_p.bind, statistic=statistic, **window)
    line = whole_along(x, [axis])
    if is_complex:
        result = _of_complex(bind, line, statistic)
    elif x.dtype.kind in "iu":
        result = bind(line, dtype=dtype)
    else:
        result = bind(line.astype(dtype if dtype.itemsize >= 4 else jnp.float32)).astype(dtype)
    return sharded_like(result, jax.typeof(x))


def _of_complex(roll_real: Callable[[Any], Any], x: Any, statistic: Total) -> Any:
    """A value is missing if either part is NaN. As in NumPy, the variances of the parts add."""
    real, imag = (roll_real(jnp.where(jnp.isnan(x), jnp.nan, part)) for part in (x.real, x.imag))
    if not isinstance(statistic, Spread):
        return jax.lax.complex(real, imag)
    if not statistic.is_root:
        return real + imag
    # The derivative of `hypot` is NaN at NaN and undefined at zero, where that of `std` is zero.
    is_plain = real + imag > 0
    length = jnp.hypot(*(jnp.where(is_plain, part, 1) for part in (real, imag)))
    return jnp.where(is_plain, length, jax.lax.stop_gradient(real + imag))
