"""The scalar operations of the Triton back end, with XLA's results for every input.

Triton leaves division by zero, long shifts and casts out of range undefined, so those are guarded.
Its own `exp`, `log` and the like are approximations, so those come from libdevice, as XLA's do.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxstencil._base import compat
from jaxstencil._compiler.parts import half
from jaxstencil._ir.tables import add_op
from jaxstencil.lowering.triton.emit import Site
from jaxstencil.lowering.triton.source import Value

_LIBDEVICE = """acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp2 expm1 lgamma
    log log1p log2 nextafter pow sin sinh tan tanh"""
_OPERATORS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor")},
    "and": operator.and_,
    "not": operator.invert,
    "or": operator.or_,
}
_ORDERINGS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": Value.equals,
    "ne": Value.differs,
    "max": Value.max,
    "min": Value.min,
}


def _plain(fun: Callable[..., Value], site: Site, *operands: Value) -> Value:
    return fun(*operands)


def _ordering(fun: Callable[..., Value], site: Site, x: Value, y: Value) -> Value:
    """One-bit integers may be ordered as signed, so bools are widened."""
    if x.dtype.kind == "b":
        x, y = x.astype(np.int32), y.astype(np.int32)
    return fun(x, y).astype(site.dtype)


def _divide(name: str, site: Site, x: Value, y: Value) -> Value:
    if site.dtype.kind == "f":
        if name == "rem":
            return site.libdevice("fmod", x, y)
        # Triton's `/` may be two units off in float32, even where the quotient is whole.
        return site.intrinsic("div_rn", x, y) if site.dtype == np.float32 else x / y
    is_zero, unsigned = y.equals(0), f"u{site.dtype.itemsize}"
    top, bottom = abs(x).view(unsigned), abs(y).view(unsigned).max(1)
    result = (top // bottom if name == "div" else top % bottom).view(site.dtype)
    if site.dtype.kind == "i":
        result = (-result).where((x ^ y if name == "div" else x) < 0, result)
    return (~site.constant(0) if name == "div" else x).where(is_zero, result)


def _shift(shift: Callable[..., Value], kind: str, site: Site, x: Value, count: Value) -> Value:
    """Triton's right shift is arithmetic for signed integers, which is the `kind` "i"."""
    size = site.dtype.itemsize
    count, longest = count.view(f"u{size}"), 8 * size - 1
    shifted = shift(x.view(f"{kind}{size}"), count.min(longest).view(f"{kind}{size}"))
    return (shifted if kind == "i" else shifted.where(count <= longest, 0)).view(site.dtype)


def _convert(site: Site, x: Value) -> Value:
    if site.dtype.kind == "b":
        return x.differs(0)
    if x.dtype.kind != "f" or site.dtype.kind == "f":
        return x.astype(site.dtype)
    info = np.iinfo(site.dtype)
    low, high = float(info.min), float(info.max + 1)
    result = x.where((x > low) & (x < high), 0).astype(site.dtype)
    return site.constant(info.max).where(x >= high, site.constant(info.min).where(x <= low, result))


def _count_bits(name: str, site: Site, x: Value) -> Value:
    size, wide = x.dtype.itemsize, max(x.dtype.itemsize, 4)
    count = site.libdevice(name, x.view(f"u{size}").astype(f"u{wide}").view(f"i{wide}"), dtype="i4")
    return (count - 8 * (wide - size) if name == "clz" else count).astype(site.dtype)


def _to_f16(site: Site, x: Value) -> Value:
    return x.code.compute("{}.to(tl.float16).to(tl.uint16, bitcast=True)", x, dtype=site.dtype)


def _from_f16(site: Site, x: Value) -> Value:
    return x.code.compute("{}.to(tl.float16, bitcast=True).to(tl.float32)", x, dtype=site.dtype)


def _intrinsic(name: str, site: Site, *operands: Value) -> Value:
    return site.intrinsic(name, *operands)


def _libdevice(name: str, site: Site, *operands: Value, **_: Any) -> Value:
    return site.libdevice(name, *operands)


_partial = functools.partial
_RULES: dict[str, Callable[..., Value]] = {
    **{name: _partial(_plain, fun) for name, fun in _OPERATORS.items()},
    **{name: _partial(_ordering, fun) for name, fun in _ORDERINGS.items()},
    **{name: _partial(_divide, name) for name in ("div", "rem")},
    **{name: _partial(_intrinsic, name) for name in ("abs", "ceil", "floor", "fma")},
    **{name: _partial(_libdevice, name) for name in _LIBDEVICE.split()},
    "bitcast_convert_type": lambda site, x: x.view(site.dtype),
    "clz": _partial(_count_bits, "clz"),
    "convert_element_type": _convert,
    "population_count": _partial(_count_bits, "popc"),
    "select_n": lambda site, which, x, y: y.where(which, x),
    "shift_left": _partial(_shift, operator.lshift, "u"),
    "shift_right_arithmetic": _partial(_shift, operator.rshift, "i"),
    "shift_right_logical": _partial(_shift, operator.rshift, "u"),
    "sqrt": lambda site, x: site.intrinsic("sqrt_rn" if x.dtype == np.float32 else "sqrt", x),
}

for _name, _rule in _RULES.items():
    if (_primitive := compat.jax_primitive(_name)) is not None:
        add_op("triton", _primitive, _rule)
add_op("triton", half.to_f16_p, _to_f16)
add_op("triton", half.from_f16_p, _from_f16)
