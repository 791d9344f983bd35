"""Finds the arguments of a stencil that become windows."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxstencil._api.arguments.static import is_traced

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclasses.dataclass(frozen=True)
class Parameters:
    """The names in a function's signature."""

    positional: tuple[str, ...]
    rest: str | None
    names: frozenset[str]

    @classmethod
    def of(cls, fun: Callable[..., Any]) -> Parameters:
        try:
            parameters = list(inspect.signature(fun).parameters.values())
        except ValueError:
            return cls((), "args", frozenset({"args"}))
        return cls(
            tuple(p.name for p in parameters if p.kind in _POSITIONAL),
            next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None),
            frozenset(p.name for p in parameters),
        )

    def name(self, position: int) -> str:
        return self.positional[position] if position < len(self.positional) else self.rest or "args"


@dataclasses.dataclass(frozen=True)
class Field:
    """An array that the kernel sees as a window. `path` leads to it from the argument."""

    array: Any
    argument: str
    name: str
    path: tuple[Any, ...]


def find_fields(
    args: Sequence[Any], parameters: Parameters, whole: Sequence[str]
) -> tuple[list[Field], Callable[[Sequence[Any]], list[Any]]]:
    """The arrays that become windows, and a function that puts other things in their places."""
    tree: Any
    paths, tree = jax.tree.flatten_with_path(list(args))
    fields = {}
    for index, ((position, *inner), leaf) in enumerate(paths):
        argument = parameters.name(position.idx)
        if is_traced(leaf) and np.ndim(leaf) and argument not in (*whole, "self"):
            extra = position.idx - len(parameters.positional)
            name = (
                argument + (f"[{extra}]" if extra >= 0 else "") + jax.tree_util.keystr(tuple(inner))
            )
            path = (extra,) * (extra >= 0) + tuple(map(_key, inner))
            fields[index] = Field(leaf, argument, name, path)

    def replace(windows: Sequence[Any]) -> list[Any]:
        replacements = dict(zip(fields, windows))
        return tree.unflatten([replacements.get(i, leaf) for i, (_, leaf) in enumerate(paths)])

    return list(fields.values()), replace


def _key(entry: Any) -> Any:
    return next((getattr(entry, x) for x in ("key", "name", "idx") if hasattr(entry, x)), entry)
