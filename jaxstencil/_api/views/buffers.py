"""Arrays from raw memory, such as a decoder's frames with padding after each row."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.arrays import aligned_empty, in_native_order
from jaxstencil._api.arguments.convert import check_narrowing
from jaxstencil._api.views import arguments


def from_buffer(buffer: Any, shape: Any, strides: Any, dtype: Any, offset: Any = 0) -> jax.Array:
    """Copy a strided view of a Python buffer into a JAX array.

    `strides` and `offset` count bytes, and need not be aligned. `dtype` describes the bytes, in
    either byte order, and is then narrowed as JAX narrows it. The copy is complete on return, so
    the buffer can be reused or closed at once.
    """
    layout, dtype = arguments.checked_layout(shape, strides, offset), _checked_dtype(dtype)
    with _memory_of(buffer) as memory:
        if layout.size and not layout.fits(memory.nbytes - dtype.itemsize + 1):
            raise ValueError(
                arguments.out_of_bounds(layout, memory.nbytes, "byte", "buffer", dtype.itemsize)
            )
        copy = aligned_empty(layout.shape, jax.dtypes.canonicalize_dtype(in_native_order(dtype)))
        if layout.size:
            # Any byte but zero is true, whereas XLA expects a bool to be 0 or 1.
            stored = np.uint8 if dtype.kind == "b" else dtype
            steps = layout.after(0).strides
            _copy(np.ndarray(layout.shape, stored, memory, layout.offset, steps), copy)
    return jax.device_put(copy, may_alias=True)


def _copy(view: np.ndarray, target: np.ndarray) -> None:
    try:
        check_narrowing(view, "buffer")
    except ValueError as error:
        # The buffer may be closed next, so no traceback may hold a view of its memory.
        del view
        raise error.with_traceback(None) from None
    target[...] = view


def _checked_dtype(dtype: Any) -> np.dtype:
    try:
        checked = None if dtype is None else np.dtype(dtype)
    except TypeError:
        checked = None
    if checked is None or not (checked.kind == "b" or jnp.issubdtype(checked, jnp.number)):
        raise TypeError(f"dtype must be a type of number, such as np.uint8; got {dtype!r}.")
    return checked


def _memory_of(buffer: Any) -> memoryview:
    if isinstance(buffer, np.ndarray) and buffer.dtype.hasobject:
        raise TypeError("buffer is an array of Python objects. Pass an array of numbers, or bytes.")
    if isinstance(buffer, np.ndarray) and buffer.flags.forc:
        # This also covers dtypes that the buffer protocol has no code for.
        buffer = np.asarray(buffer).ravel("K").view(np.uint8)
    try:
        memory = memoryview(buffer)
    except TypeError:
        raise TypeError(
            "buffer must be bytes, a memoryview, an mmap, a NumPy array or another Python buffer; "
            f"got {type(buffer).__name__}. For a traced array, use as_strided."
        ) from None
    if not memory.c_contiguous:
        memory.release()
        raise ValueError(
            "buffer is not contiguous, so its bytes have no offsets. Pass the whole array or "
            "buffer that it was sliced from."
        )
    return memory
