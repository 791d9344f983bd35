"""The boundary rules that users write, and their normal form."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxstencil._api.stencils.fields import Field


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dirichlet:
    """The field equals `v` on the wall, half a cell outside. `v` may be an array along the wall."""

    __module__ = "jaxstencil"

    v: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Neumann:
    """The field's outward slope is `g` per cell. `g` may be an array along the wall."""

    __module__ = "jaxstencil"

    g: Any


# A ring's items may hold these two, and pickles from the first release find them by this name.
sys.modules["jaxstencil._trace.boundary"] = sys.modules[__name__]

Rule = str | Dirichlet | Neumann
Sides = tuple[Rule, Rule]

# Rules that say what becomes of a cell, where the others say what the cell reads.
CELL_RULES = ("skip", "keep", "valid")
_COPYING_RULES = ("edge", "reflect", "symmetric", "wrap")
_NAMES = (*CELL_RULES, "constant", *_COPYING_RULES)
_FROM_SCIPY = {"nearest": "edge", "mirror": "reflect"}


def extension_rule(rule: Rule) -> str:
    """The index mapping that a kernel applies, before any arithmetic that the rule adds."""
    if not isinstance(rule, str):
        return "symmetric"
    return rule if rule in _COPYING_RULES else "zero"


def checked(boundary: Any) -> Any:
    """A copy, checked as far as it can be before the arguments are known."""
    if isinstance(boundary, Mapping):
        return {name: checked(entry) for name, entry in boundary.items()}
    per_axis(boundary, len(boundary) if isinstance(boundary, list | tuple) else 1)
    return copied(boundary)


def copied(tree: Any) -> Any:
    """Options are read at each trace, by when the caller may have reused a list or an array."""
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, tree)


def per_axis(boundary: Any, rank: int) -> tuple[Sides, ...]:
    if not isinstance(boundary, list | tuple):
        return (_sides(boundary),) * rank
    if len(boundary) != rank:
        raise ValueError(
            f"boundary has {len(boundary)} entries, but the stencil has {rank} axes. Give one "
            "rule, or an entry for each axis. The sides of an axis are a pair: `[(low, high)]`."
        )
    return tuple(map(_sides, boundary))


def per_window(boundary: Any, fields: Sequence[Field], rank: int) -> list[tuple[Sides, ...] | None]:
    """The rules for each window. None where a dict leaves it out."""
    paths = [(field.argument, *field.path) for field in fields]
    _check_names(boundary, paths, "boundary")
    found = []
    for path in paths:
        entry = boundary
        for key in path:
            entry = entry.get(key) if isinstance(entry, Mapping) else entry
        found.append(None if entry is None else per_axis(entry, rank))
    return found


def _check_names(entry: Any, paths: Sequence[tuple[Any, ...]], where: str) -> None:
    if not isinstance(entry, Mapping):
        return
    names = list(dict.fromkeys(path[0] for path in paths if path))
    if not names:
        raise ValueError(f"{where} is a dict of rules by field, but that window is one array.")
    if unknown := [name for name in entry if name not in names]:
        raise ValueError(
            f"{where} names {unknown}, but the windows are {sorted(names, key=str)}. Only arrays "
            "that are passed by position are windows."
        )
    for name, inner in entry.items():
        _check_names(inner, [x[1:] for x in paths if x[:1] == (name,)], f"{where}[{name!r}]")


def _sides(entry: Any) -> Sides:
    if not isinstance(entry, list | tuple):
        return (_rule(entry),) * 2  # type: ignore[return-value]
    if len(entry) != 2:
        raise ValueError(f"boundary takes a rule or a (low, high) pair for an axis, got {entry!r}.")
    return _rule(entry[0]), _rule(entry[1])


def _rule(rule: Any) -> Rule:
    if isinstance(rule, Dirichlet | Neumann):
        (value,) = vars(rule).values()
        if value is None or isinstance(value, str | Mapping) or callable(value):
            raise TypeError(
                f"{type(rule).__name__} takes a number, or an array along the wall; got {value!r}."
            )
        return rule
    if not isinstance(rule, str):
        raise TypeError(
            f"boundary must be made of {_NAMES}, Dirichlet(v) and Neumann(g), got {rule!r}. "
            "For a fixed value outside, use boundary='constant' with cval."
        )
    if rule in _FROM_SCIPY:
        raise ValueError(
            f"boundary={rule!r} is SciPy's name for what is called {_FROM_SCIPY[rule]!r} here and "
            "in jnp.pad. SciPy's 'reflect' is 'symmetric'."
        )
    if rule not in _NAMES:
        raise ValueError(f"boundary must be one of {_NAMES}, got {rule!r}.")
    return rule
