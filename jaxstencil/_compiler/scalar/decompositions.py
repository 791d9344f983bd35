"""Operations written in terms of simpler ones, for every code generator."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxstencil._base import compat
from jaxstencil._compiler.scalar import elementary
from jaxstencil._ir.tables import add_decomposition


def _integer_pow(x: Any, *, y: int) -> Any:
    result, square, exponent = None, x, abs(y)
    while exponent:
        if exponent & 1:
            result = square if result is None else result * square
        exponent >>= 1
        square = square * square
    if result is None:
        return jnp.ones_like(x)
    return 1 / result if y < 0 else result


def _sign(x: Any) -> Any:
    positive = jnp.where(x > 0, jnp.ones_like(x), x)
    if jnp.issubdtype(x.dtype, jnp.unsignedinteger):
        return positive
    return jnp.where(x < 0, -jnp.ones_like(x), positive)


def _round(x: Any, *, rounding_method: lax.RoundingMethod) -> Any:
    below = jnp.floor(abs(x))
    excess = abs(x) - below
    up = excess >= 0.5
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        up = (excess > 0.5) | (up & (jnp.floor(below / 2) * 2 != below))
    return elementary.with_sign_of(x, jnp.where(up, below + 1, below))


def _polynomial(x: Any, *coefficients: Any) -> Any:
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


def _total_order(x: Any) -> Any:
    """Integers that order as the floats do, from negative NaN to positive, with -0 below 0."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    bits = lax.bitcast_convert_type(x, f"i{x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _top_k(x: Any, *, k: int, axis: int, **_: Any) -> list[Any]:
    operands = ~_total_order(x), x, lax.broadcasted_iota(jnp.int32, x.shape, axis)
    return [lax.slice_in_dim(y, 0, k, axis=axis) for y in lax.sort(operands, axis)[1:]]


_WITHOUT_PARAMS: dict[str, Callable[..., Any]] = {
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "cosh": elementary.cosh,
    "exp": elementary.exp,
    "exp2": elementary.exp2,
    "expm1": elementary.expm1,
    "fmuladd": lambda *operands: elementary.multiply_add_p.bind(*jnp.broadcast_arrays(*operands)),
    "is_finite": lambda x: abs(x) < math.inf,
    "le_to": lambda x, y: _total_order(x) <= _total_order(y),
    "log": elementary.log,
    "log1p": elementary.log1p,
    "log2": elementary.log2,
    "logistic": elementary.logistic,
    "lt_to": lambda x, y: _total_order(x) < _total_order(y),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "polynomial": _polynomial,
    "rsqrt": lambda x: 1 / lax.sqrt(x),
    "sign": _sign,
    "sinh": elementary.sinh,
    "square": lambda x: x * x,
    "tanh": elementary.tanh,
}


def _ignoring_params(fun: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, **_: fun(*operands)


for _name, _fun in _WITHOUT_PARAMS.items():
    if (_primitive := compat.jax_primitive(_name)) is not None:
        add_decomposition(_primitive, _ignoring_params(_fun))
add_decomposition(lax.integer_pow_p, _integer_pow)
add_decomposition(lax.round_p, _round)
add_decomposition(lax.top_k_p, _top_k)
add_decomposition(elementary.multiply_add_p, lambda x, y, z: x * y + z)
