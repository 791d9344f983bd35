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


# Each code generator has the first two, since processors do.
to_f16_p = _primitive(
    "jaxstencil_to_f16", np.uint16, lambda x: lax.bitcast_convert_type(x.astype(F16), np.uint16)
)
from_f16_p = _primitive(
    "jaxstencil_from_f16", np.float32, lambda x: lax.bitcast_convert_type(x, F16).astype(np.float32)
)
_round_bf16_p = _primitive("jaxstencil_round_bf16", np.float32, _to_bf16)
tables.STAND_INS[_round_bf16_p.name] = _to_bf16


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
