"""Special functions of f32 and f64. Their polynomials are fitted to SciPy's values on first use."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from jax import lax
from numpy.polynomial import chebyshev

from jaxstencil._compiler.scalar import elementary
from jaxstencil._compiler.scalar.elementary import series, where
from jaxstencil._ir import tables

# So many samples average their own rounding errors away.
_NODES = 2048
# The asymptotic series start this far out, where seven of their terms are exact in f64.
_SHIFT = 12
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510


@functools.cache
def _coefficients(fun: Callable[[Any], Any], low: float, high: float, dtype: Any) -> list[float]:
    """Of the shortest polynomial on -1 to 1 that follows `fun` from `low` to `high`."""
    points = chebyshev.chebpts1(_NODES)[::-1]
    # A least-squares fit gives the same terms, with errors that depend on the processor's BLAS.
    terms = scipy.fft.dct(fun(low + (points + 1) * (high - low) / 2)) / _NODES
    terms[0] /= 2
    is_small = abs(terms) < np.finfo(dtype).eps / 2 * abs(terms[0])
    return chebyshev.cheb2poly(terms[: np.argmax(is_small[:-1] & is_small[1:])]).tolist()


def _fitted(fun: Callable[[Any], Any], x: Any, low: float, high: float) -> Any:
    centred = series(x, [(low + high) / (low - high), 2 / (high - low)])
    return series(centred, _coefficients(fun, low, high, x.dtype))


def _erf_inv_over_x(w: Any) -> Any:
    """Where `w = -log(1 - x * x)`, in which it is smooth (Giles, 2010)."""
    x = np.sqrt(-np.expm1(-w))
    return np.where(w < 1, scipy.special.erfinv(x), scipy.special.erfcinv(np.exp(-w) / (1 + x))) / x


def _erf_inv_in_tail(root: Any) -> Any:
    return _erf_inv_over_x(root * root)


def _erf_inv(x: Any) -> Any:
    w = -elementary.log((1 - x) * (1 + x))
    last = math.sqrt(-math.log(np.finfo(x.dtype).eps / 2))
    tail = _fitted(_erf_inv_in_tail, lax.sqrt(w), 2, last)
    ratio = where(w < 4, _fitted(_erf_inv_over_x, w, 0, 4), tail)
    return x * where(abs(x) == 1, math.inf, ratio)


def _bessel(near: Callable[[Any], Any], far: Callable[[Any], Any], order: int, x: Any) -> Any:
    size = abs(x)
    inner = where(size < 2, _fitted(near, size, 0, 2), _fitted(near, size, 2, 8))
    outer = _fitted(far, 1 / size, 0, 1 / 8) / lax.sqrt(size)
    if order:
        inner, outer = inner * x, elementary.with_sign_of(x, outer)
    return where(size < 8, inner, outer)


def _digamma(x: Any) -> Any:
    is_reflected = x < 0
    y, total = where(is_reflected, 1 - x, x), 0
    for k in reversed(range(_SHIFT)):
        total += 1 / (y + k)
    y += _SHIFT
    small = 1 / (y * y)
    tail = small * series(small, [b / (2 * n) for n, b in enumerate(_BERNOULLI, 1)])
    result = elementary.log(y) - 0.5 / y - tail - total
    turn = x - lax.round(x)
    result = where(is_reflected, result - math.pi / lax.tan(math.pi * turn), result)
    return where(x == 0, -1 / x, where((x < 0) & (turn == 0), math.nan, result))


def _zeta(s: Any, q: Any) -> Any:
    """Hurwitz's, by the Euler-Maclaurin formula. A negative `q` is first stepped past zero."""
    is_valid = (s > 1) & ((q > 0) | ((s == lax.floor(s)) & (q != lax.floor(q)) & (q > -(2**20))))
    start = where(is_valid, q, 1)
    total, y, _ = lax.while_loop(
        lambda xs: xs[2] < _SHIFT,
        lambda xs: (xs[0] + lax.pow(xs[1], -s), xs[1] + 1, xs[2] + (xs[1] > 0)),
        (lax.full_like(q, 0), start, np.int32(0)),
    )
    tail, factor = y / (s - 1) + 0.5, s / y
    for n, b in enumerate(_BERNOULLI, 1):
        tail += b / math.factorial(2 * n) * factor
        factor *= (s + 2 * n - 1) * (s + 2 * n) / (y * y)
    power = lax.pow(y, -s)
    is_pole = (s == 1) | ((s > 1) & (q <= 0) & (q == lax.floor(q)) & (s % 2 == 0))
    result = total + where(power == 0, 0, power * tail)
    return where(is_valid, result, where(is_pole, math.inf, lax.full_like(q, math.nan)))


def _polygamma(m: Any, x: Any) -> Any:
    size = lax.round(lax.exp(lax.lgamma(m + 1))) * _zeta(m + 1, x)
    result = where(m == 0, _digamma(x), where(m % 2 == 1, size, -size))
    return where((m < 0) | (m != lax.floor(m)), math.nan, result)


def _sin_pi(x: Any, **_: Any) -> Any:
    nearest = lax.round(x)
    rest = x - nearest
    value = lax.sin(math.pi * where(nearest % 2 == 0, rest, -rest))
    return where(rest == 0, x * 0, value)


def _cos_pi(x: Any, **_: Any) -> Any:
    nearest = lax.round(x)
    rest = 0.5 - abs(x - nearest)
    return lax.sin(math.pi * where(nearest % 2 == 0, rest, -rest)) + 0.0


def _threefry(key0: Any, key1: Any, x0: Any, x1: Any) -> tuple[Any, Any]:
    """Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011)."""
    keys = key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA)
    x0, x1 = x0 + key0, x1 + key1
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x0 += x1
            x1 = x0 ^ ((x1 << turn) | (x1 >> (32 - turn)))
        x0, x1 = x0 + keys[group % 3], x1 + (keys[(group + 1) % 3] + group)
    return x0, x1


tables.STAND_INS.update(
    bessel_i0e=functools.partial(
        _bessel, lambda x: scipy.special.i0e(x), lambda r: scipy.special.i0e(1 / r) / r**0.5, 0
    ),
    bessel_i1e=functools.partial(
        _bessel, lambda x: scipy.special.i1e(x) / x, lambda r: scipy.special.i1e(1 / r) / r**0.5, 1
    ),
    cospi=_cos_pi,
    digamma=_digamma,
    erf_inv=_erf_inv,
    polygamma=_polygamma,
    sinpi=_sin_pi,
    threefry2x32=_threefry,
    zeta=_zeta,
)
