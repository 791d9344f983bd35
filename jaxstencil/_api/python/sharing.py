"""Knows which arrays and containers may be one and the same.

Where paths meet, a variable that holds different arrays gets a new one, which stands for any of
them. A write to it would miss those, and a write to those would miss it. So after such a write,
the other can no longer be read. It seldom is.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxstencil._api.python.arrays import changeable_parts

# What holds a pytree, and a path into that.
Place = tuple[Any, tuple[Any, ...]]
# What is at the place may be what is at another, or the object with that key.
Fact = tuple[Place, Place | int]


class Sharing:
    def __init__(self, key_of: Callable[[Any], int]):
        self.partners: dict[int, set[int]] = collections.defaultdict(set)
        self._key_of = key_of

    def facts(self, held: Mapping[Any, Any]) -> set[Fact]:
        """What would be true of stand-ins for these values."""
        keys, facts = self._keys(held), set[Fact]()
        for place, key in keys.items():
            may_be = {key, *self.partners[key]}
            facts.update((place, x) for x in may_be)
            facts.update((place, other) for other, x in keys.items() if x in may_be)
        return facts

    def record(self, stand_ins: Mapping[Any, Any], facts: Iterable[Fact]) -> None:
        keys = self._keys(stand_ins)
        for place, other in facts:
            first, second = keys.get(place), other if isinstance(other, int) else keys.get(other)
            if first is not None and second is not None and first != second:
                self.partners[first].add(second)
                self.partners[second].add(first)

    def _keys(self, held: Mapping[Any, Any]) -> dict[Place, int]:
        """A container's contents come as a copy of it, which nothing shares."""
        return {
            (holder, path): self._key_of(part)
            for holder, value in held.items()
            for path, part in changeable_parts(value)
            if path or not hasattr(holder, "container")
        }
