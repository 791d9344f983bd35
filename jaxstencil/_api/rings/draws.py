"""Uniform random numbers, and indices below a traced bound at a cost that does not depend on it."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._base import compat


def below(key: Any, n: int, bound: Any) -> Any:
    """`n` independent int32 from 0 up to `bound`, or zeros where it is not positive.

    Each is `floor(bound * r)` for a 64-bit fraction r. With 32 bits, some items of a ring of a
    billion would be a quarter likelier than others.
    """
    high, low = jax.random.bits(key, (2, n), np.uint32)
    bound = jnp.broadcast_to(jnp.maximum(bound, 0).astype(np.uint32), (n,))
    middle = high * bound
    carry = middle + _high_half(low, bound) < middle
    return (_high_half(high, bound) + carry.astype(np.uint32)).astype(np.int32)


def fractions(key: Any, shape: tuple[int, ...]) -> Any:
    """Uniform float32, which are neither 0 nor 1."""
    steps = (jax.random.bits(key, shape, np.uint32) >> 9).astype(np.int32)
    return (steps.astype(np.float32) + 0.5) * 2.0**-23


def _high_half(a: Any, b: Any) -> Any:
    """Of the product of two uint32. JAX 0.10 cannot compile `lax.mulhi` for several devices."""
    (a_high, a_low), (b_high, b_low) = ((x >> 16, x & 0xFFFF) for x in (a, b))
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)


def distinct_below(key: Any, n: int, bound: Any) -> Any:
    """The first `n` of a uniform permutation of `range(bound)`. Any beyond `bound` mean nothing.

    This is Fisher and Yates's shuffle without the array. Step i yields the value at a position
    `picks[i] >= i`, and moves the value at position i there. So a position still holds its own
    number unless an earlier step picked it, and then it holds what the last such step moved.
    """
    steps = jnp.arange(n, dtype=np.int32)
    picks = steps + below(key, n, bound - steps)
    # moved[i] is the value that step i moves: the start of the chain of moves that ends at i.
    moves_on = jnp.where(picks > steps, picks, n)
    mover = jnp.full_like(picks, -1).at[moves_on].max(steps, mode="drop")
    moved = jnp.where(mover < 0, steps, mover)
    with compat.plain_control_flow():
        moved = lax.fori_loop(0, n.bit_length(), lambda _, chain: chain[chain], moved)
    picks, order = lax.sort((picks, steps + jnp.zeros_like(picks)), num_keys=1, is_stable=True)
    is_repeat = (picks == jnp.roll(picks, 1)) & (steps > 0)
    values = jnp.where(is_repeat, moved[jnp.roll(order, 1)], picks)
    return jnp.zeros_like(picks).at[order].set(values, unique_indices=True)
