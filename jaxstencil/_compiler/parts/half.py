"""f16 and bf16, as f32 that is rounded after each operation, and as 16 bits in memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir

from jaxstencil._ir import tables

F16, BF16 = np.dtype(np.float16), np.dtype(jnp.bfloat16)
TYPES = F16, BF16


def _primitive(name: str, dtype: Any, fun: Callable[..., Any]) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.def_abstract_eval(lambda x, **_: x.update(dtype=np.dtype(dtype), weak_type=False))
    primitive.def_impl(fun)
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, mlir.lower_fun(fun, multiple_results=False))
    return primitive


def _to_bf16(x: Any, *, is_any_nan: bool) -> Any:
    """To the nearest, with ties to even. Only a NaN with low bits set could carry into its sign."""
    bits = lax.bitcast_convert_type(x, np.uint32)
    bits = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) & np.uint32(0xFFFF0000)
    result = lax.bitcast_convert_type(bits, np.float32)
    return lax.select(x == x, result, lax.full_like(x, np.nan)) if is_any_nan else result


def _to_f16(x: Any) -> Any:
    """To the nearest, with ties to even."""
    word = np.uint32
    bits, size = (lax.bitcast_convert_type(y, word) for y in (x, abs(x)))
    # Floats near a half are as far apart as the subnormals of f16, so the sum rounds it.
    small = lax.bitcast_convert_type(abs(x) + np.float32(0.5), word) - word(0x3F000000)
    normal = (size - word(112 << 23) + word(0xFFF) + ((size >> 13) & 1)) >> 13
    finite = jnp.where(size < word(113 << 23), small, jnp.minimum(normal, word(0x7C00)))
    return (jnp.where(x == x, finite, word(0x7E00)) | ((bits >> 16) & 0x8000)).astype(np.uint16)


def _from_f16(bits: Any) -> Any:
    word = np.uint32
    size, sign = bits.astype(word) & 0x7FFF, (bits.astype(word) & 0x8000) << 16
    small = lax.bitcast_convert_type(size.astype(np.float32) * np.float32(2**-24), word)
    large = (size << 13) + jnp.where(size < 0x7C00, word(112 << 23), word(224 << 23))
    return lax.bitcast_convert_type(jnp.where(size < 0x400, small, large) | sign, np.float32)


# Our code generators have the first two, since processors do.
to_f16_p = _primitive(
    "jaxstencil_to_f16", np.uint16, lambda x: lax.bitcast_convert_type(x.astype(F16), np.uint16)
)
from_f16_p = _primitive(
    "jaxstencil_from_f16", np.float32, lambda x: lax.bitcast_convert_type(x, F16).astype(np.float32)
)
_round_bf16_p = _primitive("jaxstencil_round_bf16", np.float32, _to_bf16)
tables.STAND_INS.update(
    {to_f16_p.name: _to_f16, from_f16_p.name: _from_f16, _round_bf16_p.name: _to_bf16}
)


def rounded(x: Any, dtype: np.dtype, *, is_any_nan: bool = True) -> Any:
    if dtype == F16:
        return from_f16_p.bind(to_f16_p.bind(x))
    return _round_bf16_p.bind(x, is_any_nan=is_any_nan)


def to_bits(x: Any, dtype: np.dtype) -> Any:
    """Of a value that is already rounded."""
    if dtype == F16:
        return to_f16_p.bind(x)
    return (lax.bitcast_convert_type(x, np.uint32) >> 16).astype(np.uint16)


def from_bits(bits: Any, dtype: np.dtype) -> Any:
    if dtype == F16:
        return from_f16_p.bind(bits)
    return lax.bitcast_convert_type(bits.astype(np.uint32) << 16, np.float32)
