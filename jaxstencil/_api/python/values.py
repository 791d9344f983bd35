"""Types and choices of the values that variables hold."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterator, MappingView, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._api.arguments.arrays import holds_keys


class Unalike(Exception):
    """Values that no one traced value can stand for."""


def is_traced(tree: Any) -> bool:
    if isinstance(tree, slice):
        tree = tree.start, tree.stop, tree.step
    if isinstance(tree, list | tuple | dict):
        return any(map(is_traced, tree.values() if isinstance(tree, dict) else tree))
    return isinstance(tree, jax.core.Tracer)


def is_array(x: Any) -> bool:
    is_numpy = isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biufc"
    return is_numpy or isinstance(x, jax.Array)


def is_numeric(x: Any) -> bool:
    return is_array(x) or isinstance(x, numbers.Number)


def is_opaque(x: Any) -> bool:
    """JAX warns of these in a pytree."""
    return isinstance(x, Iterator | MappingView | set | frozenset)


def widened(x: Any, *, any_rank: bool = False) -> Any:
    """As in numba, and as a window is read, arithmetic on a narrow integer does not wrap."""
    is_narrow = is_array(x) and not holds_keys(x) and x.dtype.kind in "iu" and x.dtype.itemsize < 4
    return x.astype(np.int32) if is_narrow and (any_rank or not x.ndim) else x


def wraps(x: int, dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max


def beside_python_ints(operands: Sequence[Any]) -> list[Any]:
    """Widened, if JAX would cut one of Python's ints to the narrow type of another operand."""
    is_weak = lambda x: type(x) is int or (isinstance(x, jax.Array) and jax.typeof(x).weak_type)
    return list(map(widened, operands) if any(map(is_weak, operands)) else operands)


def beside_large_ints(operands: Sequence[Any]) -> list[Any]:
    """With x64, JAX would cut such an int to the 32 bits of another operand. Without, it raises."""
    ints = [x for x in operands if type(x) is int and not -(2**31) <= x < 2**31]
    is_short = lambda x: isinstance(x, jax.Array) and not holds_keys(x) and x.itemsize < 8
    is_cut = lambda x: is_short(x) and any(wraps(n, x.dtype) for n in ints)
    return [x.astype(int) if is_cut(x) else x for x in operands]


def for_division(pair: Sequence[Any]) -> list[Any]:
    """JAX divides 32-bit integers in f32, even where `float` gives f64."""
    is_whole = lambda x: not np.ndim(x) and jnp.issubdtype(jnp.result_type(x), jnp.integer)
    is_typed = lambda x: isinstance(x, jax.Array) and not jax.typeof(x).weak_type
    are_whole = all(isinstance(x, int) or (is_array(x) and is_whole(x)) for x in pair)
    return [x.astype(float) if are_whole and is_typed(x) else x for x in pair]


def whole_power(base: Any, exponent: Any) -> Any:
    """For signed integers and a traced exponent, and otherwise None.

    A negative one rounds towards zero, as in numba. JAX would take it for a large positive one.
    """
    is_signed = lambda x: is_numeric(x) and jnp.issubdtype(jnp.result_type(x), jnp.signedinteger)
    if not (is_traced(exponent) and is_signed(base) and is_signed(exponent)):
        return None
    reciprocal = jnp.where(abs(base) == 1, jnp.power(base, exponent & 1), 0)
    return jnp.where(exponent < 0, reciprocal, jnp.power(base, exponent))


def is_same(first: Any, second: Any) -> bool:
    """Whether they are one object, or equal constants, or containers of such."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return is_same([*first.items()], [*second.items()])
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(is_same, first, second))
    is_constant = isinstance(first, numbers.Number | np.generic | str | range | frozenset)
    return is_constant and repr(first) == repr(second)


def common_type(values: Sequence[Any]) -> jax.ShapeDtypeStruct:
    """A scalar can stand for an array."""
    if not all(is_numeric(x) or isinstance(x, jax.ShapeDtypeStruct) for x in values):
        raise Unalike(" or ".join(dict.fromkeys(map(_described, values))))
    avals: list[Any] = [x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x) for x in values]
    if any(x.dtype in (np.uint32, np.uint64) for x in avals):
        # A negative constant would wrap if it took their type.
        avals += [jax.typeof(np.int32(-1)) for x in values if isinstance(x, int) and x < 0]
    shapes, dtypes = {x.shape for x in avals} - {()}, {x.dtype for x in avals}
    if len(shapes) > 1 or (len(dtypes) > 1 and any(map(holds_keys, avals))):
        raise Unalike(" or ".join(dict.fromkeys(map(_described, avals))))
    dtype, is_weak = avals[0].dtype, all(x.weak_type for x in avals)
    if len(dtypes) > 1:
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(
                *(x.dtype.type(0).item() if x.weak_type else x.dtype for x in avals)
            )
        dtype = dtype if shapes else widened(np.zeros((), dtype)).dtype
    return jax.ShapeDtypeStruct(next(iter(shapes), ()), dtype, weak_type=is_weak)


def of_type(x: Any, wanted: jax.ShapeDtypeStruct) -> Any:
    aval = jax.typeof(x)
    if wanted.weak_type and aval.dtype != wanted.dtype:
        x = x + wanted.dtype.type(0).item()
    elif (aval.dtype, aval.weak_type) != (wanted.dtype, wanted.weak_type):
        x = lax.convert_element_type(x, wanted.dtype)
    return x if aval.shape == wanted.shape else lax.broadcast(x, wanted.shape)


def zeros(wanted: jax.ShapeDtypeStruct) -> Any:
    return of_type(0, wanted) if wanted.weak_type else lax.full(wanted.shape, 0, wanted.dtype)


def in_columns(trees: Sequence[Any]) -> tuple[list[tuple[Any, ...]], Any]:
    """The leaves that correspond, and the one structure."""
    rows, structures = zip(*(jax.tree.flatten(x, is_opaque) for x in trees))
    if any(structure != structures[0] for structure in structures):
        raise Unalike(" or ".join(dict.fromkeys(map(_described, trees))))
    return list(zip(*rows)), structures[0]


def chosen(tests: Sequence[Any], trees: Sequence[Any]) -> Any:
    """The tree whose test holds. At most one does, and the last test is not looked at."""

    def leaf(options: Sequence[Any]) -> Any:
        if all(is_same(options[0], x) for x in options):
            return options[0]
        typed = functools.partial(of_type, wanted=common_type(options))
        result = typed(options[-1])
        for test, option in reversed(list(zip(tests, options[:-1]))):
            result = lax.select(test, typed(option), result)
        return result

    columns, structure = in_columns(trees)
    return structure.unflatten(map(leaf, columns))


def _described(x: Any) -> str:
    if isinstance(x, list | tuple | dict | frozenset):
        return f"{len(x)} item{'s' * (len(x) != 1)}"
    if shape := getattr(x, "shape", None):
        return f"an array of shape {shape}"
    is_number = isinstance(x, numbers.Number) or hasattr(x, "dtype")
    return "a key" if holds_keys(x) else "a number" if is_number else repr(x)
