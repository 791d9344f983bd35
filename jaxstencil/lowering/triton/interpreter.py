"""Runs a generated function in Triton's interpreter, on NumPy arrays, checking every access.

Each array gets a made-up address, far from the others. A stray pointer therefore cannot land in a
neighbour, and it tells which array it came from.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import scipy.special
import triton.language as tl
from jax import lax
from triton.runtime import interpreter

from jaxstencil._compiler.parts.types import as_bits
from jaxstencil.lowering.triton.function import LANGUAGE_LOCK, Launch

_SPACING = 1 << 48
# What a result holds until it is written: neither zero nor plausible, in any dtype.
_UNWRITTEN = 0x7F


def call(launch: Launch, operands: Sequence[Any]) -> Sequence[Any]:
    """64-bit values travel as pairs of words, since the callback's thread may have x64 off."""

    def to_words(x: Any) -> Any:
        return as_bits(x, np.uint32) if x.dtype.itemsize == 8 else x

    def callback(*words: Any) -> list[np.ndarray]:
        arrays = [_viewed(x, like) for x, like in zip(words, launch.operands)]
        return [_viewed(x, like) for x, like in zip(run(launch, arrays), word_types)]

    word_types = [jax.eval_shape(to_words, result) for result in launch.results]
    results = jax.pure_callback(callback, word_types, *map(to_words, operands))
    return [
        x if x.dtype == like.dtype else lax.bitcast_convert_type(x, like.dtype)
        for x, like in zip(results, launch.results)
    ]


def _viewed(array: Any, like: Any) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(like.dtype).reshape(like.shape)


