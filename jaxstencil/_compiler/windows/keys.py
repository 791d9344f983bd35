"""Integers that order as other values do. Their extremes take one instruction, even with NaN."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax


def key_of(x: Any, *, nan_is_least: bool = False, ties_zeros: bool = False) -> Any:
    x = lax.stop_gradient(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(np.uint8) if x.dtype == np.bool_ else x
    signed = np.iinfo(f"i{x.dtype.itemsize}")
    key = _with_negatives_flipped(lax.bitcast_convert_type(x, signed.dtype))
    if ties_zeros:
        key = lax.select(x == 0, lax.full_like(key, 0), key)
    # Both are the keys of NaNs.
    return lax.select(x != x, lax.full_like(key, signed.min if nan_is_least else signed.max), key)


def value_of(key: Any, dtype: Any) -> Any:
    if not jnp.issubdtype(dtype, jnp.floating):
        return key.astype(dtype)
    return lax.bitcast_convert_type(_with_negatives_flipped(key), dtype)


def _with_negatives_flipped(bits: Any) -> Any:
    return lax.select(bits < 0, bits ^ lax.full_like(bits, np.iinfo(bits.dtype).max), bits)
