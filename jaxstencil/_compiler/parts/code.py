"""Kernels, recurrences, masked loops and whole programs, with their values taken apart."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxstencil._base import compat, meshes
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.parts import operations, types
from jaxstencil._compiler.parts.types import Parts, flat, grouped, has_parts
from jaxstencil._ir import graph, jaxprs
from jaxstencil._ir.control.flow import Flow
from jaxstencil._ir.control.lanes import Lanes
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.jaxprs import Jaxpr
from jaxstencil._ir.kernel import Kernel
from jaxstencil._ir.kernel_view import KernelView, kernel_of
from jaxstencil._ir.recurrence import Recurrence

# Tells the steps that are to be taken apart, where XLA can run the others. None means every step.
Wanted = Callable[[Step], bool] | None


def is_needed(outputs: Iterable[Value]) -> bool:
    return any(has_parts(x.aval) or _holds_parts(x.step) for x in graph.ancestors(outputs))


def _holds_parts(step: Step | None) -> bool:
    if (kernel := kernel_of(step)) is not None:
        return is_needed(kernel.body)
    inner = jaxprs.inner_jaxprs(step.eqn.params) if step else ()
    return any(has_parts(x.aval) for eqn in jaxprs.equations(inner) for x in eqn.outvars)


def has_rule(step: Step) -> bool:
    """Whether work on a grid would be left, if this step were taken apart."""
    return bool(kernel_of(step) or operations.rule_for(step) or operations.in_other_terms(step))


def of_kernel(kernel: Kernel) -> Kernel:
    """On stored arrays, and giving those."""
    body = _on_stored(kernel.body, list(map(bool, kernel.summed_axes)))
    return dataclasses.replace(kernel, body=tuple(body))


def of_recurrence(recurrence: Recurrence) -> Recurrence:
    """On stored arrays, and giving those."""
    body = _on_stored(recurrence.body, [False] * len(recurrence.body))
    updates, outputs = map(tuple, jaxprs.split(body, len(recurrence.updates)))
    return dataclasses.replace(recurrence, updates=updates, outputs=outputs)


def of_flow(flow: Flow, lanes: Lanes, operands: Sequence[Any]) -> tuple[Flow, Lanes]:
    """On the parts of these operands, and giving parts."""
    numbers = types.repeated(range(len(flow.results)), flow.results)
    among = lambda chosen: frozenset(k for k, number in enumerate(numbers) if number in chosen)
    return flow.map_jaxprs(of_jaxpr), Lanes(
        lanes.axes,
        tuple(types.repeated(lanes.operands, operands)),
        tuple(types.repeated(lanes.results, flow.results)),
        among(lanes.unread),
        among(lanes.pooled),
    )


def of_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    return of_program(*graph.as_graph(jaxpr), None)


def of_program(inputs: Sequence[Value], outputs: Sequence[Value], wanted: Wanted) -> Jaxpr:
    """On parts, and giving parts."""
    avals = [meshes.unvarying(value.aval) for value in inputs]

    def run(arrays: list[Any]) -> list[Any]:
        given = dict(zip(inputs, grouped(arrays, avals)))
        return flat(_typed(_evaluate(outputs, given.__getitem__, wanted), outputs))

    return jaxprs.trace(run, types.avals_of_parts(avals))


def of_stored_program(inputs: Sequence[Value], outputs: Sequence[Value], wanted: Wanted) -> Jaxpr:
    """On stored arrays, and giving those."""

    def run(arrays: list[Any]) -> list[Any]:
        given = {value: types.loaded(x, value.aval.dtype) for value, x in zip(inputs, arrays)}
        results = _typed(_evaluate(outputs, given.__getitem__, wanted), outputs)
        return [types.stored(parts, value.aval.dtype) for parts, value in zip(results, outputs)]

    return jaxprs.trace(run, [types.stored_aval(meshes.unvarying(x.aval)) for x in inputs])


def _on_stored(body: Sequence[Value], is_summed: Sequence[bool]) -> list[Value]:
    def run(request: graph.Request) -> list[Any]:
        leaf = lambda x: types.loaded(request(x.label, types.stored_aval(x.aval)), x.aval.dtype)
        results = _typed(_evaluate(body, leaf, None), body)
        return [
            parts[0] if summed and len(parts) == 1 else types.stored(parts, value.aval.dtype)
            for parts, value, summed in zip(results, body, is_summed)
        ]

    return graph.trace(run)


def _typed(results: Sequence[Parts], values: Sequence[Value]) -> list[Parts]:
    """A literal has no type of its own."""
    dtypes = (types.dtypes_of_parts(value.aval.dtype) for value in values)
    return [tuple(map(jnp.asarray, parts, each)) for parts, each in zip(results, dtypes)]


def _evaluate(
    outputs: Sequence[Value], leaf: Callable[[Value], Parts], wanted: Wanted
) -> list[Any]:
    constant = lambda value: types.split(value.constant, value.aval.dtype)
    with jax.numpy_dtype_promotion("standard"), compat.ignoring_varying_axes():
        return graph.evaluate(
            outputs, leaf, constant=constant, apply=functools.partial(_apply, wanted)
        )


def _apply(wanted: Wanted, step: Step, operands: Sequence[Parts]) -> Sequence[Parts]:
    dtypes = [value.aval.dtype for value in step.inputs]
    has_any = any(map(has_parts, [*step.avals, *(value.aval for value in step.inputs)]))
    if not (has_any or _holds_parts(step)) or (wanted and not wanted(step)):
        results = graph.bind_step(step, list(map(types.joined, operands, dtypes)))
        return [types.split(x, aval.dtype) for x, aval in zip(results, step.avals)]
    with compat.at_line_of(step.eqn):
        if (kernel := kernel_of(step)) is not None:
            params = {**step.eqn.params, "kernel": KernelView(of_kernel(kernel))}
            results = step.eqn.primitive.bind(*map(types.stored, operands, dtypes), **params)
            return [types.loaded(x, aval.dtype) for x, aval in zip(results, step.avals)]
        if (rule := operations.rule_for(step)) is not None:
            return rule(step, operands)
        if step.name in _CONTROL_FLOW:
            return grouped(_CONTROL_FLOW[step.name](step, operands), step.avals)
        if (fun := operations.in_other_terms(step) or compat.expansion(step.eqn)) is None:
            dtype = next(x for x in operations.dtypes_of(step) if x != "f4" or not has_any)
            raise Unsupported(f"it has no rule for `{step.eqn.primitive.name}` on {dtype}")
        jaxpr = compat.make_jaxpr(fun, *(meshes.unvarying(x.aval) for x in step.inputs))
    return _evaluate(graph.as_graph(jaxpr)[1], lambda leaf: operands[leaf.label], wanted)


def _cond(step: Step, operands: Sequence[Parts]) -> Sequence[Any]:
    branches = tuple(map(of_jaxpr, step.eqn.params["branches"]))
    return step.eqn.primitive.bind(*flat(operands), **step.eqn.params | {"branches": branches})


def _while(step: Step, operands: Sequence[Parts]) -> Sequence[Any]:
    params = step.eqn.params
    groups = jaxprs.split(operands, params["cond_nconsts"], params["body_nconsts"])
    of_test, of_body, state = map(flat, groups)
    test, body = of_jaxpr(params["cond_jaxpr"]), of_jaxpr(params["body_jaxpr"])
    if test.out_avals[0].shape:
        raise Unsupported("it has a while loop under vmap")
    return lax.while_loop(
        lambda xs: jaxprs.call(test, *of_test, *xs)[0],
        lambda xs: jaxprs.call(body, *of_body, *xs),
        state,
    )


def _scan(step: Step, operands: Sequence[Parts]) -> Sequence[Any]:
    params, body = step.eqn.params, of_jaxpr(step.eqn.params["jaxpr"])
    consts, carry, xs = map(flat, jaxprs.split(operands, *compat.scan_counts(step.eqn)))
    trip: Any = lambda carry, x: tuple(
        jaxprs.split(jaxprs.call(body, *consts, *carry, *x), len(carry))
    )
    carry, ys = lax.scan(trip, carry, xs, params["length"], reverse=params["reverse"])
    return [*carry, *ys]


def _masked(step: Step, operands: Sequence[Parts]) -> Sequence[Any]:
    params = step.eqn.params
    flow, lanes = of_flow(params["flow"], params["lanes"], [value.aval for value in step.inputs])
    return step.eqn.primitive.bind(*flat(operands), **params | {"flow": flow, "lanes": lanes})


_CONTROL_FLOW: dict[str, Callable[[Step, Sequence[Parts]], Sequence[Any]]] = {
    "cond": _cond,
    "masked_switch": _masked,
    "masked_while": _masked,
    "scan": _scan,
    "while": _while,
}
