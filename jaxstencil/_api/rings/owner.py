"""The ring inside a `RingBuffer`, and the newest items, which wait on the host to join it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.rings import context, counting, insert
from jaxstencil._api.rings.cells import Table
from jaxstencil._api.rings.held import AnyRing, State
from jaxstencil._api.rings.items import Layout
from jaxstencil._api.rings.sampling import Sample
from jaxstencil._api.rings.staging import Stage

# A ring with priorities is brought up to date for every draw, so it has a short batch too.
_FEW_ROWS = 4


class Owner:
    """Nothing else refers to `ring`, so each write may consume it."""

    def __init__(self, ring: AnyRing, streams: bool):
        storage, count, ranking = ring._state
        self.table, self.stage = Table.of(storage, streams), Stage(Layout.of_storage(storage))
        self._ring, self._sent, self._has_x64 = ring, int(count), jax.config.jax_enable_x64
        self._priorities = None
        if ranking is not None:
            self._priorities = np.zeros((self.stage.rows, *self.table.shape[1:]), np.float32)
        # The largest priority so far, with those that wait. None if only the ring knows.
        self._largest: float | None = None

    @property
    def size(self) -> int:
        return min(self._sent + self.stage.filled, self.table.capacity)

    @property
    def storage(self) -> Any:
        """Without the items that wait."""
        return self._ring._state.storage

    def add(self, item: Any, priority: np.ndarray | None) -> None:
        if self.stage.filled == self.stage.rows:
            self._send()
        self.stage.add(item)
        if self._priorities is not None:
            self._priorities[self.stage.filled - 1] = self._counted(priority)

    def add_rows(self, leaves: list[np.ndarray], priority: np.ndarray | None) -> None:
        """`priority` has a leading axis, if it is given."""
        stage, n = self.stage, len(leaves[0])
        if self._priorities is not None and n:
            counted = np.transpose(self._counted(priority))
            priority = np.broadcast_to(counted, (*self.table.shape[1:], n)).T
        # An item that later ones push out still counts towards the largest priority.
        done = 0 if self._priorities is not None else max(0, n - self.table.capacity)
        while done < n:
            if stage.filled == stage.rows:
                self._send()
            first, added = stage.filled, stage.add_rows(leaves, done)
            if self._priorities is not None and priority is not None:
                self._priorities[first : stage.filled] = priority[done : done + added]
            done += added

    def clear(self) -> None:
        """The serials go on, so that no earlier id comes to name a later item."""

        def emptied(ring: AnyRing) -> AnyRing:
            storage, count, ranking = ring._state
            if ranking is not None:
                nodes, largest = map(jnp.zeros_like, (ranking.nodes, ranking.largest))
                ranking = dataclasses.replace(ranking, nodes=nodes, largest=largest)
            return ring._of(State(storage, jnp.zeros_like(count), ranking))

        self.stage.clear()
        self.change(emptied)
        self._sent = 0

    def change(self, write: Callable[[Any], AnyRing]) -> None:
        ring = self.up_to_date()
        self._ring, self._largest = self._eagerly(lambda: write(ring)), None

    def read(self, read: Callable[[Any], Any]) -> Any:
        ring = self.up_to_date()
        return self._eagerly(lambda: read(ring))

    def up_to_date(self) -> AnyRing:
        if self.stage.filled:
            self._send()
        return self._ring

    def draw(self, sample: Callable[[Any, Any], Sample], n: int, after: int = 0) -> Sample:
        """`sample(storage, count)`, which reads only the items at the indices that it gives.

        A few draws from a large ring seldom meet an item that waits, and sending those costs more
        than the draws do. So they are first made as if it had been sent. Looking at what they met
        would stall an accelerator, but not a CPU.
        """
        waiting, size = self.stage.filled, self.size
        count = counting.after(self._sent + waiting, self.table.capacity)
        if 2 * n * (waiting + after) < size and waiting and n and context.is_on_cpu():
            drawn = sample(self.storage, count)
            times = drawn.indices[0] if type(drawn.indices) is tuple else drawn.indices
            if np.asarray(times).max() < size - waiting:
                return drawn
        return sample(self.up_to_date()._state.storage, count)

    def _counted(self, priority: np.ndarray | None) -> Any:
        """What new items get. It counts towards the largest."""
        if self._largest is None:
            self._largest = float(np.asarray(self._ring._state.ranking.largest))
        given: Any = (self._largest or 1.0) if priority is None else priority
        self._largest = max(self._largest, given if priority is None else float(priority.max()))
        return given

    def _send(self) -> None:
        stage, priorities = self.stage, None
        rows = stage.rows
        if self._priorities is not None:
            rows = min(rows, _FEW_ROWS) if stage.filled <= _FEW_ROWS else rows
            priorities = self._priorities[:rows].copy()

        def inserted() -> AnyRing:
            leaves, mask = stage.batch(rows)
            return insert.inserting(self._ring, True, leaves, priorities, mask, True, "auto")

        self._ring = self._eagerly(inserted)
        self._sent += stage.filled
        stage.clear()

    def _eagerly(self, work: Callable[[], Any]) -> Any:
        # Another thread may have another setting, under which JAX would narrow the ring.
        if context.may_consume() and self._has_x64 <= jax.config.jax_enable_x64:
            return work()
        with (
            outside_any_trace(),
            jax.enable_x64(self._has_x64),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            return work()


@contextlib.contextmanager
def outside_any_trace() -> Iterator[None]:
    with jax.core.eval_context(), jax.disable_jit(False):
        yield
