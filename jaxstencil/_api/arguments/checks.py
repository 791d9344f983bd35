"""Checks on functions, and on integers that must be known when tracing."""

from __future__ import annotations

import operator
from typing import Any

import jax
import numpy as np


def check_function(value: Any, name: str, taking: str = "") -> None:
    """`taking` describes its arguments, for the message."""
    if not callable(value):
        of = f" of {taking}" if taking else ""
        raise TypeError(f"{name} must be a function{of}, got {value!r:.80}.")


def static_int(value: Any, name: str, least: int | None = None, most: int | None = None) -> int:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be known when tracing, but is a traced value. Pass a Python int, and "
            "mark it as static if it is an argument of jax.jit."
        )
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}.") from None
    if least is not None and (number < least or (most is not None and number > most)):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {bounds}, got {number}.")
    return number


def static_bool(value: Any, name: str) -> bool:
    if isinstance(value, jax.core.Tracer) or value not in (False, True):
        raise TypeError(f"{name} must be True or False, and not traced; got {value!r}.")
    return bool(value)


def static_ints(values: Any, name: str, least: int | None = None) -> tuple[int, ...]:
    """One integer, or a sequence of them."""
    if isinstance(values, jax.core.Tracer) or not np.iterable(values):
        return (static_int(values, name, least),)
    return tuple(static_int(value, f"{name}[{i}]", least) for i, value in enumerate(values))
