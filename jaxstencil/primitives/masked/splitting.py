"""Rules that keep part of a branch or loop: partial evaluation, and dropping dead code.

A custom JVP rule may compute values and tangents in one loop, and reverse mode must part them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from jaxstencil._ir import jaxprs
from jaxstencil._ir.jaxprs import pick, place
from jaxstencil._transforms.control import prune
from jaxstencil.primitives.masked.binding import primitive_of


def split_traced(trace: Any, *tracers: Any, **params: Any) -> list[Any]:
    primitive = primitive_of(params["flow"])
    whole = trace.default_process_primitive(primitive, tracers, params)
    known = [tracer.pval.is_known() for tracer in tracers]
    if all(known) or (part := _known_part(known, params)) is None:
        return whole
    params, operands, results = part
    values = trace.default_process_primitive(primitive, pick(tracers, operands), params)
    return place(values, results, whole)


def split_equation(
    saveable: Any, unknown: Sequence[bool], available: Sequence[bool], eqn: core.JaxprEqn
) -> tuple[Any, ...]:
    """For `checkpoint`, which computes everything again later."""
    count = len(eqn.outvars)
    residuals = [
        var for var, has in zip(eqn.invars, available) if not has and isinstance(var, core.Var)
    ]
    if not any(unknown):
        return eqn, eqn, [False] * count, [True] * count, residuals
    if (part := _known_part([not flag for flag in unknown], eqn.params)) is None:
        return None, eqn, [True] * count, [True] * count, residuals
    params, operands, results = part
    known = eqn.replace(
        invars=pick(eqn.invars, operands),
        outvars=pick(eqn.outvars, results),
        params=params,
        effects=params["flow"].effects,
    )
    return known, eqn, [not flag for flag in results], [True] * count, residuals


def drop_unread(read: Sequence[bool], eqn: core.JaxprEqn) -> tuple[list[bool], Any]:
    if not any(read) and not jaxprs.side_effects(eqn.effects):
        return [False] * len(eqn.invars), None
    flow, operands, results = prune.for_results(eqn.params["flow"], read)
    unread = frozenset(i for i, flag in enumerate(pick(read, results)) if not flag)
    lanes = dataclasses.replace(eqn.params["lanes"].only(operands, results), unread=unread)
    return operands, eqn.replace(
        invars=pick(eqn.invars, operands),
        outvars=pick(eqn.outvars, results),
        params=eqn.params | {"flow": flow, "lanes": lanes},
        effects=flow.effects,
    )


def _known_part(known: Sequence[bool], params: dict[str, Any]) -> tuple[Any, Any, Any] | None:
    if (part := prune.given_only(params["flow"], known)) is None:
        return None
    flow, operands, results = part
    lanes = params["lanes"].only(operands, results)
    return params | {"flow": flow, "lanes": lanes}, operands, results
