"""Kinds of dtype, and arrays that JAX can borrow."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

KINDS: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
_KIND_OF_LETTER = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
# JAX reads an array that is aligned to this without copying it.
ALIGNMENT = 64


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


def in_native_order(dtype: Any) -> Any:
    return dtype if getattr(dtype, "isnative", True) else dtype.newbyteorder("=")


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    raw = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)


def greatest(array: np.ndarray) -> Any:
    """`array.max()` as a Python number, in a fifth of the time if the array is short."""
    return array.item(array.argmax())


def least(array: np.ndarray) -> Any:
    return array.item(array.argmin())
