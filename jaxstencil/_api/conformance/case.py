"""The form of a conformance case, and data for one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend import core


@dataclasses.dataclass(frozen=True)
class Case:
    """`fun(backend, *arguments())` is traceable, and runs `primitive` on that back end.

    `tolerance` is relative to the largest expected value. `x64` cases run with 64-bit types on.
    """

    name: str
    primitive: core.Primitive
    fun: Callable[..., Any]
    arguments: Callable[[], Sequence[Any]]
    tolerance: float = 1e-5
    x64: bool = False


def numbers(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)
