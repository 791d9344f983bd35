"""Statistics of a set of values, as summaries that can be merged but are never subtracted.

Cut a line into blocks as long as the window. Every window is then the end of one block and the
start of the next, so its summary is one merge of two running summaries (van Herk; Gil and Werman).
Neither holds a value from outside the window, so no such value can affect the result.

`running` summarises every prefix of an array's last axis, for XLA. The other methods are
elementwise, and serve both XLA's arrays and a code generator's scalars.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import lax

Summary = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Total:
    """The plain sum, which skips nothing. It is linear, and so serves as its own adjoint."""

    absent = 0.0  # what lies beyond the ends of a line

    @property
    def empty(self) -> tuple[float, ...]:
        return (0.0,)

    def of(self, x: Any) -> Summary:
        return (x,)

    def running(self, x: Any) -> Summary:
        return tuple(lax.cumsum(part, x.ndim - 1) for part in self.of(x))

    def merged(self, a: Summary, b: Summary) -> Summary:
        return (a[0] + b[0],)

    def extended(self, summary: Summary, x: Any) -> Summary:
        return self.merged(summary, self.of(x))

    def result(self, summary: Summary) -> Any:
        return summary[0]


@dataclasses.dataclass(frozen=True)
class _SkipsNan(Total):
    """A summary starts with the number of values that are not NaN."""

    min_count: int
    absent = math.nan

    def _if_enough(self, count: Any, value: Any) -> Any:
        return jnp.where(count >= self.min_count, value, jnp.nan)


@dataclasses.dataclass(frozen=True)
class Sum(_SkipsNan):
    is_mean: bool

    @property
    def empty(self) -> tuple[float, ...]:
        return 0.0, 0.0

    def of(self, x: Any) -> Summary:
        return _count(x), jnp.where(x == x, x, 0)

    def merged(self, a: Summary, b: Summary) -> Summary:
        return a[0] + b[0], a[1] + b[1]

    def result(self, summary: Summary) -> Any:
        count, total = summary
        return self._if_enough(count, total / count.astype(total.dtype) if self.is_mean else total)


@dataclasses.dataclass(frozen=True)
class Extreme(_SkipsNan):
    is_max: bool

    @property
    def empty(self) -> tuple[float, ...]:
        return 0.0, -math.inf if self.is_max else math.inf

    def of(self, x: Any) -> Summary:
        return _count(x), jnp.where(x == x, x, self.empty[1])

    def running(self, x: Any) -> Summary:
        (count, value), axis = self.of(x), x.ndim - 1
        return lax.cumsum(count, axis), (lax.cummax if self.is_max else lax.cummin)(value, axis)

    def merged(self, a: Summary, b: Summary) -> Summary:
        return a[0] + b[0], jnp.where(b[1] > a[1] if self.is_max else b[1] < a[1], b[1], a[1])

    def result(self, summary: Summary) -> Any:
        return self._if_enough(*summary)


@dataclasses.dataclass(frozen=True)
class Spread(_SkipsNan):
    """The count, a pivot, the sum of differences from it, and the sum of squares about the mean.

    The pivot is one of the values, so a large mean cancels exactly before anything is rounded.
    """

    ddof: float
    is_root: bool

    @property
    def empty(self) -> tuple[float, ...]:
        return 0.0, 0.0, 0.0, 0.0

    def running(self, x: Any) -> Summary:
        axis, (pivot, difference) = x.ndim - 1, from_pivot(x)
        count, total = lax.cumsum(_count(x), axis), lax.cumsum(difference, axis)
        n = count.astype(x.dtype)
        gap = jnp.where((x == x) & (count > 1), difference * n - total, 0)
        squares = lax.cumsum(gap * (gap / _at_least_one(n * (n - 1))), axis)
        return count, jnp.where(count > 0, pivot, 0), total, squares

    def merged(self, a: Summary, b: Summary) -> Summary:
        (_, a_pivot, a_total, a_squares), (_, b_pivot, b_total, b_squares) = a, b
        m, n = a[0].astype(a_pivot.dtype), b[0].astype(a_pivot.dtype)
        pivot = jnp.where(m > 0, a_pivot, b_pivot)
        # The distance between the two means, times both counts.
        gap = (b_pivot - a_pivot) * (m * n) + (b_total * m - a_total * n)
        squares = a_squares + b_squares + gap * (gap / _at_least_one(m * n * (m + n)))
        return a[0] + b[0], pivot, a_total + b_total + n * (b_pivot - pivot), squares

    def extended(self, summary: Summary, x: Any) -> Summary:
        """`merged` with one value, less the terms that are then zero."""
        count, pivot, total, squares = summary
        pivot = jnp.where(count > 0, pivot, jnp.where(x == x, x, 0))
        difference = jnp.where(x == x, x - pivot, 0)
        gap = jnp.where(x == x, difference * count - total, 0)
        squares += gap * (gap / _at_least_one(count * (count + 1)))
        return count + _count(x), pivot, total + difference, squares

    def result(self, summary: Summary) -> Any:
        count, _, total, squares = summary
        # An infinity makes the total infinite or NaN, and must give NaN wherever it came in.
        squares += total - total
        freedom = count.astype(squares.dtype) - self.ddof
        value = squares / jnp.where(freedom > 0, freedom, 1)
        value = jnp.sqrt(value) if self.is_root else value
        return self._if_enough(count, jnp.where(freedom > 0, value, jnp.nan))


def from_pivot(x: Any) -> tuple[Any, Any]:
    """The first value along the last axis that is not NaN, and each value's difference from it.

    Any prefix that holds a value holds that one.
    """
    first = jnp.argmax(x == x, axis=-1, keepdims=True)
    pivot = lax.stop_gradient(jnp.take_along_axis(jnp.where(x == x, x, 0), first, -1))
    return pivot, jnp.where(x == x, x - pivot, 0)


def _count(x: Any) -> Any:
    """A float64 counts exactly, and saves conversions. A float32 would stop at 2**24."""
    dtype = x.dtype if x.dtype == jnp.float64 else jnp.uint32
    return jnp.where(x == x, jnp.ones((), dtype), jnp.zeros((), dtype))


def _at_least_one(x: Any) -> Any:
    return jnp.where(x > 1, x, 1)
