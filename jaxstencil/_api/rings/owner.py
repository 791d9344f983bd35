"""The ring inside a `RingBuffer`, and the newest items, which wait on the host to join it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.arrays import greatest
from jaxstencil._api.rings import cells, context, counting, ranking, sampling, windows
from jaxstencil._api.rings.cells import Table
from jaxstencil._api.rings.held import AnyRing, State
from jaxstencil._api.rings.items import Layout
from jaxstencil._api.rings.journal import Journal
from jaxstencil._api.rings.priority_ring import PriorityRing
from jaxstencil._api.rings.ring import Ring
from jaxstencil._api.rings.staging import Stage
from jaxstencil._api.rings.windows import Window
from jaxstencil._api.rings.writing import written
from jaxstencil.primitives.ring_read import SKIP


class Owner:
    """Nothing else refers to its arrays, so each write may consume them.

    `storage` and `_count` lack the items that are in `stage`.
    """

    def __init__(self, state: State, streams: bool):
        self.storage, self._count, held = state
        self.table = Table.of(self.storage, streams)
        self.stage = Stage(Layout.of_storage(self.storage), self.table.capacity)
        self._sent, self._has_x64 = int(self._count), jax.config.jax_enable_x64
        self._numbers: dict[int, jax.Array] = {}
        self.journal = None if held is None else Journal(held, self.table, self._sent)

    @property
    def size(self) -> int:
        return min(self._sent + self.stage.filled, self.table.capacity)

    def add(self, item: Any, priority: np.ndarray | None) -> None:
        if self.stage.filled == self.stage.rows:
            self._send()
        self.stage.add(item)
        if self.journal:
            self.journal.insert(1, priority)

    def add_rows(self, leaves: list[np.ndarray], priority: np.ndarray | None) -> None:
        n = len(leaves[0])
        # An item that later ones push out still counts towards the largest priority.
        done = 0 if self.journal else max(0, n - self.table.capacity)
        while done < n:
            if self.stage.filled == self.stage.rows:
                self._send()
            added = self.stage.add_rows(leaves, done)
            if self.journal:
                self.journal.insert(added, None if priority is None else priority[done:][:added])
            done += added

    def clear(self) -> None:
        with context.as_at_top_level():
            self._count, self._sent = jnp.zeros_like(self._count), 0
            self.stage.clear(is_in_use=False)
            if self.journal:
                self.journal.clear()

    def read(self, read: Callable[[Any], Any]) -> Any:
        """`read(ring)`, on a ring that is up to date."""
        if self.stage.filled:
            self._send()
        with context.as_at_top_level(self._has_x64):
            if not self.journal:
                return read(Ring._of(State(self.storage, self._count)))
            return read(PriorityRing._of(State(self.storage, self._count, self.journal.ranking())))

    def change(self, write: Callable[[Any], AnyRing]) -> None:
        """For a write that changes only items."""
        self.storage, self._count, held = self.read(write)._state
        if self.journal:
            self.journal.nodes = held.nodes

    def sample(self, key: Any, n: int, replace: bool, streams: bool, window: Window | None) -> Any:
        after = window.after if window else 0
        with context.as_at_top_level(self._has_x64):
            if not (journal := self.journal):
                return self._draw(_sample, n, after, key, window, n, replace, streams)
            drawn = self._draw(
                lambda storage, *_: journal.sample(storage, key, window, n), n, after
            )
        ranking.check_met(drawn, self.size)
        return drawn

    def _draw(self, sample: Callable[..., Any], n: int, after: int, *arguments: Any) -> Any:
        """`sample(storage, count, waiting, *arguments)`, which reads only at the indices it gives.

        A few draws from a large ring seldom meet an item that waits, and sending those costs more
        than the draws do. So they are first made as if it had been sent. Looking at what they met
        would stall an accelerator, but not a CPU.
        """
        waiting, size = self.stage.filled, self.size
        is_unlikely = waiting and 0 < 2 * n * (waiting + after) < size
        if is_unlikely and context.is_on_cpu() and not jax.config.jax_debug_key_reuse:
            drawn = sample(self.storage, self._count, self._on_device(waiting), *arguments)
            times = drawn.indices[0] if type(drawn.indices) is tuple else drawn.indices
            if greatest(np.asarray(times)) < size - waiting:
                return drawn
        if waiting:
            self._send()
        return sample(self.storage, self._count, self._on_device(0), *arguments)

    def _on_device(self, number: int) -> jax.Array:
        """A NumPy number would take as long to pass as an append does."""
        if number not in self._numbers:
            self._numbers[number] = jnp.array(number, np.uint32)
        return self._numbers[number]

    def _send(self) -> None:
        stage = self.stage
        slots = ((self._sent + np.arange(stage.rows)) % self.table.capacity).astype(np.int32)
        slots[stage.filled :] = SKIP
        with context.as_at_top_level(self._has_x64):
            self.storage, self._count = _extended(
                self.storage, self._count, self._on_device(stage.filled), slots, stage.leaves()
            )
        self._sent += stage.filled
        stage.clear(is_in_use=not (context.is_on_cpu() and self._count.is_ready()))


@functools.partial(jax.jit, donate_argnums=(0, 1))
def _extended(storage: Any, count: Any, n: Any, slots: Any, leaves: list[Any]) -> tuple[Any, Any]:
    """XLA would hand its own scatter to another thread, which takes longer than the copy."""
    table, (held, tree) = Table.of(storage), jax.tree.flatten(storage)
    backend = cells.backend_for_draws(storage, table, len(slots))
    write = functools.partial(written, slots=slots, masked=True, backend=backend, least_native=0)
    storage = jax.tree.unflatten(tree, map(write, held, leaves))
    return storage, counting.advanced(count, table.capacity, n)


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def _sample(
    storage: Any,
    count: Any,
    waiting: Any,
    key: Any,
    window: Window | None,
    n: int,
    replace: bool,
    streams: bool,
) -> sampling.Sample:
    count = counting.advanced(count, Table.of(storage).capacity, waiting)
    if window is None:
        return sampling.sample(storage, count, key, n, replace, streams)
    return windows.sample(storage, count, key, window, n, streams)
