"""A filter without feedback, as stencils: no output waits for another.

Each output starts from its initial delay, and adds its products from the oldest on, as the
recurrence does. Only that order gives every chunking the same bits.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxstencil._api.stencils.stencil import stencil

_TAPS_PER_PASS = 24


def convolved(b: Any, x: Any, delays: Any, axis: int, backend: str) -> tuple[Any, Any]:
    """The outputs, and the delays after them."""
    order, length = len(b) - 1, x.shape[axis]
    passes, left = divmod(len(b), _TAPS_PER_PASS)
    lead = passes * _TAPS_PER_PASS

    def padded(y: Any, before: int, after: int) -> Any:
        return jnp.pad(y, [(before, after) if a == axis else (0, 0) for a in range(y.ndim)])

    @stencil(boundary="constant", axes=axis, backend=backend)
    def with_taps(totals: Any, x: Any, delay: int, *, taps: Any) -> Any:
        total = totals[-delay]
        for k in reversed(range(len(taps))):
            total += x[-k] * taps[k]
        return total

    def delayed(totals: Any, taps: Any) -> tuple[Any, None]:
        return with_taps(totals, samples, _TAPS_PER_PASS, taps=taps), None

    samples = padded(x, lead, order)
    totals = jnp.zeros_like(samples) + padded(delays, 0, lead + length)
    totals = with_taps(totals, samples, 0, taps=b[lead:]) if left else totals
    # With one pass to a trip, XLA would copy the totals back after each.
    totals, _ = lax.scan(delayed, totals, b[:lead].reshape(passes, -1), reverse=True, unroll=2)
    _, outputs, delays = jnp.split(totals, [lead, lead + length], axis)
    return outputs, delays
