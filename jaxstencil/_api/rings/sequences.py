"""Sampling runs of consecutive items that stay within one episode."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._api.rings import cells, counting, draws, predicate
from jaxstencil._api.rings.cells import Index, Table
from jaxstencil._api.rings.sampling import Sample
from jaxstencil._base import meshes

Ends = Callable[[Any], Any]
State = tuple[Any, Any, Any]

# A round of guesses has at least this many, so that a small sample seldom needs a second round.
_LEAST_GUESSES = 64
_LEAST_CHUNK = 1024


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def sample(
    storage: Any, count: Any, key: Any, ends: Ends | None, n: int, length: int, streams: bool
) -> Sample:
    table = Table.of(storage, streams)
    size = counting.size(count, table.capacity)
    if ends is None or length == 1 or length > table.capacity or n == 0:
        choices = jnp.maximum(size - (length - 1), 0) * table.width
        first, exists = table.split(draws.below(key, n, choices)), choices > 0
    else:
        first, exists = _first_within_episodes(storage, count, key, ends, n, length, table)
    index = cells.spread(first, _range(length)[None], exists)
    backend = cells.backend_for_draws(storage, table, n * length)
    items = cells.gather(storage, count, index, exists, backend)
    return Sample(items, cells.public(index), jnp.broadcast_to(exists, (n,)))


def check_met(drawn: Sample, size: int, has_ends: bool, length: int) -> None:
    if drawn.valid.size and length > size:
        raise ValueError(
            f"length is {length}, but the ring holds only {size} items. Lower length, or insert "
            "more first."
        )
    if has_ends and not np.asarray(drawn.valid).all():
        raise ValueError(
            f"length is {length}, but no episode in the ring has that many items. Lower length, "
            "or check that ends(item) is true only for an episode's last item."
        )


def _first_within_episodes(
    storage: Any, count: Any, key: Any, ends: Ends, n: int, length: int, table: Table
) -> tuple[Index, Any]:
    """The streams are searched as one line, in which the newest item of each is an end too."""
    size = counting.size(count, table.capacity)

    def index_of(position: Any) -> Index:
        return divmod(position, jnp.maximum(size, 1))[::-1] if table.streams else (position,)

    def is_end(positions: Any) -> Any:
        index = index_of(jnp.clip(positions, 0, jnp.maximum(size * table.width - 1, 0)))
        return predicate.at(ends, storage, count, index) | (index[0] == size - 1)

    choices = jnp.where(size < length, 0, size * table.width - (length - 1))
    operands = jax.tree.leaves((storage, count, key, ends))
    starts, exists = _starts(is_end, operands, key, n, length, choices, table.cells)
    return index_of(starts), exists


def _starts(
    is_end: Ends, operands: list[Any], key: Any, n: int, length: int, choices: Any, most: int
) -> tuple[Any, Any]:
    """Guess starts and keep the good ones, until that has cost as much as trying them all would.

    Both ways are uniform over the good starts, so any mixture of them is too. Both are loops, since
    a `cond` would always run under `vmap`.
    """
    guess_key, sweep_key = jax.random.split(key)
    guesses = max(2 * n, _LEAST_GUESSES)
    rounds = choices // min(guesses * length, counting.MAX_CAPACITY)
    chunk = min(max(n, length, _LEAST_CHUNK), most)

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
    initial = tuple(meshes.vary_together([*zeros, *operands])[:3])
    starts, found, _ = lax.while_loop(lambda s: (s[1] < n) & (s[2] < rounds), guess, initial)
    picks, seen, _ = lax.while_loop(lambda s: (found < n) & (s[2] < choices), sweep, initial)
    return jnp.where(_range(n) < found, starts, picks), (found > 0) | (seen > 0)


def _range(n: int) -> Any:
    return jnp.arange(n, dtype=np.int32)
