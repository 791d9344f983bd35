"""Recognises arrays among what users pass, and makes arrays that JAX can borrow."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

KINDS: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
_KIND_OF_LETTER = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
_NUMBERS = (int, float, complex, np.number, np.bool_)
# JAX reads an array that is aligned to this without copying it.
ALIGNMENT = 64


def as_array_if_data(value: Any, sequences: Any = list) -> Any:
    """Buffers, objects with `__array__` and nested lists of numbers become arrays."""
    if isinstance(value, (jax.Array, np.ndarray, np.generic, str, type, *_NUMBERS)):
        return value
    if isinstance(value, sequences):
        if not _holds_only_scalars(value):
            return value
        has_jax_scalars = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
        return jnp.asarray(value) if has_jax_scalars else np.asarray(value)
    if hasattr(value, "__jax_array__"):
        return jnp.asarray(value)
    if hasattr(value, "__array__"):
        return np.asarray(value)
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        return value


def _holds_only_scalars(value: Any) -> bool:
    """An outer `jit` turns a list's numbers into tracers, which must not change its meaning."""
    if type(value) in (list, tuple):
        return all(map(_holds_only_scalars, value))
    is_plain = isinstance(value, (range, *_NUMBERS))
    return is_plain or (isinstance(value, jax.Array) and value.ndim == 0)


@functools.lru_cache(maxsize=64)
def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def holds_keys(value: Any) -> bool:
    return is_key(getattr(value, "dtype", float))


def kind_of(dtype: Any) -> int:
    """An index in `KINDS`, or -1 if it is no number. A higher kind can hold values of a lower."""
    if (letter := getattr(dtype, "kind", "?")) != "V":
        return _KIND_OF_LETTER.get(letter, -1)
    return next((rank for rank, kind in enumerate(KINDS) if jnp.issubdtype(dtype, kind)), -1)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    raw = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)
