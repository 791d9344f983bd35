"""A ring in `flax.serialization`, which takes no pytree that it has not been told of."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.arrays import holds_keys
from jaxstencil._api.rings import stored
from jaxstencil._api.rings.ring import Ring, assemble

_NAMES = stored.STORAGE_KEY.key, stored.COUNT_KEY.key


def register(serialization: Any) -> None:
    serialization.register_serialization_state(
        Ring, functools.partial(_write, serialization), functools.partial(_read, serialization)
    )


def _plain(ring: Ring) -> dict[str, Any]:
    """Random keys are stored as their data."""
    plain = jax.tree.map(lambda x: jax.random.key_data(x) if holds_keys(x) else x, ring)
    return dict(zip(_NAMES, (plain._storage, plain._count)))


def _write(serialization: Any, ring: Ring) -> dict[str, Any]:
    return serialization.to_state_dict(_plain(ring))


def _read(serialization: Any, target: Ring, state: dict[str, Any]) -> Ring:
    if set(state) != set(_NAMES):
        raise ValueError(
            f"A stored ring has the keys {_NAMES}, but this has {tuple(state)}. If a later release "
            "stored it, upgrade jaxstencil."
        )
    like = jax.eval_shape(_plain, target)
    found = serialization.from_state_dict(like, state)
    arrays = jax.tree.map_with_path(_checked, like, found)
    return jax.tree.map(_with_keys, target, assemble(*map(arrays.get, _NAMES)))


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
