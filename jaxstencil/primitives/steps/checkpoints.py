"""Which states reverse mode keeps.

The steps are cut into segments, and what the adjoint needs of each step is kept for the segment
being reversed. If the states at which segments start cannot all be kept, they share a stack of
slots, by the binomial rule of Griewank and Walther ("Algorithm 799: revolve", 2000), which
recomputes the least for any number of slots.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxstencil._base.sizes import ceil_div

# With a traced number of steps there is no square root to take.
_STATES_FOR_UNKNOWN_LENGTH = 32


class Budget(NamedTuple):
    """With no slots, there is a single segment."""

    segment: int
    slots: int
    keeps_every_start: bool = True


def allowance(length: int | None, checkpoints: int | None) -> int:
    """The most states to keep."""
    if length is None:
        return checkpoints or _STATES_FOR_UNKNOWN_LENGTH
    return checkpoints or 2 * (math.isqrt(max(length - 1, 0)) + 1)


def budget(length: int | None, states: int, share: float) -> Budget:
    """What is kept for a step is a `share` of a state, and counts for so much."""
    if length is not None:
        if length * share <= states:
            return Budget(max(length, 1), 0)
        # The least memory is also the least time, since fresh pages are dear.
        segments = ceil_div(length, math.ceil(math.sqrt(length / share)))
        if segments + (size := ceil_div(length, segments)) * share <= states:
            return Budget(size, segments)
    slots = max(1, states - max(1, states // 3))
    return Budget(max(1, int((states - slots) / share)), slots, keeps_every_start=False)


def fill_stack(starts: Any, top: Any, target: Any) -> tuple[Any, Any]:
    """Choose the segments to keep on the way to `target`. `starts[: top + 1]` are those kept."""

    def next_start(starts: Any, top: Any) -> Any:
        return starts[top] + _hop(target - starts[top] + 1, len(starts) - top)

    def push(loop: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        starts, top, start = loop
        starts = starts.at[top + 1].set(start)
        return starts, top + 1, next_start(starts, top + 1)

    initial = starts, top, next_start(starts, top)
    return lax.while_loop(lambda loop: loop[2] < target, push, initial)[:2]


def _hop(segments: Any, slots: Any) -> Any:
    """How far to go before keeping a state, to reverse `segments` with `slots`, one of them in use.

    `s` slots reverse `reach(s, r) = (s + r)! / (s! r!)` segments if each may be run `r` times.
    Rounding in these floats can cost a little time, but any hop gives the right gradient.
    """
    total, s = segments.astype(jnp.float32), slots.astype(jnp.float32)

    def one_more_run(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        r, reach, before, _ = loop
        return r + 1, reach * (s + r + 1) / (r + 1), reach, before

    zero = jnp.zeros_like(total)
    _, reach, before, earlier = lax.while_loop(
        lambda loop: (loop[1] < total) & (slots > 1), one_more_run, (zero, zero + 1, zero, zero)
    )
    hop = jnp.round(jnp.maximum(total - (reach - before), earlier)).astype(jnp.int32)
    return jnp.where(slots > 1, jnp.maximum(hop, 1), segments - 1)
