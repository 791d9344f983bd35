"""Keeps a float the same wherever XLA computes it, if it is to be tested for equality.

XLA may compute a value twice, and fuse a product into a sum only once. The derivative of a maximum
then finds no value equal to that maximum, and divides by zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxstencil._base import compat
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Step, Value

Apply = Callable[[Step, Sequence[Any]], Sequence[Any]]

# XLA turns division by a constant into a product.
_PRODUCTS = {"mul", "div", "square", "integer_pow"}
_CONTROL_FLOW = {"cond", "scan", "while"}


def steadied(outputs: Sequence[Value], apply: Apply = graph.bind_step) -> Apply:
    """`apply`, with the products behind each such test rounded before they are used."""
    tested: list[Value] = []
    for value in graph.ancestors(outputs):
        if (step := value.step) is None:
            continue
        if step.name == "eq" and all(map(_is_computed_float, step.inputs)):
            tested += step.inputs
        elif step.name in _CONTROL_FLOW and graph.contains(step.eqn, _compares_floats):
            tested.append(value)
    behind = {value.step for value in graph.ancestors(tested)}
    return lambda step, arguments: (
        _with_rounding(step, arguments, apply) if step in behind else apply(step, arguments)
    )


def _with_rounding(step: Step, arguments: Sequence[Any], apply: Apply = graph.bind_step) -> Any:
    if step.name in _CONTROL_FLOW and not step.eqn.effects:
        params = {name: _rounding_within(param) for name, param in step.eqn.params.items()}
        step = Step(step.eqn.replace(params=params), step.inputs)
    results = apply(step, arguments)
    if step.name in _PRODUCTS and jnp.issubdtype(step.avals[0].dtype, jnp.floating):
        return list(map(_rounded, results))
    return results


def _rounding_within(param: Any) -> Any:
    if type(param) is tuple:
        return tuple(map(_rounding_within, param))
    if not isinstance(param, core.ClosedJaxpr):
        return param
    _, outputs = graph.as_graph(param)
    fun = lambda *xs: graph.evaluate(outputs, lambda leaf: xs[leaf.label], apply=_with_rounding)
    return compat.make_jaxpr(fun, *param.in_avals)


def _compares_floats(eqn: core.JaxprEqn) -> bool:
    is_float = lambda x: (
        not isinstance(x, core.Literal) and jnp.issubdtype(x.aval.dtype, jnp.floating)
    )
    return eqn.primitive is lax.eq_p and all(map(is_float, eqn.invars))


def _is_computed_float(value: Value) -> bool:
    return value.step is not None and jnp.issubdtype(value.aval.dtype, jnp.floating)


def _rounded(product: Any) -> Any:
    """The same value, which no compiler fuses into a sum. Some versions of XLA drop a barrier."""
    return lax.select(lax.ne(product, product), lax.full_like(product, jnp.nan), product)
