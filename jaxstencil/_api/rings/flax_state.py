"""A ring in `flax.serialization`, which takes no pytree that it has not been told of."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.arrays import holds_keys
from jaxstencil._api.rings.held import AnyRing
from jaxstencil._api.rings.priority_ring import PriorityRing
from jaxstencil._api.rings.ring import Ring


def register(serialization: Any) -> None:
    write, read = (functools.partial(each, serialization) for each in (_write, _read))
    for kind in Ring, PriorityRing:
        serialization.register_serialization_state(kind, write, read)


def _children(ring: AnyRing) -> tuple[dict[str, Any], Any]:
    """By the names that a checkpoint has for them, and what puts them together again."""
    named, tree = jax.tree.flatten_with_path(ring, lambda node: node is not ring)
    return {path[0].key: child for path, child in named}, tree


def _plain(ring: AnyRing) -> dict[str, Any]:
    """Random keys are stored as their data."""
    plain = jax.tree.map(lambda x: jax.random.key_data(x) if holds_keys(x) else x, ring)
    return _children(plain)[0]


def _write(serialization: Any, ring: AnyRing) -> dict[str, Any]:
    return serialization.to_state_dict(_plain(ring))


def _read(serialization: Any, target: AnyRing, state: dict[str, Any]) -> AnyRing:
    names, tree = _children(target)
    if set(state) != set(names):
        raise ValueError(
            f"The target needs the keys {tuple(names)}, but the stored ring has {tuple(state)}. "
            "Give the target the class and the `streams` that the ring was made with. If a later "
            "release stored it, upgrade jaxstencil."
        )
    like = jax.eval_shape(_plain, target)
    found = serialization.from_state_dict(like, state)
    arrays = jax.tree.map_with_path(_checked, like, found)
    return jax.tree.map(_with_keys, target, tree.unflatten(map(arrays.get, names)))


def _checked(path: Any, like: Any, array: Any) -> Any:
    """Flax checks neither, and a ring of another capacity would be read in the wrong order."""
    if (np.shape(array), array.dtype) != (like.shape, like.dtype):
        raise ValueError(
            f"The stored ring{jax.tree_util.keystr(path)} is {array.dtype}{list(array.shape)}, "
            f"where the target's is {like.dtype}{list(like.shape)}. Give the target the capacity "
            "and the example that the ring was made with."
        )
    # JAX cannot update in place what it has borrowed from NumPy.
    return jnp.array(array, copy=True)


def _with_keys(like: Any, array: Any) -> Any:
    return jax.random.wrap_key_data(array, dtype=like.dtype) if holds_keys(like) else array
