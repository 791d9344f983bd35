"""The scalar operations that each code generator has, and decompositions for those it lacks."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from jax.extend import core

from jaxstencil import _compat, _movement

Rule = Callable[..., Any]

# The modules that fill each table, imported on first use.
_BUILT_IN = {"llvm": "llvm.ops", "triton": "triton.ops"}
_SAME_GENERATOR = {"triton_interpreter": "triton"}
_ALSO_SCALAR = ("bitcast_convert_type", "convert_element_type", "select_n")

_ops: dict[str, dict[str, Rule]] = {backend: {} for backend in _BUILT_IN}
_decompositions: dict[str, Rule] = {}
# Tables are keyed by name, and a name may include an id, which must not be reused.
_registered: list[core.Primitive] = []


def register_op(backend: str, jax_primitive: core.Primitive, rule: Rule) -> None:
    """Teach a code generator an elementwise primitive, as `rule(site, *operands, **params)`."""
    _register(ops_of(backend), jax_primitive, rule, f"a rule on backend {backend!r}")


def register_decomposition(jax_primitive: core.Primitive, fun: Rule) -> None:
    """Have code generators compute a primitive as `fun(*operands, **params)`, in plain JAX."""
    _register(decompositions(), jax_primitive, fun, "a decomposition")


def ops_of(backend: str) -> dict[str, Rule]:
    backend = _SAME_GENERATOR.get(backend, backend)
    if backend not in _BUILT_IN:
        raise ValueError(
            f"backend must be a code generator, one of {list(_BUILT_IN)}; got {backend!r}."
        )
    importlib.import_module(f"jaxstencil._lowering.{_BUILT_IN[backend]}")
    return _ops[backend]


def decompositions() -> dict[str, Rule]:
    importlib.import_module("jaxstencil._lowering.scalar.decompositions")
    return _decompositions


def _is_unrolled(name: str) -> bool:
    """Whether the operation is taken apart before any table is consulted."""
    scalarize = importlib.import_module("jaxstencil._lowering.scalar.scalarize")
    return name not in _ALSO_SCALAR and (name in scalarize.RULES or _movement.is_move(name))


def _register(table: dict[str, Rule], primitive: core.Primitive, rule: Rule, what: str) -> None:
    if not isinstance(primitive, core.Primitive):
        raise TypeError(f"jax_primitive must be a Primitive, such as lax.erf_p; got {primitive!r}.")
    if not callable(rule):
        raise TypeError(f"The rule for {primitive.name} must be a function, got {rule!r}.")
    name = _compat.operation_name(primitive)
    if name in table or _is_unrolled(name):
        raise ValueError(f"{primitive.name} already has {what}.")
    table[name] = rule
    _registered.append(primitive)
