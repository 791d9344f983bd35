"""Rolling statistics of integers, from a rule for floats.

A float would round a large integer, and lose what is left when such integers cancel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._base.sizes import ceil_div
from jaxstencil._ir.statistics import Extreme, Sum, Total

# `roll(x, statistic=, axis=, before=, after=)`, of floats.
Roll = Callable[..., Any]


def lower(roll: Roll, x: Any, dtype: Any, *, statistic: Total, **window: int) -> Any:
    plain = lambda: roll(x.astype(dtype), statistic=statistic, **window)
    exact, limits = 2 ** (jnp.finfo(dtype).nmant + 1), jnp.iinfo(x.dtype)
    if isinstance(statistic, Extreme) or limits.max < exact:
        return plain()
    is_small = jnp.all((x <= exact) & (x >= max(-exact, limits.min)))
    careful: Roll = _sum_by_digits if isinstance(statistic, Sum) else _spread_from_pivots
    return lax.cond(is_small, plain, lambda: careful(roll, x, dtype, statistic, **window))


def _sum_by_digits(roll: Roll, x: Any, dtype: Any, statistic: Any, **window: int) -> Any:
    """Digits so short that their sums are exact. The highest are added first, as they cancel."""
    size, total_of = window["before"] + window["after"] + 1, Sum(statistic.min_count, False)
    bits = max(jnp.finfo(dtype).nmant - size.bit_length(), 4)
    highest, *lower = reversed(range(0, 8 * x.dtype.itemsize, bits))
    of_digits = lambda digits: roll(digits.astype(dtype), statistic=total_of, **window)
    total = of_digits(x >> highest)
    for shift in lower:
        total = total * 2.0**bits + of_digits((x >> shift) & (2**bits - 1))
    return total / of_digits(jnp.ones_like(x)) if statistic.is_mean else total


def _spread_from_pivots(
    roll: Roll, x: Any, dtype: Any, statistic: Any, *, axis: int, before: int, after: int
) -> Any:
    """Any `size` windows in a row have a value in common, from which they are measured."""
    size, line = before + after + 1, jnp.moveaxis(x, axis, -1)
    length = line.shape[-1]
    groups = ceil_div(length, size)

    def spans(line: Any, **padding: Any) -> Any:
        """What each group of windows covers, on a new last axis."""
        ends = before, (groups + 1) * size - length - before
        padded = jnp.pad(line, [(0, 0)] * (line.ndim - 1) + [ends], **padding)
        blocks = padded.reshape(*line.shape[:-1], groups + 1, size)
        return jnp.concatenate([blocks[..., :-1, :], blocks[..., 1:, :]], -1)

    values = spans(line, mode="edge")
    pivots = values[..., size - 1 : size]
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    distance = (jnp.maximum(values, pivots) - jnp.minimum(values, pivots)).view(unsigned)
    differences = jnp.where(values < pivots, -distance.astype(dtype), distance.astype(dtype))
    is_there = lax.broadcast_to_rank(spans(jnp.ones(length, bool)), values.ndim)
    differences = jnp.where(is_there, differences, jnp.nan)
    spreads = roll(differences, statistic=statistic, axis=line.ndim, before=0, after=size - 1)
    return jnp.moveaxis(lax.collapse(spreads[..., :size], line.ndim - 1)[..., :length], -1, axis)
