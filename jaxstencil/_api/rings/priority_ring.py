"""The `PriorityRing` pytree, and its draws."""

from __future__ import annotations

from typing import Any

import jax

from jaxstencil._api.arguments.checks import static_bool
from jaxstencil._api.rings import context, items, ranking, sampling, stored
from jaxstencil._api.rings.cells import Table
from jaxstencil._api.rings.held import AnyRing, State, empty_state, flattening, state_of
from jaxstencil._api.rings.ranking import PrioritySample, Ranking
from jaxstencil._api.rings.sequences import Ends
from jaxstencil._api.rings.windows import Window


class PriorityRing(AnyRing):
    """A ring that draws each item in proportion to its priority. Make one with `empty`.

    It is a pytree, and is indexed and written as a `Ring` is. `ring_prioritize` sets priorities.
    """

    __module__ = "jaxstencil"
    __slots__ = ()

    @staticmethod
    def empty(capacity: int, example: Any, *, streams: bool = False) -> PriorityRing:
        """As `Ring.empty`. With `streams`, each stream's part of an item has its own priority."""
        types = items.storage_types(capacity, example)
        table = Table.of(types, static_bool(streams, "streams"))
        table.check_size(ranking.MAX_CELLS)
        return PriorityRing._of(empty_state(types)._replace(ranking=Ranking.empty(table)))

    def sample(self, key: Any, n: int, *, streams: bool | None = None) -> PrioritySample:
        """`n` independent draws. Each has the probability of its priority over the total.

        If no priority is positive, an eager call raises `ValueError`, and a traced one sets `valid`
        to false. `streams` is the ring's own, and need not be given.
        """
        return self._draw(self._checked_state(streams), key, n, None)

    def sample_windows(
        self,
        key: Any,
        n: int,
        *,
        before: int = 0,
        after: int = 0,
        ends: Ends | None = None,
        streams: bool | None = None,
    ) -> PrioritySample:
        """As `Ring.sample_windows`. The probabilities and ids are those of the drawn items."""
        state = self._checked_state(streams)
        window = Window.checked(state.storage, before, after, ends, state.ranking.streams)
        return self._draw(state, key, n, window)

    def priorities(self) -> jax.Array:
        """Oldest first, of shape `(capacity,)` or `(capacity, streams)`. Zero from `size` on."""
        storage, count, held = state_of(self)
        table = Table.of(storage, held.streams)
        return self._after_reading(ranking.oldest_first(held, count, table))

    def _checked_state(self, streams: bool | None) -> State:
        state = state_of(self)
        check_streams(streams, state.ranking.streams)
        return state

    def _draw(self, state: State, key: Any, n: int, window: Window | None) -> PrioritySample:
        n = items.whole_number(n, "n", 0)
        drawn = ranking.sample(*state, sampling.as_key(key), window, n)
        if context.is_eager():
            ranking.check_met(drawn, state.counter)
        return self._after_reading(drawn)


def check_streams(asked: bool | None, own: bool) -> None:
    if asked is not None and static_bool(asked, "streams") != own:
        raise ValueError(
            f"streams is {asked}, but these priorities were made with streams={own}. Choose it "
            "when you make the ring, and leave it out here."
        )


def _flatten(ring: PriorityRing) -> tuple[tuple[Any, ...], bool]:
    storage, count, held = flattening(ring)
    return (storage, count, held.nodes, held.largest, held.serial), held.streams


def _flatten_with_keys(ring: PriorityRing) -> tuple[list[tuple[Any, Any]], bool]:
    children, streams = _flatten(ring)
    return list(zip(stored.priority_keys(streams), children)), streams


def _unflatten(streams: bool, children: Any) -> PriorityRing:
    storage, count, nodes, largest, serial = children
    return PriorityRing._of(State(storage, count, Ranking(nodes, largest, serial, streams)))


jax.tree_util.register_pytree_with_keys(PriorityRing, _flatten_with_keys, _unflatten, _flatten)
jax.export.register_pytree_node_serialization(
    PriorityRing,
    serialized_name="jaxstencil.PriorityRing",
    serialize_auxdata=lambda streams: bytes([streams]),
    deserialize_auxdata=lambda data: bool(data[0]),
)
