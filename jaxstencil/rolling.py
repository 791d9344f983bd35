"""Rolling statistics, whose cost per element hardly grows with the window, but for `rank`.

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

from jaxstencil._api.views import rolling_kernels as kernels
from jaxstencil._api.views.rolling import checked_ddof, checked_quantile, roll
from jaxstencil._ir.statistics import Extreme, Spread, Sum

__all__ = [
    "argmax",
    "argmin",
    "corr",
    "cov",
    "max",
    "mean",
    "median",
    "min",
    "quantile",
    "rank",
    "std",
    "sum",
    "var",
]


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


def median(
    x: Any, window: int, *, axis: int = -1, min_count: int | None = None, center: bool = False
) -> jax.Array:
    """The middle value of each window, or the mean of the middle two."""
    return kernels.roll(kernels.median, {"x": x}, [], window, axis, min_count, center)


def rank(
    x: Any, window: int, *, axis: int = -1, min_count: int | None = None, center: bool = False
) -> jax.Array:
    """Where the last value of each window stands among the others, from -1 for the least to 1.

    It compares every value, so its cost grows with the window.
    """
    return kernels.roll(kernels.rank, {"x": x}, [], window, axis, min_count, center)


def argmin(
    x: Any, window: int, *, axis: int = -1, min_count: int | None = None, center: bool = False
) -> jax.Array:
    """How far the least value lies before the end of each window. Of equal ones, the last."""
    return kernels.roll(kernels.argmin, {"x": x}, [], window, axis, min_count, center)


def argmax(
    x: Any, window: int, *, axis: int = -1, min_count: int | None = None, center: bool = False
) -> jax.Array:
    """How far the greatest value lies before the end of each window. Of equal ones, the last."""
    return kernels.roll(kernels.argmax, {"x": x}, [], window, axis, min_count, center)


def quantile(
    x: Any,
    window: int,
    q: Any,
    *,
    axis: int = -1,
    min_count: int | None = None,
    center: bool = False,
) -> jax.Array:
    """Quantile `q` of each window, interpolated linearly. A traced `q` outside 0 to 1 gives NaN."""
    scalars = [checked_quantile(q)]
    return kernels.roll(kernels.quantile, {"x": x}, scalars, window, axis, min_count, center)


def cov(
    x: Any,
    y: Any,
    window: int,
    *,
    axis: int = -1,
    min_count: int | None = None,
    center: bool = False,
    ddof: float = 0,
) -> jax.Array:
    """The covariance of the pairs without NaN in each window, with divisor `count - ddof`."""
    scalars = [checked_ddof(ddof)]
    return kernels.roll(kernels.cov, {"x": x, "y": y}, scalars, window, axis, min_count, center)


def corr(
    x: Any,
    y: Any,
    window: int,
    *,
    axis: int = -1,
    min_count: int | None = None,
    center: bool = False,
) -> jax.Array:
    """Pearson's correlation of the pairs without NaN in each window; NaN if either is flat."""
    return kernels.roll(kernels.corr, {"x": x, "y": y}, [], window, axis, min_count, center)
