"""Code as JAX runs it while differentiating it, when a custom rule gives a function's value too.

A JVP rule of ours computes values apart from tangents. If that code kept its custom rules, a second
derivative would apply each again, and forward mode would refuse a `custom_vjp`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxstencil._base import compat
from jaxstencil._ir import graph, jaxprs
from jaxstencil._ir.graph import Value
from jaxstencil._ir.jaxprs import Jaxpr, of_some

_CALLS = ("call_hi_primitive", "custom_jvp_call", "custom_vjp_call")


def count(eqns: Iterable[core.JaxprEqn]) -> int:
    """The calls that have a custom rule, at any depth."""
    return sum(
        (eqn.primitive.name in _CALLS)
        + sum(count(x.jaxpr.eqns) for x in jaxprs.inner_jaxprs(eqn.params))
        for eqn in eqns
    )


def values_of_jaxpr(jaxpr: Jaxpr, perturbed: Sequence[int]) -> Jaxpr:
    """The same jaxpr if each rule calls its own function, as JAX's do."""
    if not (before := count(jaxpr.jaxpr.eqns)):
        return jaxpr
    run = lambda xs: _values(lambda xs: jaxprs.call(jaxpr, *xs), xs, perturbed)
    with compat.plain_control_flow():
        new = jaxprs.trace(run, jaxpr.in_avals)
    return jaxpr if count(new.jaxpr.eqns) == before else new


def values_of_graph(
    outputs: Sequence[Value], is_perturbed: Callable[[Any], bool]
) -> Sequence[Value]:
    """Likewise. `is_perturbed` takes the label of an input."""
    count_in = lambda values: count(step.eqn for step in graph.steps_behind(values))
    if not (before := count_in(outputs)):
        return outputs
    inputs = graph.inputs_of(outputs)
    perturbed = [i for i, value in enumerate(inputs) if is_perturbed(value.label)]

    def fun(xs: list[Any]) -> list[Any]:
        results = graph.evaluate(outputs, dict(zip(inputs, xs)).__getitem__)
        return [jnp.asarray(x, value.aval.dtype) for x, value in zip(results, outputs)]

    new = graph.trace(
        lambda request: _values(fun, [request(x.label, x.aval) for x in inputs], perturbed)
    )
    return outputs if count_in(new) == before else new


def _values(fun: Callable[[list[Any]], Any], xs: list[Any], perturbed: Sequence[int]) -> Any:
    point = [xs[i] for i in perturbed]
    return jax.jvp(of_some(fun, xs, perturbed), point, point)[0]
