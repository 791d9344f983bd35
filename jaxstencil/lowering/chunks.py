"""Cuts a loop over time steps into runs of steps, to bound a table or to report progress."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxstencil._base import meshes
from jaxstencil._base.sizes import ceil_div
from jaxstencil._ir.control.varying import as_local
from jaxstencil._ir.loop import Loop

# `run(count, carry, xs, loop)` gives the last carry and the ys.
Run = Callable[[Any, Sequence[Any], Sequence[Any], Loop], tuple[list[Any], list[Any]]]

_PROGRESS_UPDATES = 100
_FEWEST_STEPS_PER_UPDATE = 8
_STEPS_PER_UPDATE_IF_UNKNOWN = 64


def in_chunks(
    run: Run,
    count: Any,
    carry: Sequence[Any],
    xs: Sequence[Any],
    loop: Loop,
    most_steps: int | None = None,
    together: int = 1,
) -> list[Any]:
    """The loop's results. With `most_steps`, `run` gets a `loop.length` of at most that."""
    size, bar = most_steps, None
    if loop.progress:
        between = ceil_div(loop.length, _PROGRESS_UPDATES) if loop.length else None
        between = max(between or _STEPS_PER_UPDATE_IF_UNKNOWN, _FEWEST_STEPS_PER_UPDATE)
        size, bar = min(size or between, between, loop.length or between), _Bar(loop.progress)
    elif size is None or (loop.length or size + 1) <= size:
        carry, ys = run(count, carry, xs, loop)
        return [*carry, *ys]

    def chunk(start: Any, rows: int, carry: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        steps = jnp.clip(count - start, 0, rows)
        taken = [lax.dynamic_slice_in_dim(x, start, rows) for x in xs]
        return run(steps, carry, taken, loop.but(length=rows, progress=None))

    def advance(start: Any, rows: int, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        carry, ys, done = state
        carry, made = chunk(start, rows, carry)
        ys = [lax.dynamic_update_slice_in_dim(y, part, start, 0) for y, part in zip(ys, made)]
        return carry, ys, report(done + jnp.clip(count - start, 0, rows), carry)

    def report(done: Any, carry: Sequence[Any]) -> Any:
        if bar is None:
            return done
        # Passing `done` through keeps the reports in order, each after the steps that it counts.
        done, _ = lax.optimization_barrier((done, carry))
        return jax.experimental.io_callback(bar.show, jax.typeof(done), done, count)

    types = jax.make_jaxpr(lambda: chunk(0, size, carry)[1])().out_avals if loop.length else []
    ys = [meshes.zero_rows(loop.length or 0, core.mapped_aval(size, 0, y)) for y in types]
    state = list(carry), ys, report(jnp.int32(0), ())
    chunks, rest = count // size + (count % size > 0).astype(jnp.int32), 0
    if loop.length is not None and (xs or ys):
        chunks, rest = jnp.minimum(chunks, loop.length // size), loop.length % size
    last = lambda state: advance((loop.length or 0) - rest, rest, state) if rest else state
    state = last(state) if loop.reverse else state
    start_of = lambda k: (chunks - 1 - k if loop.reverse else k) * size
    state = counted_loop(chunks, lambda k, s: advance(start_of(k), size, s), state, together)
    carry, ys, _ = state if loop.reverse else last(state)
    return [*carry, *ys]


def counted_loop(count: Any, body: Callable[[Any, Any], Any], state: Any, together: int) -> Any:
    """`lax.fori_loop` from zero, with `together` calls of `body` in each trip.

    A stencil cannot write over what it reads, so XLA would copy each new field back to where the
    loop keeps it. With several steps in a trip, the last can write there directly.
    """

    # Under `shard_map`, calls within a step still say that their results vary between devices,
    # which the loop would take for a change of type.
    def once(index: Any, state: Any) -> Any:
        return jax.tree.map(as_local, body(index, state))

    def trip(index: Any, state: Any) -> Any:
        for offset in range(together):
            state = once(index * together + offset, state)
        return state

    count, state = jax.tree.map(as_local, (count, state))
    trips = count // together
    state = lax.fori_loop(jnp.int32(0), trips, trip, state)
    return lax.fori_loop(trips * together, count, once, state) if together > 1 else state


class _Bar:
    """A compiled program may run many times, so a bar is opened at each start."""

    def __init__(self, label: str):
        self._label, self._lock = label, threading.Lock()
        self._bar: Any = None

    def show(self, done: Any, total: Any) -> Any:
        import tqdm.auto

        with self._lock:
            if self._bar is None and done == 0:
                self._bar = tqdm.auto.tqdm(total=int(total), desc=self._label)
            if self._bar is not None:
                self._bar.update(max(int(done) - self._bar.n, 0))
                if done >= total:
                    self._bar.close()
                    self._bar = None
        return done
