"""The priorities of a `RingBuffer`, with the newest changes to them waiting on the host.

A call into JAX costs more than a few dozen changes do, so they travel with the next draw. A new
item's id is known beforehand, which makes its first priority a change like any other.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.arrays import greatest
from jaxstencil._api.rings import context, counting, ranking
from jaxstencil._api.rings.cells import Table
from jaxstencil._api.rings.ranking import PrioritySample, Ranking
from jaxstencil._api.rings.windows import Window

_ROOM = 4096


class Journal:
    """`nodes` lacks the first `_filled` changes. The other numbers are up to date."""

    def __init__(self, held: Ranking, table: Table, count: int):
        self.nodes, self._table, self._inserts = held.nodes, table, count
        self._largest, self._serial = float(held.largest), int(held.serial)
        self._ids, self._values = np.empty(_ROOM, np.int32), np.empty(_ROOM, np.float32)
        self._filled = 0

    def insert(self, n: int, priority: np.ndarray | None) -> None:
        """Of `n` new items. `priority` has a value for all, for each item or for each cell."""
        width, first, period = self._table.width, self._serial, ranking.period(self._table)
        self._inserts, self._serial = self._inserts + n, (first + n) % period
        values: Any = priority
        if priority is None:
            values = self._largest = self._largest or 1.0
        else:
            self._largest = max(self._largest, greatest(priority))
        if n * width == 1 and self._filled < _ROOM:
            self._ids[self._filled], self._values[self._filled : self._filled + 1] = first, values
            self._filled += 1
            return
        ids = np.arange(first * width, (first + n) * width) % (period * width)
        self._record(ids, np.repeat(values, len(ids) // np.size(values)))

    def update(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        self._record(ids.ravel(), priorities.repeat(1 if priorities.ndim else ids.size))
        # Whether it counts depends on whether its item is still held, which the ring works out.
        if ids.size and greatest(priorities) > self._largest:
            self._apply()

    def clear(self) -> None:
        """The serials go on, so that no earlier id comes to name a later item."""
        self.nodes = Ranking.empty(self._table).nodes
        self._inserts, self._largest, self._filled = 0, 0.0, 0

    def ranking(self) -> Ranking:
        if self._filled:
            self._apply()
        largest, serial = jnp.array(self._largest, np.float32), jnp.array(self._serial, np.uint32)
        return Ranking(self.nodes, largest, serial, bool(self._table.streams))

    def sample(self, storage: Any, key: Any, window: Window | None, n: int) -> PrioritySample:
        room = min(_ROOM, n + 16 * self._table.width)
        if self._filled > room:
            self._apply()
        self.nodes, drawn = _sample(
            self.nodes, self._packet(room), storage, key, window, n, self._table
        )
        self._filled = 0
        return drawn

    def _record(self, ids: np.ndarray, values: np.ndarray) -> None:
        while len(ids):
            if self._filled == _ROOM:
                self._apply()
            start, n = self._filled, min(len(ids), _ROOM - self._filled)
            self._ids[start : start + n], self._values[start : start + n] = ids[:n], values[:n]
            self._filled, ids, values = start + n, ids[n:], values[n:]

    def _apply(self) -> None:
        with context.as_at_top_level():
            held = _applied(self.nodes, self._packet(_ROOM), self._table)
        self.nodes, self._filled = held.nodes, 0
        self._largest = float(held.largest)

    def _packet(self, room: int) -> np.ndarray:
        """The changes and the ring's numbers as one array of words, since each array has a cost."""
        packet, n = np.full((2, room + 2), -1, np.int32), self._filled
        packet[0, :n], packet[1, :n] = self._ids[:n], self._values[:n].view(np.int32)
        packet.view(np.uint32)[0, -2] = counting.after(self._inserts, self._table.capacity)
        packet[0, -1], packet.view(np.float32)[1, -1] = self._serial, self._largest
        return packet


def _unpacked(nodes: Any, packet: Any, table: Table) -> tuple[Ranking, Any]:
    """The ranking after the changes, and the count."""
    values, (count, serial) = packet[1].view(np.float32), packet[0, -2:].view(np.uint32)
    held = Ranking(nodes, values[-1], serial, bool(table.streams))
    return held.updated(table, count, packet[0, :-2], values[:-2]), count


@functools.partial(jax.jit, static_argnums=2, donate_argnums=0)
def _applied(nodes: Any, packet: Any, table: Table) -> Ranking:
    return _unpacked(nodes, packet, table)[0]


@functools.partial(jax.jit, static_argnums=(5, 6), donate_argnums=0)
def _sample(
    nodes: Any, packet: Any, storage: Any, key: Any, window: Window | None, n: int, table: Table
) -> tuple[Any, PrioritySample]:
    held, count = _unpacked(nodes, packet, table)
    return held.nodes, ranking.sample(storage, count, held, key, window, n)
