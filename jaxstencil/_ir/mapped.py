"""The `vmap`s that a primitive has recorded, and left for its lowering to apply."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

# For each `vmap`, from the innermost out, which operands have its axis in front.
Mapped = tuple[tuple[bool, ...], ...]


def over_batch(
    fun: Callable[..., Sequence[Any]], *arrays: Any, mapped: Mapped, **params: Any
) -> Sequence[Any]:
    fun = functools.partial(fun, **params)
    for flags in mapped:
        fun = jax.vmap(fun, tuple(0 if flag else None for flag in flags))
    return fun(*arrays)
