"""JAX's operations that only move elements, as NumPy functions that work on any dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np


def _broadcast_in_dim(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape))
    ordered = x.transpose(np.argsort(broadcast_dimensions).astype(int))
    return np.broadcast_to(ordered.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)


def _reshape(x: Any, *, new_sizes: Any, dimensions: Any, **_: Any) -> Any:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    return x[(*map(slice, start_indices, limit_indices, strides or [1] * x.ndim), ...)]


def _unstack(x: Any, *, axis: int, **_: Any) -> list[Any]:
    moved = np.moveaxis(x, axis, 0)
    return [moved[i, ...] for i in range(len(moved))]


def _pad(x: Any, fill: Any, *, padding_config: Any, **_: Any) -> Any:
    for axis, (low, high, interior) in enumerate(padding_config):
        x = np.moveaxis(x, axis, 0)
        size = low + high + len(x) + interior * max(len(x) - 1, 0)
        padded = np.broadcast_to(fill, (size, *x.shape[1:])).copy()
        places = low + (interior + 1) * np.arange(len(x))
        fits = (places >= 0) & (places < size)
        padded[places[fits]] = x[fits]
        x = np.moveaxis(padded, 0, axis)
    return x


_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "copy": lambda x, **_: x,
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda x, *, dimensions, **_: np.flip(x, dimensions) if dimensions else x,
    "slice": _slice,
    "split": lambda x, *, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, *, dimensions, **_: np.squeeze(x, dimensions),
    "stack": lambda *xs, axis, **_: np.stack(xs, axis),
    "tile": lambda x, *, reps, **_: np.tile(x, reps),
    "transpose": lambda x, *, permutation, **_: x.transpose(permutation),
    "unstack": _unstack,
}


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Arithmetic whose result may not fit its integer type.
MAY_WRAP = names("add integer_pow mul neg shift_left square sub")
# Operations whose every result element depends only on the same element of each operand.
ELEMENTWISE = names(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp complex conj convert_element_type cos cosh cospi digamma div eq erf erf_inv erfc exp exp2
    expm1 floor fma ge gt imag integer_pow is_finite jaxstencil_from_f16 jaxstencil_guard
    jaxstencil_round_bf16 jaxstencil_to_f16 le lgamma log log1p log2 logistic lt max min mul ne neg
    not one_minus_square or pow real rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan tanh xor"""
)
# On one device, and once derivatives are taken, these give their operands.
UNCHANGED = names(
    "copy name optimization_barrier pvary reshard sharding_constraint stage stop_gradient"
)


def is_move(name: str) -> bool:
    return name in _MOVES


def move(name: str, arrays: list[np.ndarray], params: dict[str, Any]) -> list[np.ndarray]:
    moved = _MOVES[name](*arrays, **params)
    return moved if isinstance(moved, list) else [moved]
