"""Offsets that are known only at run time, made safe for any back end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._ir.layout import Layout


def index_dtype(length: int) -> np.dtype:
    """A type that holds every index of an array, and the one past its end."""
    if length < 2**31:
        return np.dtype(np.int32)
    if not jax.config.jax_enable_x64:
        raise Unsupported("computing indices into 2**31 elements or more needs jax_enable_x64")
    return np.dtype(np.int64)


def clamped(offsets: Sequence[Any], layout: Layout, array_shape: Sequence[int]) -> list[Any]:
    """For each array of offsets, the nearest at which the view fits."""
    length = math.prod(array_shape)
    least, greatest = layout.offset_range(length)
    # An offset is bounded in its own type first, so that converting it cannot wrap around.
    bounded = [jnp.clip(x, 0, min(greatest, jnp.iinfo(x.dtype).max)) for x in offsets]
    return [jnp.maximum(x.astype(index_dtype(length)), least) for x in bounded]
