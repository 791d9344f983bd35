"""Rolling statistics with plain JAX operations."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxstencil._base.sizes import ceil_div
from jaxstencil._ir.statistics import Total
from jaxstencil.lowering import rolling_integers


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Lines cut into blocks as long as a window, which ends one block and starts the next."""

    length: int
    axis: int
    before: int
    after: int

    @property
    def window(self) -> int:
        return self.before + self.after + 1

    def halves(self, x: Any, absent: float) -> Any:
        """Of shape `(..., 2, blocks, window)`: what lies before each seam and after, nearest first.

        The second half begins with `absent`, since a window may stop at the seam.
        """

        def padded(array: Any, low: int, high: int) -> Any:
            widths = [(0, 0, 0)] * (array.ndim - 1) + [(low, high, 0)]
            return lax.pad(array, jnp.asarray(absent, x.dtype), widths)

        line, count = jnp.moveaxis(x, self.axis, -1), ceil_div(self.length, self.window) + 1
        blocks = padded(line, self.before, count * self.window - self.length - self.before)
        blocks = blocks.reshape(*line.shape[:-1], count, self.window)
        both = jnp.stack([blocks[..., :-1, ::-1], padded(blocks[..., 1:, :], 1, -1)], -3)
        # Fused into each of its users, this cutting takes XLA many seconds to compile.
        return lax.optimization_barrier(both)

    def paired(self, running: Any) -> tuple[Any, Any]:
        """Out of a value for each prefix of the halves, the two that make up each window."""
        return running[..., 0, :, ::-1], running[..., 1, :, :]

    def joined(self, windows: Any) -> Any:
        line = lax.collapse(windows, windows.ndim - 2)
        return jnp.moveaxis(line[..., : self.length], -1, self.axis)


def lower(x: Any, *, dtype: Any = None, **params: Any) -> Any:
    if dtype is None:
        return _of_floats(x, **params)
    return rolling_integers.lower(_of_floats, x, dtype, **params)


def _of_floats(x: Any, *, statistic: Total, axis: int, before: int, after: int) -> Any:
    blocks = Blocks(x.shape[axis], axis, before, after)
    ends, starts = zip(*map(blocks.paired, statistic.running(blocks.halves(x, statistic.absent))))
    return blocks.joined(statistic.result(statistic.merged(ends, starts)))
