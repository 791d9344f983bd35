"""Traces the user's step, and settles the shapes and dtypes of its state."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxstencil._api.masking import rewrite_graph
from jaxstencil._api.python import traced_either_way, with_snapshots
from jaxstencil._api.python.wrapping import warn_of_wrapped_samples
from jaxstencil._api.recurrences import lanes
from jaxstencil._base import compat
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Value

# Closed-over arrays up to this size are compiled in, so that a factor of 1 in a matrix is free.
_LARGEST_CONSTANT = 64


@dataclasses.dataclass(frozen=True)
class TracedStep:
    """Its inputs are numbered: the leaves of the state, `x` and `params`, then `closed_over`."""

    states: list[jax.ShapeDtypeStruct]
    updates: list[Value]
    outputs: list[Value]
    output_tree: Any
    closed_over: list[Any]


def trace_step(
    f: Callable[..., Any],
    init: Any,
    inputs: tuple[Any, Any],
    input_ranks: Sequence[int],
    readings: Iterable[Sequence[int]],
) -> TracedStep:
    """Trace `f` with the first of `readings`, the ranks of one lane's states, that it accepts.

    `inputs` are `xs` and `params`.
    """
    readings, leaves = list(readings), map(_item, jax.tree.leaves(inputs), input_ranks)
    items = jax.tree.unflatten(jax.tree.structure(inputs), leaves)
    trace = lambda wrap: _first(with_snapshots(wrap(f)), init, items, readings)
    step, is_python = traced_either_way(trace)
    if not is_python:
        warn_of_wrapped_samples([*step.updates, *step.outputs])
        return step
    body, count = rewrite_graph([*step.updates, *step.outputs]), len(step.updates)
    return dataclasses.replace(step, updates=body[:count], outputs=body[count:])


def _first(
    f: Callable[..., Any], init: Any, inputs: Any, readings: Iterable[Sequence[int]]
) -> TracedStep:
    leaves, tree = jax.tree.flatten(init)
    failures = []
    for ranks in readings:
        states = list(map(_item, leaves, ranks))
        try:
            return _settle(f, tree, states, inputs)
        except (TypeError, ValueError, IndexError) as error:
            failures.append((jax.tree.unflatten(tree, [state.shape for state in states]), error))
    (shapes, failure), others = failures[-1], failures[:-1]
    if others:
        failure.add_note(
            f"f was given a state of shape {shapes}. Set state_ndim to choose another."
        )
    for shapes, other in others[:3]:
        reason = str(other).partition("\n")[0]
        failure.add_note(f"It also failed on a state of shape {shapes}: {reason}")
    raise failure


def _item(array: Any, rank: int) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(array)
    return jax.ShapeDtypeStruct(
        aval.shape[aval.ndim - rank :], aval.dtype, weak_type=aval.weak_type
    )


def _settle(f: Callable[..., Any], tree: Any, states: list[Any], inputs: Any) -> TracedStep:
    """Promote the state until a step leaves its dtypes alone.

    The last trace has no weak types, so it is the one that the next chunk gets from its state.
    """

    def step(states: list[Any], inputs: Any) -> tuple[list[Any], Any]:
        x, params = inputs
        updates, y = _checked(f(tree.unflatten(states), x, *params), tree, states)
        return list(map(_promoted, updates, states)), y

    while True:
        with compat.ignoring_varying_axes():
            jaxpr, (_, y) = compat.make_jaxpr(step, states, inputs, return_shape=True)
        promoted = [
            jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type and old.weak_type)
            for aval, old in zip(jaxpr.out_avals, states)
        ]
        if [x.dtype for x in promoted] != [x.dtype for x in states]:
            states = promoted
        elif any(x.weak_type for x in states):
            states = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in states]
        else:
            break
    if jaxpr.effects:
        raise TypeError(
            f"f must be pure, but has the effects {set(jaxpr.effects)}. Return what you want to "
            "see as part of y, or use lax.scan."
        )
    body, closed_over = _as_graph(jaxpr)
    count = len(states)
    return TracedStep(states, body[:count], body[count:], jax.tree.structure(y), closed_over)


def _checked(result: Any, tree: Any, states: Sequence[Any]) -> tuple[list[Any], Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"f must return a pair (state, y), got {jax.tree.structure(result)}. Return "
            "(state, None) if only the final state is wanted."
        )
    if jax.tree.structure(result[0]) != tree:
        raise TypeError(
            f"f must return a state with the structure of init, {tree}; got "
            f"{jax.tree.structure(result[0])}. Note that a list of numbers counts as one array."
        )
    updates = lanes.leaves("state", result[0])
    for update, state in zip(updates, states):
        if jnp.shape(update.array) != state.shape:
            raise TypeError(
                f"f was given {update.name} of shape {state.shape}, and returned one of shape "
                f"{jnp.shape(update.array)}. Give init the shape that f returns, and pass values "
                "that differ between lanes in params."
            )
    return [update.array for update in updates], result[1]


def _promoted(update: Any, state: Any) -> Any:
    if jax.typeof(update).dtype == state.dtype:
        return update
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(update, state)
    # A weak value stays weak, so that it can still take the dtype of another part of the state.
    return update if jax.typeof(update).dtype == dtype else lax.convert_element_type(update, dtype)


def _as_graph(jaxpr: Any) -> tuple[list[Value], list[Any]]:
    """The results of a step, and the closed-over values that have become further inputs."""
    inputs, results = graph.as_graph(jaxpr)
    closed_over: list[Any] = []

    def hoisted(value: Value) -> Value:
        is_data = not isinstance(value.constant, jax.core.Tracer)
        if is_data and value.aval.size <= _LARGEST_CONSTANT:
            return value
        closed_over.append(value.constant)
        return Value(value.aval, label=len(inputs) + len(closed_over) - 1)

    return graph.with_constants(results, hoisted), closed_over
