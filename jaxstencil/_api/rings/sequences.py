"""Sampling runs of consecutive items that stay within one episode."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._api.rings import counting, draws
from jaxstencil._api.rings.sampling import Sample, capacity_of, gather
from jaxstencil._base import meshes
from jaxstencil.primitives import ring_read

Ends = Callable[[Any], Any]
State = tuple[Any, Any, Any]

# A round of guesses has at least this many, so that a small sample seldom needs a second round.
_LEAST_GUESSES = 64
_LEAST_CHUNK = 1024


@functools.partial(jax.jit, static_argnums=(4, 5))
def sample(storage: Any, count: Any, key: Any, ends: Ends | None, n: int, length: int) -> Sample:
    capacity = capacity_of(storage)
    choices = counting.size(count, capacity) - (length - 1)
    if ends is None or length == 1 or length > capacity or n == 0:
        starts, exists = draws.below(key, n, choices), choices > 0
    else:
        starts, exists = _starts_within_episodes(
            jax.tree.map(lax.stop_gradient, storage), count, key, ends, n, length, choices
        )
    valid = jnp.broadcast_to(exists, (n,))
    indices = jnp.where(exists, starts[:, None] + _range(length)[None], 0)
    return Sample(gather(storage, count, indices, exists), indices, valid)


def _starts_within_episodes(
    storage: Any, count: Any, key: Any, ends: Ends, n: int, length: int, choices: Any
) -> tuple[Any, Any]:
    """Guess starts and keep the good ones, until that has cost as much as trying them all would.

    Both ways are uniform over the good starts, so any mixture of them is too. Both are loops, since
    a `cond` would always run under `vmap`.
    """
    capacity = capacity_of(storage)
    guess_key, sweep_key = jax.random.split(key)
    guesses = max(2 * n, _LEAST_GUESSES)
    rounds = jnp.maximum(choices, 0) // min(guesses * length, counting.MAX_CAPACITY)
    chunk = min(max(n, length, _LEAST_CHUNK), capacity)

    def is_end(indices: Any) -> Any:
        # XLA fuses its own gather with `ends`, and so reads only what that looks at.
        slots = counting.slots_of(count, capacity, jnp.clip(indices.ravel(), 0, capacity - 1))
        items = jax.tree.map(lambda leaf: ring_read.gather(leaf, slots, masked=False), storage)
        return jax.vmap(ends)(items).reshape(indices.shape)

    def guess(state: State) -> State:
        starts, found, tried = state
        guessed = draws.below(jax.random.fold_in(guess_key, tried), guesses, choices)
        good = ~is_end(guessed[:, None] + _range(length - 1)[None]).any(axis=1)
        totals = found + jnp.cumsum(good, dtype=np.int32)
        starts = starts.at[jnp.where(good, totals - 1, n)].set(guessed, mode="drop")
        return starts, totals[-1], tried + 1

    def sweep(state: State) -> State:
        """Each pick moves into this chunk with the chunk's share of the good starts seen."""
        picks, seen, first = state
        offsets = _range(chunk + length - 1)
        end_offsets = jnp.where(is_end(first + offsets), offsets, len(offsets))
        room = (lax.cummin(end_offsets, reverse=True) - offsets)[:chunk]
        good = (room >= length - 1) & (_range(chunk) < choices - first)
        totals = jnp.cumsum(good, dtype=np.int32)
        ranks = draws.below(jax.random.fold_in(sweep_key, first), n, seen + totals[-1])
        places = jnp.where(good, totals - 1, chunk)
        by_rank = jnp.zeros_like(totals).at[places].set(first + _range(chunk), mode="drop")
        picks = jnp.where(ranks < totals[-1], by_rank.at[ranks].get(mode="clip"), picks)
        return picks, seen + totals[-1], first + jnp.minimum(chunk, choices - first)

    # Unlike a literal, this zero knows its mesh, which `vmap` needs if its axis is sharded.
    zero = choices * 0
    zeros = [jnp.broadcast_to(zero, n), zero, zero]
    others = jax.tree.leaves((storage, count, key, ends))
    initial = tuple(meshes.vary_together([*zeros, *others])[:3])
    starts, found, _ = lax.while_loop(lambda s: (s[1] < n) & (s[2] < rounds), guess, initial)
    picks, seen, _ = lax.while_loop(lambda s: (found < n) & (s[2] < choices), sweep, initial)
    return jnp.where(_range(n) < found, starts, picks), (found > 0) | (seen > 0)


def _range(n: int) -> Any:
    return jnp.arange(n, dtype=np.int32)
