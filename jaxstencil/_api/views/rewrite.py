"""Rewrites a program so that the views which it reduces are never built."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from jaxstencil._api.views.program import Program
from jaxstencil._api.views.reductions import Reductions
from jaxstencil._base import compat
from jaxstencil._ir import graph, jaxprs
from jaxstencil._ir.graph import Value
from jaxstencil.primitives.as_strided import as_strided_p

_ENTERED = frozenset("cond jit remat2 scan while".split())


def with_views_reduced(jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """This comes before any derivative is taken, or the residuals would hold the views."""
    is_view = lambda eqn: eqn.primitive is as_strided_p
    if not any(graph.contains(eqn, is_view) for eqn in jaxpr.jaxpr.eqns):
        return jaxpr
    return compat.make_jaxpr(functools.partial(_run, jaxpr), *jaxpr.in_avals)


def _run(jaxpr: core.ClosedJaxpr, *arrays: Any) -> list[Any]:
    reductions = Reductions()

    def expand(eqn: core.JaxprEqn, inputs: Sequence[Value]) -> Sequence[Value]:
        if eqn.primitive.name in _ENTERED and not any(map(compat.is_stateful, eqn.effects)):
            eqn = eqn.replace(params=eqn.params | jaxprs.map_params(eqn, _body))
        return reductions.expand(eqn, inputs)

    return Program(jaxpr, expand).run(arrays, reductions.plan)


def _body(jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
    new = with_views_reduced(jaxpr)
    # The equation that holds a body has no operands to pass new constants in.
    return jaxpr if new.consts and not jaxpr.consts else new
