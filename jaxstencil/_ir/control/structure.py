"""A key that is equal for jaxprs that compute the same thing, since equal traces are not equal."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxstencil._base import compat
from jaxstencil._ir.control.flow import Flow
from jaxstencil._ir.jaxprs import Jaxpr, equations, inner_jaxprs, per_jaxpr

# Only running a jaxpr is keyed by its structure, and only a `masked_tangent` runs custom rules.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call")


class Structure:
    """Computes its hash once, because nested keys would be hashed again at every level."""

    def __init__(self, *parts: Any):
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Structure) and self._parts == other._parts)


def of_flow(flow: Flow) -> Structure:
    options = [getattr(flow, field.name) for field in dataclasses.fields(flow)[1:]]
    return Structure(type(flow), *options, *map(_of_jaxpr, flow.jaxprs))


def holds_arrays(flow: Flow) -> bool:
    """A jitted function keeps the arrays that it closes over. No cache may keep those alive."""
    inner = (j for eqn in equations(flow.jaxprs) for j in inner_jaxprs(eqn.params))
    return any(
        isinstance(value, jax.Array) and (value.ndim or not _is_plain(value))
        for jaxpr in [*flow.jaxprs, *inner]
        for value in jaxpr.consts
    )


@per_jaxpr
def _of_jaxpr(jaxpr: Jaxpr) -> Structure:
    inputs = [*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars]
    numbers = {var: i for i, var in enumerate(inputs)}
    name = lambda x: (x.aval, _constant(x.val)) if isinstance(x, core.Literal) else numbers[x]
    parts: list[Any] = [tuple(var.aval for var in inputs), tuple(map(_constant, jaxpr.consts))]
    for eqn in jaxpr.jaxpr.eqns:
        names = ["call_jaxpr"] if eqn.primitive.name in _WITH_RULES else eqn.params
        params = tuple((key, _parameter(eqn.params[key])) for key in names)
        if eqn.primitive.name == "masked_tangent":
            params += (eqn.params["flow"],)
        parts.append((eqn.primitive, params, tuple(map(name, eqn.invars))))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
    return Structure(*parts, tuple(map(name, jaxpr.jaxpr.outvars)))


def _parameter(value: Any) -> Any:
    if isinstance(value, (core.Jaxpr, Jaxpr)):
        return _of_jaxpr(compat.closed(value))
    if isinstance(value, Flow):
        return of_flow(value)
    if isinstance(value, (tuple, list)):
        return tuple(map(_parameter, value))
    try:
        hash(value)
    except TypeError:
        return object()
    return value


def _constant(value: Any) -> Any:
    if isinstance(value, jax.Array) and (value.ndim or not _is_plain(value)):
        return object()
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


def _is_plain(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and isinstance(value.dtype, np.dtype)
