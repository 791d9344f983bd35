"""Rolling statistics, in constant time per element for any window.

The result has the shape of `x`. Element `i` describes the `window` values that end at `i` along
`axis`, or with `center=True` those from `i - window // 2`. NaN is skipped, and a window with fewer
than `min_count` values, by default `window`, gives NaN. Integers give JAX's default float.
Complex numbers have sums, means and spreads.

Each result is computed from the values in its own window alone, so a huge value, an infinity or a
NaN leaves no trace once it has left the window.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import jax

from jaxstencil._api.views.rolling import checked_ddof, roll
from jaxstencil._ir.statistics import Extreme, Spread, Sum

__all__ = ["max", "mean", "min", "std", "sum", "var"]


def sum(
    x: Any, window: int, *, axis: int = -1, min_count: int | None = None, center: bool = False
) -> jax.Array:
    """The sum of each window."""
    statistic = partial(Sum, is_mean=False)
    return roll(statistic, x, window, axis, min_count, center)


def mean(
    x: Any, window: int, *, axis: int = -1, min_count: int | None = None, center: bool = False
) -> jax.Array:
    """The mean of each window."""
    statistic = partial(Sum, is_mean=True)
    return roll(statistic, x, window, axis, min_count, center)


def var(
    x: Any,
    window: int,
    *,
    axis: int = -1,
    min_count: int | None = None,
    center: bool = False,
    ddof: float = 0,
) -> jax.Array:
    """The variance of each window, with divisor `count - ddof`; NaN unless that is positive."""
    statistic = partial(Spread, ddof=checked_ddof(ddof), is_root=False)
    return roll(statistic, x, window, axis, min_count, center)


def std(
    x: Any,
    window: int,
    *,
    axis: int = -1,
    min_count: int | None = None,
    center: bool = False,
    ddof: float = 0,
) -> jax.Array:
    """The square root of `var`. Where it is zero, so is its derivative."""
    statistic = partial(Spread, ddof=checked_ddof(ddof), is_root=True)
    return roll(statistic, x, window, axis, min_count, center)


def min(
    x: Any, window: int, *, axis: int = -1, min_count: int | None = None, center: bool = False
) -> jax.Array:
    """The least value in each window. Among equal values, one takes the whole derivative."""
    statistic = partial(Extreme, is_max=False)
    return roll(statistic, x, window, axis, min_count, center)


def max(
    x: Any, window: int, *, axis: int = -1, min_count: int | None = None, center: bool = False
) -> jax.Array:
    """The greatest value in each window. Among equal values, one takes the whole derivative."""
    statistic = partial(Extreme, is_max=True)
    return roll(statistic, x, window, axis, min_count, center)
