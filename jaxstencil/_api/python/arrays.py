"""Arrays that can be written to, as NumPy's can. Each holds a value, which a write replaces."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.python.values import is_array, is_traced

GIVE_VIEWS = ("ravel", "reshape", "squeeze", "swapaxes", "transpose")
_NO_VARIABLE_SIZE = (
    "The size of an array cannot depend on a traced value. Fill what is left out with NaN and use "
    "a function such as `np.nanmedian`, or loop over `range(n)`."
)


class Array:
    """`+=` changes one that `is_numpy`. On any other it makes a new array, as in JAX.

    `owner` is the path that made it, which must hear of each write.
    """

    __array_ufunc__ = None

    def __init__(self, value: Any, owner: Any, *, is_numpy: bool):
        self.owner, self.level, self.is_numpy = owner, owner.trace, is_numpy
        self.is_ambiguous = False
        self._value = value

    @property
    def base(self) -> Array:
        return self

    def get(self) -> Any:
        return self._value

    def set(self, value: Any) -> None:
        self._value = value

    def write(self, index: Any, value: Any) -> None:
        self.owner.before_writing(self.base)
        old = self.get()
        new: Any
        if isinstance(old, np.ndarray) and not is_traced((index, value)):
            (new := old.copy())[index] = value
        else:
            _check_index(old, index)
            new = jnp.asarray(old)
            value = jnp.asarray(value)
            value = value if value.dtype == new.dtype else value.astype(new.dtype)
            if getattr(index, "dtype", None) == np.bool_ and not value.ndim:
                new = jnp.where(jnp.expand_dims(index, range(index.ndim, new.ndim)), value, new)
            else:
                new = new.at[index].set(value)
        self.set(new)

    def read(self, index: Any) -> Any:
        value = item(self.get(), index)
        entries = index if isinstance(index, tuple) else (index,)
        if not value.ndim or any(isinstance(x, list) or getattr(x, "ndim", 0) for x in entries):
            return boxed(value, self.owner, is_numpy=self.is_numpy)
        return View(self, lambda array: item(array, index))

    def sort(self, axis: int = -1, kind: Any = None) -> None:
        self.write(..., (jnp if is_traced(self.get()) else np).sort(self.get(), axis))

    def fill(self, value: Any) -> None:
        self.write(..., plain(value))

    def copy(self) -> Array:
        return Array(self.get(), self.owner, is_numpy=True)

    def __getattr__(self, name: str) -> Any:
        if name == "T":
            return View(self, lambda array: array.T)
        if name in GIVE_VIEWS:
            return lambda *args, **kwargs: View(self, operator.methodcaller(name, *args, **kwargs))
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(plain(self), name)

    def __len__(self) -> int:
        return len(self.get())

    def __getitem__(self, index: Any) -> Any:
        return self.read(plain(index))

    def __iter__(self) -> Iterator[Any]:
        return map(self.read, range(len(self)))

    def __repr__(self) -> str:
        return repr(self.get())


class View(Array):
    """Some elements of another array, whose writes it sees."""

    def __init__(self, whole: Array, pick: Callable[[Any], Any]):
        self.owner, self.is_numpy, self._whole, self._pick = (
            whole.owner,
            whole.is_numpy,
            whole,
            pick,
        )
        self._last: tuple[Any, ...] = (None, None, None)

    @property
    def base(self) -> Array:
        return self._whole.base

    def get(self) -> Any:
        whole, level = self._whole.get(), self.owner.trace
        if self._last[0] is not whole or self._last[1] is not level:
            self._last = whole, level, self._pick(whole)
        return self._last[2]

    def set(self, value: Any) -> None:
        whole = self._whole.get()
        places = self._pick(np.arange(whole.size, dtype=np.int32).reshape(whole.shape))
        flat = Array(whole.ravel(), self.owner, is_numpy=True)
        flat.write(places, value)
        self._whole.set(flat.get().reshape(whole.shape))


def item(array: Any, index: Any) -> Any:
    if isinstance(array, np.ndarray) and not is_traced(index):
        return array[index]
    _check_index(array, index)
    return jnp.asarray(array)[jnp.asarray(index) if isinstance(index, list) else index]


def _check_index(array: Any, index: Any) -> None:
    """JAX would clamp a constant index that is out of bounds, or drop the write."""
    entries = index if isinstance(index, tuple) else (index,)
    if any(isinstance(x, slice) and is_traced(x) for x in entries):
        raise TypeError(_NO_VARIABLE_SIZE)
    if array.ndim and all(isinstance(x, int | np.integer | slice) for x in entries):
        np.broadcast_to(0, array.shape)[index]


def boxed(value: Any, owner: Any, *, is_numpy: bool = False) -> Any:
    if not (is_array(value) and value.ndim):
        return value
    return Array(value, owner, is_numpy=is_numpy or isinstance(value, np.ndarray))


def plain(x: Any, wrap: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """With each `Array` replaced by its value, and any other leaf by `wrap(leaf)`."""
    if isinstance(x, Array):
        if isinstance(value := x.get(), np.ndarray):
            # A write that came by another way would not be seen.
            (value := value.view()).flags.writeable = False
        return value
    if isinstance(x, jax.Array | np.ndarray | int | float):
        return x
    leaves, tree = _children(x)
    if tree is None:
        return wrap(x)
    new = list(map(functools.partial(plain, wrap=wrap), leaves))
    return x if all(map(operator.is_, new, leaves)) else tree(new)


def objects_in(x: Any) -> Iterator[Any]:
    yield x.base if isinstance(x, Array) else x
    for child in _children(x)[0]:
        yield from objects_in(child)


def _children(x: Any) -> tuple[list[Any], Callable[[list[Any]], Any] | None]:
    if type(x) is dict:  # JAX would sort it.
        return list(x.values()), lambda new: dict(zip(x, new))
    tree: Any
    leaves, tree = jax.tree.flatten(x, is_leaf=lambda node: node is not x)
    return ([], None) if leaves and leaves[0] is x else (leaves, tree.unflatten)
