"""The parts of a value, and how it is stored.

| type | parts | stored as |
|---|---|---|
| complex | the real and the imaginary | those, on a last axis |
| JAX's default key | its two words | likewise |
| f16, bf16 | an f32 | uint16 |
| any other | itself | itself |

What is stored has the bytes of the value itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._compiler.parts import half

Parts = tuple[Any, ...]

KEYS = "threefry2x32"


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and str(dtype) == "key<fry>"


def is_complex(dtype: Any) -> bool:
    return getattr(dtype, "kind", None) == "c"


def is_half(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype in half.TYPES


def has_parts(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    return is_half(dtype) or is_complex(dtype) or is_key(dtype)


def dtypes_of_parts(dtype: Any) -> tuple[Any, ...]:
    if is_complex(dtype):
        return (np.finfo(dtype).dtype,) * 2
    return (
        (np.dtype("u4"),) * 2 if is_key(dtype) else (np.dtype("f4") if is_half(dtype) else dtype,)
    )


def avals_of_parts(avals: Iterable[Any]) -> list[Any]:
    return [
        aval.update(dtype=dtype, weak_type=False) if has_parts(aval) else aval
        for aval in avals
        for dtype in dtypes_of_parts(aval.dtype)
    ]


def repeated(items: Iterable[Any], avals: Iterable[Any]) -> list[Any]:
    """Each item, once for each part of its value."""
    return [item for item, aval in zip(items, avals) for _ in dtypes_of_parts(aval.dtype)]


def grouped(arrays: Iterable[Any], avals: Iterable[Any]) -> list[Parts]:
    rest = iter(arrays)
    return [tuple(next(rest) for _ in dtypes_of_parts(aval.dtype)) for aval in avals]


def flat(values: Iterable[Parts]) -> list[Any]:
    return [part for parts in values for part in parts]


def split(x: Any, dtype: Any) -> Parts:
    """A constant gives constants."""
    is_known = not isinstance(x, jax.core.Tracer)
    if is_key(dtype):
        with jax.ensure_compile_time_eval():
            words = jax.random.key_data(x)
        return tuple(np.moveaxis(np.asarray(words), -1, 0)) if is_known else loaded(words, dtype)
    if is_complex(dtype) or is_half(dtype):
        x = np.asarray(x).astype(dtype) if is_known else x
        return (x.real, x.imag) if is_complex(dtype) else (x.astype(np.float32),)
    return (x,)


def joined(parts: Parts, dtype: Any) -> Any:
    if is_key(dtype):
        return jax.random.wrap_key_data(stored(parts, dtype), impl=KEYS)
    if is_complex(dtype):
        return lax.complex(*parts)
    return lax.convert_element_type(parts[0], dtype) if is_half(dtype) else parts[0]


def all_split(arrays: Sequence[Any]) -> list[Any]:
    return [jnp.asarray(part) for x in arrays for part in split(x, x.dtype)]


def all_joined(arrays: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
    return [joined(parts, aval.dtype) for parts, aval in zip(grouped(arrays, avals), avals)]


def stored(parts: Parts, dtype: Any) -> Any:
    if is_half(dtype):
        return half.to_bits(jnp.asarray(parts[0]), dtype)
    return jnp.stack(parts, -1) if len(parts) > 1 else parts[0]


def loaded(x: Any, dtype: Any) -> Parts:
    """A sum over cells may be left as f32."""
    if is_half(dtype):
        return (half.rounded(x, dtype) if x.dtype == np.float32 else half.from_bits(x, dtype),)
    count = len(dtypes_of_parts(dtype))
    return tuple(lax.index_in_dim(x, k, -1, False) for k in range(count)) if count > 1 else (x,)


def stored_aval(aval: Any) -> Any:
    if not has_parts(aval):
        return aval
    if is_half(aval.dtype):
        return jax.core.ShapedArray(aval.shape, np.dtype(np.uint16))
    return jax.core.ShapedArray((*aval.shape, 2), dtypes_of_parts(aval.dtype)[0])


def as_bits(array: Any, dtype: Any) -> Any:
    """Without the barrier, XLA scrambles the bits of a constant that was transposed and back."""
    return lax.bitcast_convert_type(lax.optimization_barrier(array), dtype)


def to_stored(x: Any) -> Any:
    if is_half(x.dtype):
        return as_bits(x, np.uint16)
    return jax.random.key_data(x) if is_key(x.dtype) else stored(split(x, x.dtype), x.dtype)


def from_stored(x: Any, dtype: Any) -> Any:
    if is_half(dtype):
        return x.astype(dtype) if x.dtype == np.float32 else lax.bitcast_convert_type(x, dtype)
    if is_key(dtype):
        return jax.random.wrap_key_data(x, impl=KEYS)
    return joined(loaded(x, dtype), dtype)
