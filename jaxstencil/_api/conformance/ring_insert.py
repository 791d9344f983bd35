"""Conformance cases for `ring_insert_p`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.conformance.case import Case, numbers
from jaxstencil._api.rings import Ring, ring_extend, ring_insert
from jaxstencil.primitives.ring_insert import ring_insert_p


def _nearly_full(old: Any) -> Ring:
    return ring_extend(Ring.empty(len(old) + 1, old[0]), old, backend="xla")


def _held(ring: Ring) -> Any:
    return ring[jnp.arange(ring.capacity)]


def _one_item(backend: str, old: Any, item: Any) -> Any:
    return _held(ring_insert(_nearly_full(old), item, backend=backend))


def _masked_batch(backend: str, old: Any, new: Any, mask: Any) -> Any:
    return _held(ring_extend(_nearly_full(old), new, mask=mask, backend=backend))


def _batch_of_rings(backend: str, old: Any, new: Any, mask: Any) -> Any:
    narrow = lambda x: x.astype(jnp.bfloat16)
    extended = jax.vmap(lambda *lane: _masked_batch(backend, *lane))(narrow(old), narrow(new), mask)
    return extended.astype(np.float32)


def _pullback(backend: str, old: Any, new: Any) -> Any:
    held, pull = jax.vjp(lambda old, new: _masked_batch(backend, old, new, None), old, new)
    return pull(held)


CASES = [
    Case("one item", ring_insert_p, _one_item, lambda: (numbers(4, 7, 13), -numbers(7, 13))),
    Case(
        "a masked batch longer than the ring",
        ring_insert_p,
        _masked_batch,
        lambda: (numbers(4, 130), -numbers(11, 130), np.arange(11) % 4 != 1),
    ),
    Case(
        "a batch of bfloat16 rings",
        ring_insert_p,
        _batch_of_rings,
        lambda: (numbers(3, 4), -numbers(3, 3), np.tri(3, k=0, dtype=bool)),
    ),
    Case("a pullback", ring_insert_p, _pullback, lambda: (numbers(4, 2), -numbers(3, 2))),
]
