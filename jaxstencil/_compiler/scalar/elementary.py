"""Elementary functions of f32 and f64, from arithmetic and bit operations, so that they vectorise.

Each reduces its argument to a short interval and sums a Taylor series there. They are written with
`lax`, which traces several times faster than `jnp`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

# `x * y + z`, rounded once where the hardware can and twice elsewhere. Nothing here needs it fused.
multiply_add_p = core.Primitive("jaxstencil_multiply_add")
multiply_add_p.def_abstract_eval(lambda x, y, z: x)

_LN2 = Fraction("0.6931471805599453094172321214581765680755001343602553")
_HALF_PI = Fraction("1.5707963267948966192313216916397514420985846996875529104874722962")


def exp(x: Any) -> Any:
    power, rest = _split_exponent(x)
    return _one_more_scaled(_expm1_near_zero(rest), power)


def exp2(x: Any) -> Any:
    info = np.finfo(x.dtype)
    x = _clip(x, info.minexp - info.nmant - 2, info.maxexp + 1)
    whole, power = _nearest_integer(x)
    return _one_more_scaled(_expm1_near_zero((x - whole) * float(_LN2)), power)


def expm1(x: Any) -> Any:
    power, rest = _split_exponent(where(x < -60, -60, x))
    # Half of 2**power is representable wherever the result is.
    half = _power_of_two(power - 1, x.dtype)
    result = 2 * _multiply_add(half, _expm1_near_zero(rest), half - 0.5)
    return where(abs(x) < np.finfo(x.dtype).eps / 4, x, result)


def tanh(x: Any) -> Any:
    grown = expm1(2 * where(abs(x) > 20, 20, abs(x)))
    return with_sign_of(x, grown / (grown + 2))


def sinh(x: Any) -> Any:
    grown = expm1(abs(x))
    return with_sign_of(x, where(abs(x) > 20, _half_exp(abs(x)), (grown + grown / (grown + 1)) / 2))


def cosh(x: Any) -> Any:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def logistic(x: Any) -> Any:
    small = exp(-abs(x))
    return where(x >= 0, 1, small) / (1 + small)


def log(x: Any) -> Any:
    power, log_mantissa = _split_logarithm(x)
    high, low = _parts(_LN2, 2, x.dtype)
    return _log_limits(x, _multiply_add(power, high, _multiply_add(power, low, log_mantissa)))


def log2(x: Any) -> Any:
    power, log_mantissa = _split_logarithm(x)
    return _log_limits(x, _multiply_add(log_mantissa, float(1 / _LN2), power))


def log1p(x: Any) -> Any:
    rounded = 1 + x
    correction = where((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return where(rounded == 1, x, log(rounded) + correction)


def largest_angle(dtype: Any) -> float:
    """Beyond this, `sin`, `cos` and `tan` lose accuracy, and a back end must use another way."""
    return 6000.0 if np.dtype(dtype).itemsize == 4 else 1e6


def sin(x: Any) -> Any:
    return where(x == 0, x, _sine(x, 0))


def cos(x: Any) -> Any:
    return _sine(x, 1)


def tan(x: Any) -> Any:
    return sin(x) / cos(x)


def pow_f32(x: Any, y: Any) -> Any:
    """Works in f64, where the rounding of `y * log(x)` is too small to show."""
    with jax.enable_x64(True):
        base, exponent = (lax.convert_element_type(z, np.float64) for z in (abs(x), y))
        magnitude = lax.convert_element_type(exp(exponent * log(base)), x.dtype)
    is_whole = lax.floor(y) == y
    is_odd = is_whole & (lax.floor(y / 2) * 2 != y)
    magnitude = where((y == 0) | (x == 1) | ((x == -1) & is_whole), 1, magnitude)
    result = where(is_odd, with_sign_of(x, magnitude), magnitude)
    return where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)


def with_sign_of(x: Any, magnitude: Any) -> Any:
    sign = _bits(x) & np.iinfo(_integer_type(x.dtype)).min
    return lax.bitcast_convert_type(_bits(magnitude) | sign, x.dtype)


def _half_exp(x: Any) -> Any:
    power, rest = _split_exponent(x, spare=1)
    return _one_more_scaled(_expm1_near_zero(rest), power - 1)


def _split_exponent(x: Any, spare: int = 0) -> tuple[Any, Any]:
    """An integer `power` and a `rest` within ln(2) / 2 of zero, with `x = power * ln(2) + rest`."""
    info = np.finfo(x.dtype)
    ends = info.minexp - info.nmant - 2, info.maxexp + spare + 0.25
    x = _clip(x, *(end * float(_LN2) for end in ends))
    whole, power = _nearest_integer(x, float(1 / _LN2))
    for part in _parts(_LN2, 2, x.dtype):
        x = _multiply_add(whole, -part, x)
    return power, x


def _expm1_near_zero(x: Any) -> Any:
    degree = 7 if x.dtype == np.float32 else 13
    terms, square = [1 / math.factorial(n) for n in range(2, degree + 1)], x * x
    # Pairs of terms wait for nothing, which halves the longest chain.
    pairs = [series(x, terms[k : k + 2]) for k in range(0, len(terms), 2)]
    return _multiply_add(square, series(square, pairs), x)


def _split_logarithm(x: Any) -> tuple[Any, Any]:
    """`power` and `log(m)`, where `x = m * 2**power` and m is between sqrt(1/2) and sqrt(2)."""
    info = np.finfo(x.dtype)
    is_subnormal = x < info.tiny
    bits = _bits(where(is_subnormal, x * 2.0**info.nmant, x))
    root_half = int(np.sqrt(x.dtype.type(0.5)).view(bits.dtype))
    shift = lax.full_like(bits, info.nmant)
    power = lax.shift_right_arithmetic(bits - root_half, shift)
    f = lax.bitcast_convert_type(bits - lax.shift_left(power, shift), x.dtype) - 1
    # log(1 + f) = 2 atanh(s) with s = f / (2 + f), and 2 s = f - s f keeps the leading term exact.
    s = f / (2 + f)
    terms = 4 if x.dtype == np.float32 else 10
    tail = s * s * series(s * s, [2 / (2 * n + 3) for n in range(terms)])
    power = lax.convert_element_type(lax.convert_element_type(power, np.int32), x.dtype)
    return where(is_subnormal, power - info.nmant, power), _multiply_add(s, tail - f, f)


def _log_limits(x: Any, result: Any) -> Any:
    return where(
        x < math.inf,
        where(x > 0, result, where(x == 0, -math.inf, lax.full_like(x, math.nan))),
        x,
    )


def _sine(x: Any, quarter_turns: int) -> Any:
    whole, quadrant = _nearest_integer(x * float(1 / _HALF_PI))
    for part in _parts(_HALF_PI, 4, x.dtype):
        x = _multiply_add(whole, -part, x)
    terms, square = 5 if x.dtype == np.float32 else 9, x * x
    odd, even = (
        series(square, [(-1) ** n / math.factorial(2 * n + k) for n in range(1, terms + 1 - k)])
        for k in (1, 0)
    )
    quadrant = quadrant + quarter_turns
    value = where(
        quadrant & 1 == 0, _multiply_add(x * square, odd, x), _multiply_add(square, even, 1)
    )
    return where(quadrant & 2 == 0, value, -value)


def _parts(constant: Fraction, count: int, dtype: Any) -> list[float]:
    """Addends of `constant`. All but the last are short, so their multiples are exact."""
    bits, parts = 12 if dtype == np.float32 else 32, []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(constant)[1] - bits)
        parts.append(round(constant / unit) * unit)
        constant -= parts[-1]
    return [*map(float, parts), float(constant)]


def _nearest_integer(x: Any, scale: float | None = None) -> tuple[Any, Any]:
    """As a float and as an integer. Adding a large number pushes the fraction off the end."""
    large = x.dtype.type(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    shifted = x + large if scale is None else _multiply_add(x, scale, float(large))
    return shifted - large, _bits(shifted) - large.view(_integer_type(x.dtype))


def _one_more_scaled(x: Any, power: Any) -> Any:
    """`(1 + x) * 2**power`, in two steps since `2**power` may not be representable."""
    info = np.finfo(x.dtype)
    both = power + 2 * (info.maxexp - 1)
    half = lax.shift_right_arithmetic(both, lax.full_like(power, 1))
    first, second = (_with_exponent_bits(each, x.dtype) for each in (half, both - half))
    return _multiply_add(x, first, first) * second


def _power_of_two(power: Any, dtype: Any) -> Any:
    return _with_exponent_bits(power + (np.finfo(dtype).maxexp - 1), dtype)


def _with_exponent_bits(biased: Any, dtype: Any) -> Any:
    bits = lax.shift_left(biased, lax.full_like(biased, np.finfo(dtype).nmant))
    return lax.bitcast_convert_type(bits, dtype)


def series(x: Any, coefficients: Sequence[Any]) -> Any:
    total = _like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = _multiply_add(total, x, coefficient)
    return total


def _multiply_add(x: Any, y: Any, z: Any) -> Any:
    return multiply_add_p.bind(x, _like(x, y), _like(x, z))


def _clip(x: Any, low: float, high: float) -> Any:
    x = where(x < low, low, x)
    return where(x > high, high, x)


def where(condition: Any, x: Any, y: Any) -> Any:
    like = y if isinstance(x, int | float) else x
    return lax.select(condition, _like(like, x), _like(like, y))


def _like(x: Any, value: Any) -> Any:
    return lax.full_like(x, value) if isinstance(value, int | float) else value


def _bits(x: Any) -> Any:
    return lax.bitcast_convert_type(x, _integer_type(x.dtype))


def _integer_type(dtype: Any) -> np.dtype:
    return np.dtype(f"i{np.dtype(dtype).itemsize}")
