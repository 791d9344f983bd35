"""The `Ring` pytree, and its uniform draws."""

from __future__ import annotations

from typing import Any

import jax

from jaxstencil._api.arguments.checks import static_bool
from jaxstencil._api.rings import context, items, predicate, sampling, sequences, stored, windows
from jaxstencil._api.rings.cells import Table
from jaxstencil._api.rings.held import AnyRing, State, empty_state, flattening, state_of
from jaxstencil._api.rings.sampling import Sample
from jaxstencil._api.rings.sequences import Ends


class Ring(AnyRing):
    """The newest `capacity` items of a stream, as a pytree. Make one with `Ring.empty`.

    `ring_insert` and `ring_extend` add to it. Index 0 is the oldest item and -1 the newest.

    Each draw takes `streams`. If that is true, an item's leading axis lists parallel environments.
    A draw then picks a time and a stream, and has no such axis.
    """

    __module__ = "jaxstencil"
    __slots__ = ()

    @staticmethod
    def empty(capacity: int, example: Any) -> Ring:
        """A ring for items with the structure, shapes and dtypes of `example`, which it leaves out.

        `example` is any pytree of arrays, numbers or instances of `jax.ShapeDtypeStruct`.
        """
        return Ring._of(empty_state(items.storage_types(capacity, example)))

    def sample(self, key: Any, n: int, *, replace: bool = True, streams: bool = False) -> Sample:
        """`n` items, drawn uniformly from those held.

        If there are too few, an eager call raises `ValueError`, and a traced one sets `valid` to
        false for the draws that it could not make.
        """
        storage, count, _ = state_of(self)
        n, replace = items.whole_number(n, "n", 0), bool(replace)
        streams = static_bool(streams, "streams")
        drawn = sampling.sample(storage, count, sampling.as_key(key), n, replace, streams)
        if not context.is_eager():
            return self._after_reading(drawn)
        # The draw is harmless either way, and runs while this is checked.
        width = 1 if replace else Table.of(storage, streams).width
        sampling.check_enough(self._known_size() * width, n, replace)
        return drawn

    def sample_windows(
        self,
        key: Any,
        n: int,
        *,
        before: int = 0,
        after: int = 0,
        ends: Ends | None = None,
        streams: bool = False,
    ) -> Sample:
        """`n` uniform draws, each at place `before` among `before + 1 + after` consecutive items.

        `ends(item)` is true for an episode's last item. A place outside the drawn item's episode,
        or outside what the ring holds, is not `valid`, and repeats the nearest place that is.
        Items, indices and `valid` have leading axes `(n, before + 1 + after)`.
        """
        storage, count, _ = state_of(self)
        n, streams = items.whole_number(n, "n", 0), static_bool(streams, "streams")
        window = windows.Window.checked(storage, before, after, ends, streams)
        drawn = windows.sample(storage, count, sampling.as_key(key), window, n, streams)
        if context.is_eager():
            sampling.check_enough(self._known_size(), n)
        return self._after_reading(drawn)

    def sample_sequences(
        self, key: Any, n: int, length: int, *, ends: Ends | None = None, streams: bool = False
    ) -> Sample:
        """`n` runs of `length` consecutive items, drawn uniformly and with replacement.

        `ends(item)` is true for an episode's last item, which can then only come last in a run.
        So no run starts in the last `length - 1` steps of an episode: for n-step returns, use
        `sample_windows`. Items and indices have leading axes `(n, length)`, and `valid` has shape
        `(n,)`. If there is no such run, an eager call raises `ValueError`, and a traced one sets
        `valid` to false.
        """
        storage, count, _ = state_of(self)
        sampling.check_key(key := sampling.as_key(key))
        n, length = items.whole_number(n, "n", 0), items.whole_number(length, "length", 1)
        streams = static_bool(streams, "streams")
        is_end = predicate.trace(ends, storage, streams)
        drawn = sequences.sample(storage, count, key, is_end, n, length, streams)
        if context.is_eager():
            sequences.check_met(drawn, self._known_size(), ends is not None, length)
        return self._after_reading(drawn)


def _flatten(ring: Ring) -> tuple[tuple[Any, ...], None]:
    return flattening(ring)[:2], None


def _flatten_with_keys(ring: Ring) -> tuple[list[tuple[Any, Any]], None]:
    return list(zip(stored.KEYS, _flatten(ring)[0])), None


jax.tree_util.register_pytree_with_keys(
    Ring, _flatten_with_keys, lambda _, children: Ring._of(State(*children)), _flatten
)
jax.export.register_pytree_node_serialization(
    Ring,
    serialized_name="jaxstencil.Ring",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: None,
)
