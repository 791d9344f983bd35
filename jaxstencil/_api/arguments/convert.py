"""The one way in which what users pass becomes an array that JAX reads rightly.

JAX cannot be left to do this. A compiled function reads swapped bytes as if they were not, and
without x64 it wraps a 64-bit integer into 32 bits.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.arrays import in_native_order, kind_of

_PYTHON_NUMBERS = (bool, int, float, complex)
_NUMBERS = (*_PYTHON_NUMBERS, np.number, np.bool_)
_NUMPY_SUSPECTS = (np.ndarray, np.integer)
_NEEDING_NOTHING = frozenset(map(np.dtype, "? i1 i2 i4 u1 u2 u4 f2 f4 f8 c8 c16".split()))


def is_ready(value: Any) -> bool:
    """Whether it is an array that needs no conversion. Eager calls ask this first, for speed."""
    if type(value) is np.ndarray:
        return value.dtype in _NEEDING_NOTHING
    return isinstance(value, jax.Array)


def as_array(value: Any, name: object) -> Any:
    """A JAX array, or a NumPy array that JAX can take. Its dtype has not been narrowed yet."""
    if is_ready(value):
        return value
    array = as_wide_array(value, name)
    if isinstance(array, np.ndarray):
        if array.dtype.type in (np.longdouble, np.clongdouble):
            raise TypeError(f"{name} has the dtype {array.dtype}. Convert it to one that JAX has.")
        check_narrowing(array, name)
    return array


def as_wide_array(value: Any, name: object) -> Any:
    """For a caller that will cast the array in NumPy, and so can take values that JAX cannot."""
    if is_ready(value):
        return value
    parts = jax.tree.leaves(value) if isinstance(value, list | tuple) else [value]
    if any(isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part) for part in parts):
        raise ValueError(
            f"{name} has masked values, and JAX has no masks. Fill them in, as with "
            "`.filled(np.nan)`."
        )
    try:
        if hasattr(value, "__jax_array__"):
            return jnp.asarray(value)
        if any(isinstance(part, jax.Array) for part in parts):
            return jnp.asarray(jax.tree.map(lambda x: as_operand(x, name), value))
        array = np.asarray(memoryview(value) if isinstance(value, bytes) else value)
    except ValueError as error:
        if not isinstance(value, list | tuple) or "inhomogeneous" not in str(error):
            raise
        raise ValueError(f"{name} must be an array, but its rows differ in length.") from error
    if kind_of(array.dtype) < 0 and array.dtype != jax.dtypes.float0:
        got = f"{value!r:.80}"
        if hasattr(value, "__array__"):
            got = f"the dtype {array.dtype}. Convert it to one that JAX has"
        raise TypeError(f"{name} must be a number or an array of numbers, got {got}.")
    return array.astype(in_native_order(array.dtype), copy=False)


def as_operand(value: Any, name: object) -> Any:
    """An array, except that a Python number stays one, and so takes the type of what it meets."""
    return value if type(value) in _PYTHON_NUMBERS else as_array(value, name)


def as_arrays(tree: Any, name: str, sequences: Any = ()) -> Any:
    """A pytree of arrays, in which any of `sequences` that holds only numbers is one array."""
    return jax.tree.map_with_path(
        lambda path, leaf: as_operand(leaf, _Name(name, path)),
        tree,
        is_leaf=lambda node: isinstance(node, sequences) and _holds_only_scalars(node),
    )


def as_array_if_data(value: Any, name: str, sequences: Any = list) -> Any:
    """For an argument that may be anything, and is an array only if it looks like one."""
    if type(value) in _PYTHON_NUMBERS or is_ready(value):
        return value
    return as_array(value, name) if is_data(value, sequences) else with_numpy_converted(value, name)


def with_numpy_converted(tree: Any, name: str) -> Any:
    """For a pytree whose other leaves mean what they would to JAX."""

    def converted(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, np.integer) and unfit_value(np.asarray(leaf)) is not None:
            return int(leaf)  # JAX would wrap the one, and raises on the other.
        return as_array(leaf, _Name(name, path)) if isinstance(leaf, np.ndarray) else leaf

    is_suspect = lambda leaf: isinstance(leaf, _NUMPY_SUSPECTS) and not is_ready(leaf)
    has_suspects = any(map(is_suspect, jax.tree.leaves(tree)))
    return jax.tree.map_with_path(converted, tree) if has_suspects else tree


def is_data(value: Any, sequences: Any = list) -> bool:
    """Whether it is an array, a buffer, or one of `sequences` that holds only numbers."""
    if isinstance(value, (str, type, np.generic, *_NUMBERS)):
        return False
    if isinstance(value, sequences):
        return _holds_only_scalars(value)
    if hasattr(value, "__jax_array__") or hasattr(value, "__array__"):
        return True
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return True


def unfit_value(array: np.ndarray) -> int | None:
    """An integer that JAX would wrap as it narrowed the array, if there is one."""
    if array.dtype.kind not in "iu" or array.itemsize < 8 or jax.config.jax_enable_x64:
        return None
    limits = np.iinfo(f"{array.dtype.kind}4")
    ends = int(array.max(initial=0)), int(array.min(initial=0))
    return next((end for end in ends if not limits.min <= end <= limits.max), None)


def check_narrowing(array: np.ndarray, name: object) -> None:
    if (value := unfit_value(array)) is not None:
        raise ValueError(
            f"{name} holds {value}, which does not fit the 32 bits that JAX narrows "
            f"{array.dtype.name} to. Turn on jax_enable_x64, or convert it to a float."
        )


class _Name:
    """Spelled out only when a message needs it."""

    def __init__(self, root: str, path: Any):
        self._root, self._path = root, path

    def __str__(self) -> str:
        return self._root + jax.tree_util.keystr(self._path)


def _holds_only_scalars(value: Any) -> bool:
    """An outer `jit` turns a list's numbers into tracers, which must not change its meaning."""
    if type(value) in (list, tuple):
        return all(map(_holds_only_scalars, value))
    is_plain = isinstance(value, (range, *_NUMBERS))
    return is_plain or (isinstance(value, jax.Array) and value.ndim == 0)
