"""Passes values that are not arrays through `jit` as they are."""

from __future__ import annotations

import dataclasses
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxstencil._base import compat

_TRACED = (jax.Array, np.ndarray, jax.ShapeDtypeStruct, float, complex, np.inexact)


def is_traced(leaf: Any) -> bool:
    """Ints stay static, so that they can be offsets and loop bounds."""
    return isinstance(leaf, _TRACED)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """Carries a value through `jit` untraced. The type tells 1 from True, which are equal."""

    value: Any
    kind: type


def wrap_static(tree: Any) -> Any:
    def wrap(leaf: Any) -> Any:
        if is_traced(leaf):
            return leaf
        try:
            hash(leaf)
        except TypeError:
            raise TypeError(
                f"An argument holds {leaf!r}, which is neither an array nor hashable. Pass arrays "
                "and numbers, or register its type as a pytree."
            ) from None
        return Static(leaf, type(leaf))

    return jax.tree.map(wrap, tree)


class Watch:
    """Warns if an object that `jit` knows only by its identity is changed between calls."""

    def __init__(self) -> None:
        self._seen: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> Any:
        """A function that is sent to another process is compiled again there."""
        return Watch, ()

    def wrapped(self, tree: Any) -> Any:
        """As `wrap_static`."""
        for leaf in filter(_is_known_by_identity, jax.tree.leaves(tree)):
            if self._seen.setdefault(leaf, state := _state_of(leaf)) != state:
                warnings.warn(
                    f"An argument of type {type(leaf).__name__} has changed since the first call, "
                    "and compiled code keeps what it read then. Pass the values themselves, or "
                    "register the type as a pytree.",
                    RuntimeWarning,
                    stacklevel=3,
                )
        return wrap_static(tree)


def _is_known_by_identity(value: Any) -> bool:
    kind = type(value)
    is_code = isinstance(value, type | types.FunctionType | types.ModuleType)
    return (
        kind.__hash__ is object.__hash__
        and bool(kind.__dictoffset__ and kind.__weakrefoffset__)
        and not is_code
    )


def _state_of(value: Any, depth: int = 3) -> Any:
    """Its public numbers and strings, and which other objects it holds."""
    if isinstance(value, int | float | complex | str | np.generic):
        return repr(value)
    if not (depth and _is_known_by_identity(value)):
        return id(value)
    public = [x for name, x in vars(value).items() if not name.startswith("_")]
    return [_state_of(x, depth - 1) for x in jax.tree.leaves(public)]


def unwrap_static(tree: Any) -> Any:
    is_static = lambda node: isinstance(node, Static)
    return jax.tree.map(lambda x: x.value if is_static(x) else x, tree, is_leaf=is_static)


def traced_on_leaves(
    fun: Callable[..., Any], wrapped: Any
) -> tuple[core.ClosedJaxpr, list[Any], Any]:
    """The jaxpr of `fun(*args, **kwargs)`, its operands, and the structure of its wrapped result.

    `wrapped` is `wrap_static((args, kwargs))`. Some pytrees check their leaves, so no shape is ever
    put in place of one.
    """
    (leaves, tree), found = jax.tree.flatten(wrapped), []

    def flat(*leaves: Any) -> list[Any]:
        args, kwargs = unwrap_static(jax.tree.unflatten(tree, leaves))
        results, structure = jax.tree.flatten(wrap_static(fun(*args, **kwargs)))
        found.append(structure)
        return results

    flat.__name__ = flat.__qualname__ = getattr(fun, "__name__", "fused")
    return compat.make_jaxpr(flat, *leaves), leaves, found[0]
