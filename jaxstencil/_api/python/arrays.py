"""Arrays that can be written to, as NumPy's can. Each holds a value, which a write replaces."""

from __future__ import annotations

import enum
import functools
import operator
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.arrays import kind_of
from jaxstencil._api.python import suspects
from jaxstencil._api.python.values import is_array, is_opaque, is_traced, widened

_VIEWING_METHODS = ("diagonal", "ravel", "reshape", "squeeze", "swapaxes", "transpose")
# NumPy widens narrow integers in these, and JAX does not.
CUMULATIVE = ("cumprod", "cumsum", "nancumprod", "nancumsum")
NOT_WRITABLE = (
    "Only an array that this function has made can be written to. Make a copy first, with "
    "`np.copy`."
)
NO_VARIABLE_SIZE = (
    "The size of an array cannot depend on a traced value. Fill what is left out with NaN and use "
    "a function such as `np.nanmedian`, or loop over `range(n)`. For a slice whose start alone is "
    "traced, index with `start + np.arange(size)`."
)


class Origin(enum.Enum):
    MADE = "by the function"
    BORROWED = "by a helper from outside the function, where no write would be seen"
    ARGUMENT = "from the caller, who may have written `[0, 0]` with no thought of its type"
    PART = "of an argument, which then counts as no other name for it"


class Array:
    """`+=` changes one that `is_numpy`. On any other it makes a new array, as in JAX.

    `owner` is the path that made it, which must hear of each write.
    """

    __array_ufunc__ = None

    def __init__(self, value: Any, owner: Any, *, is_numpy: bool, origin: Origin = Origin.MADE):
        self.owner, self.level, self.is_numpy, self.origin = owner, owner.trace, is_numpy, origin
        self.key, self._value = next(owner.keys), value

    @functools.cached_property
    def layout(self) -> np.ndarray:
        """A stand-in, of which NumPy takes a view just where it would of this."""
        return np.empty(self.get().shape, bool)

    @property
    def base(self) -> Array:
        return self

    def get(self) -> Any:
        return self._value

    def set(self, value: Any) -> None:
        self._value = value

    def write(self, index: Any, value: Any) -> None:
        if self.base.origin is Origin.BORROWED:
            raise TypeError(NOT_WRITABLE)
        self.owner.before_writing(self.base)
        old = self.get()
        if self.base.origin is not Origin.MADE and _loses_fraction(value, old.dtype):
            warnings.warn(
                f"A float is cut to the {old.dtype} of the array that it is written to. Pass that "
                "as floats, or convert the value with `int`. A list of numbers is one array.",
                stacklevel=2,
            )
        new: Any
        if isinstance(old, np.ndarray) and not is_traced((index, value)):
            (new := old.copy())[index] = value
        else:
            index = _checked_index(old, index)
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
            return self._like(value)
        known = tuple(0 if is_traced(x) else x for x in entries)
        return View(self, lambda array: item(array, index), self.layout[known])

    def rearranged(self, pick: Callable[[Any], Any]) -> Any:
        """`pick` only moves elements. NumPy decides whether that makes a copy."""
        if isinstance(layout := pick(self.layout), list):
            return [self.rearranged(lambda x, k=k: pick(x)[k]) for k in range(len(layout))]  # type: ignore[misc]
        if np.may_share_memory(layout, self.layout):
            return View(self, pick, layout)
        return self._like(pick(self.get()))

    def sort(self, axis: int = -1, kind: Any = None) -> None:
        suspects.confirm()
        self.write(..., (jnp if is_traced(self.get()) else np).sort(self.get(), axis))

    def fill(self, value: Any) -> None:
        self.write(..., plain(value))

    def copy(self) -> Array:
        return Array(self.get(), self.owner, is_numpy=True)

    def view(self, *dtype: Any) -> Any:
        return self._like(self.get().view(*dtype)) if dtype else self.read(...)

    def flatten(self) -> Any:
        return Array(self.get().flatten(), self.owner, is_numpy=True)

    def astype(self, dtype: Any) -> Any:
        return self._like(self.get().astype(dtype))

    def _like(self, value: Any) -> Any:
        return boxed(value, self.owner, is_numpy=self.is_numpy)

    def __getattr__(self, name: str) -> Any:
        if name == "T":
            return self.transpose()
        if name == "flat":
            return View(self, lambda array: array.ravel(), self.layout.ravel())
        if name in _VIEWING_METHODS:
            return lambda *xs, **named: self.rearranged(operator.methodcaller(name, *xs, **named))
        if name in CUMULATIVE and self.is_numpy:
            return getattr(widened(plain(self), any_rank=True), name)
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

    def __init__(self, whole: Array, pick: Callable[[Any], Any], layout: np.ndarray):
        self.owner, self.is_numpy, self.layout = whole.owner, whole.is_numpy, layout
        self._whole, self._pick = whole, pick

    @property
    def base(self) -> Array:
        return self._whole.base

    def get(self) -> Any:
        return self._pick(self._whole.get())

    def set(self, value: Any) -> None:
        whole = self._whole.get()
        places = self._pick(np.arange(whole.size, dtype=np.int32).reshape(whole.shape))
        flat = Array(whole.ravel(), self.owner, is_numpy=True)
        flat.write(places, value)
        self._whole.set(flat.get().reshape(whole.shape))


