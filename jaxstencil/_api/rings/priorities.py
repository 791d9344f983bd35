"""Checks on the priorities that users pass."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jaxstencil._api.arguments.arrays import greatest, kind_of, least
from jaxstencil._api.arguments.convert import as_wide_array

_TINY, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def checked_priorities(
    given: Any, name: str, shapes: Collection[tuple[int, ...]], wanted: Any, must_be_good: bool
) -> Any:
    """An array of one of those shapes. A bad value raises only where `wanted` is None or true."""
    array = as_wide_array(given, name)
    if not 0 <= kind_of(array.dtype) <= 2:
        raise TypeError(f"{name} must be real, got {array.dtype}.")
    if array.shape not in shapes:
        listed = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(f"{name} must have shape {listed}, got {array.shape}.")
    if isinstance(array, jax.Array) and not must_be_good:
        return array
    array = np.asarray(array, np.float64)
    if not array.size or _TINY <= least(array) <= greatest(array) <= _LARGEST:
        return array.astype(np.float32)
    is_good = (array >= 0) & (array <= _LARGEST)
    if not is_good.all():
        if must_be_good:
            _refuse_any(array[~is_good & _on_leading_axes(wanted, array)], name)
        array = np.where(is_good, array, -1)
    # Narrowing would make a zero of a tiny one.
    return np.where(array > 0, np.maximum(array, _TINY), array).astype(np.float32)


def _on_leading_axes(wanted: Any, array: np.ndarray) -> Any:
    if wanted is None:
        return True
    wanted = np.asarray(wanted)
    return (
        np.expand_dims(wanted, tuple(range(wanted.ndim, array.ndim)))
        if array.ndim
        else wanted.any()
    )


def _refuse_any(values: np.ndarray, name: str) -> None:
    if values.size:
        raise ValueError(
            f"{name} must be finite in float32 and not negative, but holds {values.flat[0]}. The "
            "ring is unchanged. Take an error's absolute value, and look for the cause of a NaN."
        )


def for_items(
    given: Any, leading: tuple[int, ...], streams: int | None, mask: Any, must_be_good: bool
) -> Any:
    """One for all, one for each item, or one for each stream of each."""
    shapes = (), leading, (*leading, streams) if streams else leading
    return checked_priorities(given, "priority", shapes, mask, must_be_good)
