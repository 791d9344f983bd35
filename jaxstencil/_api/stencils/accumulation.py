"""Recognises a `fori_loop` or a `scan` that only counts and accumulates, so that its trips can be
taken all at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from jaxstencil._api.stencils.repeats import ASSOCIATIVE
from jaxstencil._base import compat
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Step, Value

# For each value that a loop carries: what a trip adds to it, or the operation that accumulates it.
Roles = list[int | str]


def roles_of(eqn: core.JaxprEqn) -> Roles | None:
    """None if any trip needs more of those before it than their number."""
    consts, count = compat.scan_counts(eqn)
    inputs, outputs = graph.as_graph(eqn.params["jaxpr"])
    carried = inputs[consts : consts + count]
    steps = [_increment(old, new) for old, new in zip(carried, outputs)]
    totals = {value.label for value, step in zip(carried, steps) if step is None}
    late = graph.depending_on(outputs, totals.__contains__)
    roles: list[Any] = [
        _operation(old, new, late) if step is None else step
        for old, new, step in zip(carried, outputs, steps)
    ]
    return None if None in roles or late.intersection(outputs[count:]) else roles


def trips(eqn: core.JaxprEqn) -> int:
    """Of the loop and those nested in it."""
    inner = [trips(x) for jaxpr in core.jaxprs_in_params(eqn.params) for x in jaxpr.eqns]
    return max([1, *inner]) * (eqn.params["length"] if eqn.primitive is lax.scan_p else 1)


def identity(operation: str, aval: Any) -> np.ndarray:
    dtype = aval.dtype
    if operation in ("max", "min") and dtype.kind != "b":
        ends = (
            (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if dtype.kind in "iu"
            else (-math.inf, math.inf)
        )
        return np.full(aval.shape, ends[operation == "min"], dtype)
    zeros = np.zeros(aval.shape, dtype)
    return ~zeros if operation in ("and", "min") else zeros


def _increment(old: Value, new: Value) -> int | None:
    if not (new.step and new.step.name == "add" and old.aval.dtype.kind == "i"):
        return None
    first, second = new.step.inputs
    is_counter = first is old and second.is_concrete and not second.aval.shape
    return int(second.constant) if is_counter else None


def _operation(old: Value, new: Value, late: set[Value]) -> str | None:
    """The one by which `new` is made of `old` and of terms that are not `late`."""
    found = set()
    while new is not old:
        if new.step is None:
            return None
        operation, waiting = _link(new.step, new.index, late)
        if len(waiting) != 1 or waiting[0].aval.shape != new.aval.shape:
            return None
        found.add(operation)
        new = waiting[0]
    found.discard("convert_element_type")
    operation = found.pop() if len(found) == 1 else None
    return operation if operation in ASSOCIATIVE else None


def _link(step: Step, index: int, late: set[Value]) -> tuple[Any, Sequence[Value]]:
    waiting = [value for value in step.inputs if value in late]
    if step.name != "scan":
        return step.name, [x for x in waiting if x.aval.dtype == step.avals[0].dtype] if len(
            waiting
        ) == 1 else []
    (consts, count), roles = compat.scan_counts(step.eqn), roles_of(step.eqn)
    if roles is None or index >= count:
        return None, []
    totals = {x for x, role in zip(step.inputs[consts:], roles) if isinstance(role, str)}
    others = [*step.inputs[:consts], *step.inputs[consts + count :]]
    is_apart = totals.issuperset(waiting) and late.isdisjoint(others)
    return roles[index], [step.inputs[consts + index]] * is_apart
