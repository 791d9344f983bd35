"""Functions of complex numbers, from their real and imaginary parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

# Beyond this, `tanh` of the real part is 1 to every bit.
_SATURATED = 20


def _magnitude(a: Any, b: Any) -> list[Any]:
    """Scaled, so that the squares cannot overflow."""
    a, b = abs(a), abs(b)
    large, small = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    length = large * jnp.sqrt(1 + (small / large) ** 2)
    length = jnp.where(small > 0, length, a + b)
    return [jnp.where((a == np.inf) | (b == np.inf), np.inf, length)]


def _quotient(a: Any, b: Any, c: Any, d: Any) -> list[Any]:
    """Smith's method, and then C99's answers for zeros and infinities."""
    swap = abs(c) < abs(d)
    large, small = jnp.where(swap, d, c), jnp.where(swap, c, d)
    first, second, ratio = jnp.where(swap, b, a), jnp.where(swap, a, b), small / large
    scale = large + small * ratio
    imag = jnp.where(swap, first * ratio - second, second - first * ratio)
    results = [(first + second * ratio) / scale, imag / scale]
    failed = jnp.isnan(results[0]) & jnp.isnan(results[1])
    unit = lambda x: jnp.copysign(jnp.isinf(x).astype(x.dtype), x)
    by_conjugate = lambda k, a, b, c, d: [k * (a * c + b * d), k * (b * c - a * d)]
    endless = lambda x, y: jnp.isinf(x) | jnp.isinf(y)
    for applies, values in [
        (endless(c, d), by_conjugate(0, a, b, unit(c), unit(d))),
        (endless(a, b) & ~endless(c, d), by_conjugate(np.inf, unit(a), unit(b), c, d)),
        ((c == 0) & (d == 0), [jnp.copysign(np.inf, c) * x for x in (a, b)]),
    ]:
        results = [jnp.where(failed & applies, *pair) for pair in zip(values, results)]
    return results


def _exp(a: Any, b: Any) -> list[Any]:
    length = jnp.exp(a)
    return [length * jnp.cos(b), jnp.where(b == 0, b, length * jnp.sin(b))]


def _expm1(a: Any, b: Any) -> list[Any]:
    return [jnp.expm1(a) * jnp.cos(b) - 2 * jnp.sin(b / 2) ** 2, _exp(a, b)[1]]


def _log(a: Any, b: Any) -> list[Any]:
    large, small = jnp.maximum(abs(a), abs(b)), jnp.minimum(abs(a), abs(b))
    ratio = jnp.where(small == large, 1, small / large)
    return [jnp.log(large) + jnp.log1p(ratio * ratio) / 2, lax.atan2(b, a)]


def _log1p(a: Any, b: Any) -> list[Any]:
    real, imag = _log(1 + a, b)
    return [jnp.where(abs(a) + abs(b) < 0.5, jnp.log1p(a * (2 + a) + b * b) / 2, real), imag]


def _sqrt(a: Any, b: Any) -> list[Any]:
    is_endless = jnp.isinf(b)
    large = jnp.where(is_endless, np.inf, jnp.sqrt(abs(a) / 2 + _magnitude(a, b)[0] / 2))
    small = jnp.where(is_endless | (large == 0), abs(b), abs(b) / (2 * large))
    return [jnp.where(a < 0, small, large), jnp.copysign(jnp.where(a < 0, large, small), b)]


def _tanh(a: Any, b: Any) -> list[Any]:
    sinh, sin, cos, is_far = jnp.sinh(a), jnp.sin(b), jnp.cos(b), abs(a) > _SATURATED
    scale = sinh * sinh + cos * cos
    return [
        jnp.where(is_far, jnp.sign(a), sinh * jnp.cosh(a) / scale),
        sin * cos * jnp.where(is_far, 4 * jnp.exp(-2 * abs(a)), 1 / scale),
    ]


def _sign(a: Any, b: Any) -> list[Any]:
    (length,) = _magnitude(a, b)
    return [jnp.where(length == 0, x, x / length) for x in (a, b)]


def _tan(a: Any, b: Any) -> list[Any]:
    real, imag = _tanh(-b, a)
    return [imag, -real]


def _pow(x: Any, y: Any) -> Any:
    return jnp.where(y == 0, 1, jnp.where(x == 0, 0, jnp.exp(y.astype(x.dtype) * jnp.log(x))))


FORMULAS: dict[str, Callable[..., list[Any]]] = {
    "abs": _magnitude,
    "complex": lambda a, b: list(jnp.broadcast_arrays(a, b)),
    "conj": lambda a, b=None: [a, jnp.zeros_like(a) if b is None else -b],
    "cos": lambda a, b: [jnp.cos(a) * jnp.cosh(b), -jnp.sin(a) * jnp.sinh(b)],
    "cosh": lambda a, b: [jnp.cosh(a) * jnp.cos(b), jnp.sinh(a) * jnp.sin(b)],
    "div": _quotient,
    "exp": _exp,
    "expm1": _expm1,
    "imag": lambda a, b: [b],
    "log": _log,
    "log1p": _log1p,
    "real": lambda a, b: [a],
    "sign": _sign,
    "sin": lambda a, b: [jnp.sin(a) * jnp.cosh(b), jnp.cos(a) * jnp.sinh(b)],
    "sinh": lambda a, b: [jnp.sinh(a) * jnp.cos(b), jnp.cosh(a) * jnp.sin(b)],
    "sqrt": _sqrt,
    "tan": _tan,
    "tanh": _tanh,
}
# Functions of whole complex numbers. They ignore any request for accuracy.
IN_OTHER_TERMS: dict[str, Callable[..., Any]] = {
    "logistic": lambda x, **_: 1 / (1 + jnp.exp(-x)),
    "pow": lambda x, y, **_: _pow(x, y),
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
}
