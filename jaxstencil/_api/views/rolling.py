"""What the functions in `jaxstencil.rolling` share."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxstencil._api.arguments.checks import static_int
from jaxstencil._api.views import arguments
from jaxstencil._ir.statistics import Total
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
    x = arguments.as_array(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"x must be real, got {x.dtype}. Roll x.real and x.imag separately.")
    window, axis = static_int(window, "window", 1), arguments.checked_axis(axis, x.ndim)
    least = window if min_count is None else static_int(min_count, "min_count", 1)
    if least > window:
        raise ValueError(f"min_count must be at most the window, {window}; got {least}.")
    if isinstance(center, jax.core.Tracer) or center not in (False, True):
        raise TypeError(f"center must be True or False, known when tracing; got {center!r}.")
    after = (window - 1) // 2 if center else 0
    # No window reaches further than from one end of the data to the other.
    furthest = max(x.shape[axis] - 1, 0)
    before, after = min(window - 1 - after, furthest), min(after, furthest)
    return _roll(x, statistic(min(least, furthest + 2)), axis, before, after, backend)


def checked_ddof(ddof: Any) -> float:
    if not isinstance(ddof, numbers.Real):
        raise TypeError(f"ddof must be a number that is known when tracing, got {ddof!r}.")
    if not 0 <= float(ddof) < math.inf:
        raise ValueError(f"ddof must be finite and at least 0, got {ddof}.")
    return float(ddof)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _roll(x: Any, statistic: Total, axis: int, before: int, after: int, backend: str) -> Any:
    x = jnp.asarray(x)
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.result_type(float)
    if x.size == 0:
        return x.astype(dtype)
    aval, line = jax.typeof(x), x.astype(dtype if dtype.itemsize >= 4 else jnp.float32)
    line = whole_along(line, [axis])
    result = rolling_p.bind(
        line, statistic=statistic, axis=axis, before=before, after=after, backend=backend
    )
    return sharded_like(result.astype(dtype), aval)
