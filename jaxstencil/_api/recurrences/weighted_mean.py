"""The recurrence behind `signal.ewm`."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstencil._api.recurrences import lanes
from jaxstencil._api.recurrences.scan import scan_along_axis


def weighted_mean(
    x: Any, alpha: Any, mean: Any, weight: Any, *, adjust: bool, ignore_na: bool, **options: Any
) -> tuple[Any, Any]:
    """Of floats. `options` are those of `scan_along_axis`."""
    time = lanes.time_axis("x", x, options["axis"])
    # A weight in 16 bits would stop growing after a few hundred samples.
    wide = jnp.promote_types(x.dtype, np.float32)
    mean, weight, alpha = (jnp.asarray(each, wide) for each in (mean, weight, alpha))
    named = ("alpha", alpha), ("state[0]", mean), ("state[1]", weight)
    lanes.broadcast([lanes.Operand("x", x, time), *(lanes.Operand(*each) for each in named)])

    # The third is NaN until a value has come, and then 0.
    start = [
        jnp.where(jnp.isnan(mean), *pair)
        for pair in [(0, mean), (0, weight), (np.nan, wide.type(0))]
    ]
    step = functools.partial(_step, adjust, ignore_na)
    (mean, weight, blank), y = scan_along_axis(
        step, tuple(start), x, alpha, state_ndim=0, **options
    )
    return y, (mean + blank, weight)


def _step(adjust: bool, ignore_na: bool, state: Any, x: Any, alpha: Any) -> tuple[Any, Any]:
    """The mean waits for no division, and no NaN enters any arithmetic."""
    mean, weight, blank = state
    dtype, wide, is_given = x.dtype, mean.dtype, jnp.isfinite(x)
    x = jnp.where(is_given, x, 0).astype(wide)
    rate = jnp.where(is_given, alpha, 0) if ignore_na else alpha
    full = wide.type(1) if adjust else alpha
    fresh = jnp.where(is_given, full, 0)
    if wide == np.float64:
        older = weight * (1 - rate)
        kept = jnp.where(is_given, older / (older + full), 1)
        mean = mean * kept + x * (1 - kept)
    else:
        # Slower, but `1 - rate` would have few digits of a small alpha. The mean moves from
        # the end that weighs more, so that a large value that is forgotten leaves no error.
        older = weight - weight * rate
        is_new = older < fresh
        share = jnp.where(is_new, -older, fresh) / (older + full)
        mean = jnp.where(is_new, x, mean) + (x - mean) * share
    weight = older + fresh if adjust else jnp.where(is_given, 1, older)
    blank = jnp.where(is_given, 0, blank)
    return (mean, weight, blank), (mean + blank).astype(dtype)
