"""How each operation becomes scalar code: unrolled, by a generator's own rule, or decomposed."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from jax.extend import core

from jaxstencil._base import compat
from jaxstencil._ir import movement

Rule = Callable[..., Any]

# `rule(scalarizer, step, *arrays, **params)` gives an array of nodes, or a list of them.
UNROLLED: dict[str, Rule] = {}
# For each code generator, which fills its own table as it is imported. That of "xla" gives JAX.
OPS: dict[str, dict[str, Rule]] = collections.defaultdict(dict)
DECOMPOSITIONS: dict[str, Rule] = {}
# Decompositions that give way to any rule of a user's, who may have written one before there was.
STAND_INS: dict[str, Rule] = {}

_ALSO_SCALAR = ("bitcast_convert_type", "convert_element_type", "select_n")
# Tables are keyed by name, and a name may include an id, which must not be reused.
_registered: list[core.Primitive] = []


def add_op(generator: str, primitive: core.Primitive, rule: Rule) -> None:
    _add(OPS[generator], primitive, rule, f"a rule on backend {generator!r}")


def add_decomposition(primitive: core.Primitive, fun: Rule) -> None:
    _add(DECOMPOSITIONS, primitive, fun, "a decomposition")


def no_rule_for(name: str) -> str:
    return (
        f"it has no rule for the primitive `{name}` (see register_op and register_decomposition "
        "in jaxstencil.extend)"
    )


def _is_unrolled(name: str) -> bool:
    """Whether the operation is taken apart before any other table is consulted."""
    return name not in _ALSO_SCALAR and (name in UNROLLED or movement.is_move(name))


def _add(table: dict[str, Rule], primitive: core.Primitive, rule: Rule, what: str) -> None:
    if not isinstance(primitive, core.Primitive):
        raise TypeError(f"jax_primitive must be a Primitive, such as lax.erf_p; got {primitive!r}.")
    if not callable(rule):
        raise TypeError(f"The rule for {primitive.name} must be a function, got {rule!r}.")
    name = compat.operation_name(primitive)
    if name in table or _is_unrolled(name):
        raise ValueError(f"{primitive.name} already has {what}.")
    table[name] = rule
    _registered.append(primitive)