def run(launch: Launch, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    taken_over = {result: operand for operand, result in launch.aliases}
    arrays, results = list(operands), []
    for i, like in enumerate(launch.results):
        if i in taken_over:
            result = arrays[taken_over[i]] = arrays[taken_over[i]].copy()
        else:
            result = np.empty(like.shape, like.dtype)
            result.reshape(-1).view(np.uint8).fill(True if like.dtype == bool else _UNWRITTEN)
            arrays.append(result)
        results.append(result)
    # Last first, so that code which counts on the programs running in order gives wrong values.
    execute(launch, arrays, results, range(launch.programs)[::-1])
    return results


def execute(
    launch: Launch,
    arrays: Sequence[np.ndarray],
    writable: Sequence[np.ndarray],
    programs: Sequence[int],
) -> None:
    """Run some of the programs, given an array for each of the function's parameters."""
    function = _compiled(launch.name, launch.source())
    names = list(inspect.signature(function).parameters)
    buffers = [
        _Buffer(name, array, (i + 1) * _SPACING, any(array is x for x in writable))
        for i, (name, array) in enumerate(zip(names, arrays, strict=True))
    ]
    with LANGUAGE_LOCK, _checked(buffers, programs), np.errstate(all="ignore"):
        _Executor(function, names, (len(programs),))(*buffers)


@functools.lru_cache(maxsize=64)
def _compiled(name: str, source: str) -> Any:
    # The interpreter patches the language only if the function can see the module itself.
    namespace = {"tl": _Language(), "libdevice": _Libdevice(), "language": tl}
    exec(compile(source, f"<{name}>", "exec"), namespace)
    return namespace[name]


class _Executor(interpreter.GridExecutor):
    """The base class copies torch tensors to the host and back."""

    def _init_args_hst(self, args: Any, kwargs: Any) -> Any:
        return args, kwargs

    def _restore_args_dev(self, *_: Any) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class _Buffer:
    name: str
    array: np.ndarray
    address: int
    is_writable: bool

    @property
    def dtype(self) -> str:
        return self.array.dtype.name

    def data_ptr(self) -> int:
        return self.address


def _real_pointers(buffers: Sequence[_Buffer], pointers: Any, mask: Any, *, writes: bool) -> Any:
    addresses = pointers.data.astype(np.int64)
    used = addresses[np.broadcast_to(mask.data, addresses.shape).astype(bool)]
    if not used.size:
        return pointers
    number = (int(used[0]) + _SPACING // 2) // _SPACING - 1
    buffer = buffers[min(max(number, 0), len(buffers) - 1)]
    for address in int(used.min()), int(used.max()):
        element = (address - buffer.address) // buffer.array.itemsize
        if not 0 <= element < buffer.array.size:
            raise IndexError(
                f"Out of bounds: a {'store to' if writes else 'load from'} element {element} of "
                f"{buffer.name}, which has {buffer.array.size}."
            )
    if writes and not buffer.is_writable:
        raise IndexError(f"A store to {buffer.name}, which is read-only.")
    real = addresses + (buffer.array.ctypes.data - buffer.address)
    return interpreter.TensorHandle(real.astype(np.uint64), pointers.dtype)


@contextlib.contextmanager
def _checked(buffers: Sequence[_Buffer], programs: Sequence[int]) -> Iterator[None]:
    """Override methods of the interpreter's one builder, for the length of a run."""
    builder = interpreter.interpreter_builder

    def guarded(method: Callable[..., Any], pointers: int, mask: int, *, writes: bool) -> Any:
        def access(*args: Any) -> Any:
            real = _real_pointers(buffers, args[pointers], args[mask], writes=writes)
            return method(*args[:pointers], real, *args[pointers + 1 :])

        return access

    def binary_op(x: Any, y: Any, op: Any) -> Any:
        # Triton labels a comparison with its operands' type, and then splats it to that type.
        result = type(builder).binary_op(builder, x, y, op)
        return (
            interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result
        )

    overrides = {
        "binary_op": binary_op,
        "create_masked_load": guarded(builder.create_masked_load, 0, 1, writes=False),
        "create_masked_store": guarded(builder.create_masked_store, 0, 2, writes=True),
        "create_atomic_rmw": guarded(builder.create_atomic_rmw, 1, 3, writes=True),
        "create_get_program_id": lambda axis: builder.get_int32(programs[builder.grid_idx[0]]),
        # Its overflow checks do nothing outside debug mode, and take most of the time.
        "options": dataclasses.replace(builder.options, sanitize_overflow=False),
    }
    original = dict(vars(builder))
    vars(builder).update(overrides)
    try:
        yield
    finally:
        vars(builder).clear()
        vars(builder).update(original)


class _Language:
    """`triton.language`, whose reductions can only be compiled unless TRITON_INTERPRET is set."""

    def __getattr__(self, name: str) -> Any:
        return getattr(tl, name)

    def sum(self, x: Any, axis: int | None = None, keep_dims: bool = False) -> Any:
        wide = x.to(tl.int32) if x.dtype.primitive_bitwidth < 32 else x
        data = wide.handle.data
        return _tensor(data.sum(axis, data.dtype, keepdims=keep_dims), wide.dtype)

    def max(self, x: Any) -> Any:
        return _tensor(x.handle.data.max(), x.dtype)


class _Libdevice:
    """CUDA's maths library, which the interpreter lacks, from NumPy and SciPy."""

    def clz(self, x: Any) -> Any:
        bits = np.array(x.handle.data).view(f"u{x.handle.data.itemsize}")
        for shift in 1, 2, 4, 8, 16, 32:
            bits |= bits >> shift
        return _tensor(np.bitwise_count(~bits).astype(np.int32), tl.int32, x.shape)

    def popc(self, x: Any) -> Any:
        bits = x.handle.data.view(f"u{x.handle.data.itemsize}")
        return _tensor(np.bitwise_count(bits).astype(np.int32), tl.int32, x.shape)

    def __getattr__(self, name: str) -> Any:
        known_as = {"lgamma": "gammaln", "tgamma": "gamma"}.get(name, name)
        function = getattr(np, known_as, None) or getattr(scipy.special, known_as, None)
        if not isinstance(function, np.ufunc):
            raise AttributeError(f"Neither NumPy nor SciPy has a stand-in for libdevice.{name}.")

        def apply(x: Any, *others: Any) -> Any:
            data = function(*(operand.handle.data for operand in (x, *others)))
            return _tensor(data.astype(x.handle.data.dtype), x.dtype, x.shape)

        return apply


def _tensor(data: Any, dtype: Any, shape: Sequence[int] | None = None) -> Any:
    shape = list(data.shape if shape is None else shape)
    handle = interpreter.TensorHandle(np.atleast_1d(data), dtype)
    return tl.tensor(handle, tl.block_type(dtype, shape) if shape else dtype)
