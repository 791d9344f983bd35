"""Rolling statistics of integers and of complex numbers, from those of real floats."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._base.sizes import ceil_div
from jaxstencil._ir.statistics import Extreme, Spread, Sum, Total
from jaxstencil.primitives.rolling import rolling_p


@dataclasses.dataclass(frozen=True)
class Roller:
    """The parameters of the primitive, apart from the statistic."""

    axis: int
    before: int
    after: int
    backend: str

    @property
    def size(self) -> int:
        return self.before + self.after + 1

    def roll(self, x: Any, statistic: Total) -> Any:
        return rolling_p.bind(x, statistic=statistic, **vars(self))


def of_complex(x: Any, statistic: Total, roller: Roller) -> Any:
    """A value is missing if either part is NaN. As in NumPy, the variances of the parts add."""
    parts = [jnp.where(jnp.isnan(x), jnp.nan, part) for part in (x.real, x.imag)]
    if not isinstance(statistic, Spread):
        return lax.complex(*(roller.roll(part, statistic) for part in parts))
    real, imag = (roller.roll(part, statistic) for part in parts)
    if not statistic.is_root:
        return real + imag
    # The derivative of `hypot` is NaN at NaN and undefined at zero, where that of `std` is zero.
    is_plain = real + imag > 0
    length = jnp.hypot(*(jnp.where(is_plain, part, 1) for part in (real, imag)))
    return jnp.where(is_plain, length, lax.stop_gradient(real + imag))


def of_integers(x: Any, statistic: Total, roller: Roller, dtype: Any) -> Any:
    """Floats round large integers, which would lose what is left when those cancel."""
    plain = lambda: roller.roll(x.astype(dtype), statistic)
    exact = 2 ** (jnp.finfo(dtype).nmant + 1)
    limits = jnp.iinfo(x.dtype)
    if isinstance(statistic, Extreme) or limits.max < exact:
        return plain()
    is_small = (x.max() <= exact) & (x.min() >= max(-exact, limits.min))
    careful = _sum_by_digits if isinstance(statistic, Sum) else _spread_from_pivots
    return lax.cond(is_small, plain, lambda: careful(x, statistic, roller, dtype))


def _sum_by_digits(x: Any, statistic: Any, roller: Roller, dtype: Any) -> Any:
    """Digits so short that their sums are exact. The highest are added first, as they cancel."""
    bits = max(jnp.finfo(dtype).nmant - roller.size.bit_length(), 4)
    highest, *lower = reversed(range(0, 8 * x.dtype.itemsize, bits))
    of_digits = lambda digits: roller.roll(digits.astype(dtype), Sum(statistic.min_count, False))
    total = of_digits(x >> highest)
    for shift in lower:
        total = total * 2.0**bits + of_digits((x >> shift) & (2**bits - 1))
    return total / of_digits(jnp.ones_like(x)) if statistic.is_mean else total


def _spread_from_pivots(x: Any, statistic: Any, roller: Roller, dtype: Any) -> Any:
    """Any `size` windows in a row have a value in common, from which they are measured."""
    size, line = roller.size, jnp.moveaxis(x, roller.axis, -1)
    length = line.shape[-1]
    groups = ceil_div(length, size)

    def spans(line: Any, **padding: Any) -> Any:
        """What each group of windows covers, on a new last axis."""
        ends = roller.before, (groups + 1) * size - length - roller.before
        padded = jnp.pad(line, [(0, 0)] * (line.ndim - 1) + [ends], **padding)
        blocks = padded.reshape(*line.shape[:-1], groups + 1, size)
        return jnp.concatenate([blocks[..., :-1, :], blocks[..., 1:, :]], -1)

    values = spans(line, mode="edge")
    pivots = values[..., size - 1 : size]
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    distance = (jnp.maximum(values, pivots) - jnp.minimum(values, pivots)).view(unsigned)
    differences = jnp.where(values < pivots, -distance.astype(dtype), distance.astype(dtype))
    is_there = lax.broadcast_to_rank(spans(jnp.ones(length, bool)), values.ndim)
    forward = Roller(values.ndim - 1, 0, size - 1, roller.backend)
    spreads = forward.roll(jnp.where(is_there, differences, jnp.nan), statistic)[..., :size]
    return jnp.moveaxis(lax.collapse(spreads, line.ndim - 1)[..., :length], -1, roller.axis)