def _loses_fraction(value: Any, dtype: Any) -> bool:
    kinds = (kind_of(jnp.result_type(x)) for x in jax.tree.leaves(value))
    return kind_of(dtype) < kind_of(np.dtype(float)) <= max(kinds, default=0)


def item(array: Any, index: Any) -> Any:
    if isinstance(array, np.ndarray) and not is_traced(index):
        return array[index]
    return jnp.asarray(array)[_checked_index(array, index)]


def _checked_index(array: Any, index: Any) -> Any:
    """JAX would clamp a constant index that is out of bounds, or drop the write."""
    entries = index if isinstance(index, tuple) else (index,)
    if any(isinstance(x, slice) and is_traced(x) for x in entries):
        raise TypeError(NO_VARIABLE_SIZE)
    if array.ndim and all(isinstance(x, int | np.integer | slice) for x in entries):
        np.broadcast_to(0, array.shape)[index]
    if isinstance(index, list):
        return jnp.asarray(index) if is_traced(index) else np.asarray(index)
    return index


def boxed(value: Any, owner: Any, *, is_numpy: bool = False, origin: Origin = Origin.MADE) -> Any:
    if not (is_array(value) and value.ndim):
        return value
    return Array(value, owner, is_numpy=is_numpy or isinstance(value, np.ndarray), origin=origin)


def boxed_within(x: Any, owner: Any, origin: Origin = Origin.ARGUMENT) -> Any:
    """An argument, whose arrays can be written to at any depth of tuples, lists and dicts."""
    if not isinstance(x, tuple | list | dict):
        return boxed(x, owner, origin=origin)
    old, rebuild = children(x)
    new = [boxed_within(child, owner, Origin.PART) for child in old.values()]
    return x if not rebuild or all(map(operator.is_, new, old.values())) else rebuild(new)


def plain(x: Any, wrap: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """With each `Array` replaced by its value, and any other leaf by `wrap(leaf)`."""
    if isinstance(x, Array):
        if isinstance(value := x.get(), np.ndarray):
            # A write that came by another way would not be seen.
            (value := value.view()).flags.writeable = False
        return value
    if isinstance(x, jax.Array | np.ndarray | int | float):
        return x
    old, rebuild = children(x)
    if rebuild is None:
        return wrap(x)
    new = [plain(child, wrap) for child in old.values()]
    return x if all(map(operator.is_, new, old.values())) else rebuild(new)


def changeable_parts(x: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The arrays, lists and dicts in a pytree, and the path to each."""
    if isinstance(x, Array | list | dict):
        yield path, x.base if isinstance(x, Array) else x
    for key, child in children(x)[0].items():
        yield from changeable_parts(child, (*path, key))


def reachable(x: Any) -> Iterator[Any]:
    """What `x` holds at any depth, as items or as attributes."""
    seen, unseen = {}, [x]
    while unseen:
        if id(x := unseen.pop()) in seen or is_array(x):
            continue
        seen[id(x)] = x
        yield x.base if isinstance(x, Array) else x
        unseen += children(x)[0].values()
        if not (isinstance(x, Array | ModuleType) or callable(x)):
            unseen.append(getattr(x, "__dict__", None))


def children(x: Any) -> tuple[dict[Any, Any], Callable[[list[Any]], Any] | None]:
    """Those of a pytree's root, by key or by place, and how to make a root with others."""
    if type(x) is dict:  # JAX would sort it.
        return x, lambda new: dict(zip(x, new))
    tree: Any
    leaves, tree = jax.tree.flatten(x, is_leaf=lambda node: node is not x or is_opaque(x))
    return ({}, None) if leaves and leaves[0] is x else (dict(enumerate(leaves)), tree.unflatten)
