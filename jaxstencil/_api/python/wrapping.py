"""Warns where a narrow integer wraps, as in JAX, and numba would widen it.

A window is widened as it is read, but a table or a step's input is JAX's own array. A cast says
that narrow is meant.
"""

from __future__ import annotations

import contextlib
import contextvars
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxstencil._api.python.values import wraps
from jaxstencil._base import compat
from jaxstencil._ir import graph, movement
from jaxstencil._ir.graph import Step, Value

# These give the same bits whether an int is read as signed or not.
_MODULAR = movement.MAY_WRAP | {"and", "or", "xor"}
_wrapped_ints: contextvars.ContextVar[list[str]] = contextvars.ContextVar("wrapped ints")


def warn_of_wrapped_entries(kernel: core.ClosedJaxpr) -> None:
    for step in graph.steps_behind(graph.as_graph(kernel)[1]):
        if _may_wrap(step) and any(map(_is_entry, step.inputs)):
            return _warn("an argument or an entry of a table", step)


def warn_of_wrapped_samples(results: Sequence[Value]) -> None:
    """Only on their way to a wider type, since a checksum or a phase is meant to wrap."""
    for cast in graph.steps_behind(results):
        step = cast.inputs[0].step if cast.name == "convert_element_type" else None
        if not (step and _may_wrap(step) and any(x.label is not None for x in step.inputs)):
            continue
        wide, narrow = cast.avals[0].dtype, step.avals[0].dtype
        if jnp.issubdtype(wide, jnp.inexact) or wide.itemsize > narrow.itemsize:
            return _warn("an input of the step", step)


def warn_of_wrapped_starts(first: Any, last: Any) -> None:
    """A Python int in a loop's first state takes the type of whatever the loop puts there."""
    for start, end in zip(jax.tree.leaves(first), jax.tree.leaves(last)):
        if type(start) is int and start != 0 and wraps(start, dtype := jnp.result_type(end)):
            warnings.warn(
                f"The state starts from {start}, which wraps in the {dtype} that the loop gives "
                "it. Give it a wider type, as with `np.int32`, or a value that fits.",
                stacklevel=3,
            )


@contextlib.contextmanager
def warning_of_wrapped_ints() -> Iterator[list[str]]:
    """Warns at the end. Clear the list to forget a trace that is thrown away."""
    found: list[str] = []
    token = _wrapped_ints.set(found)
    try:
        yield found
    finally:
        _wrapped_ints.reset(token)
    if found:
        warnings.warn(found[0], stacklevel=3)


def note_wrapped_ints(callee: core.ClosedJaxpr, operands: Sequence[Any]) -> None:
    """For a call of a jitted function, as most of `jnp` is. Once inlined, the int is gone."""
    ints = {i: int(x) for i, x in enumerate(operands) if isinstance(x, int) and not 0 <= x < 128}
    if not ints:
        return
    for step in graph.steps_behind(graph.as_graph(callee)[1]):
        for cast in step.inputs:
            if not (cast.step and cast.step.name == "convert_element_type"):
                continue
            x, dtype = ints.get(cast.step.inputs[0].label), cast.aval.dtype
            if x is None or not wraps(x, dtype):
                continue
            if step.name not in _MODULAR or x.bit_length() > 8 * dtype.itemsize:
                _wrapped_ints.get([]).append(
                    f"The Python int {x} wraps to the {dtype} that it meets, where numba would "
                    "widen that. Give it a wider type, as with `np.int32` or `np.int64`."
                )


def _may_wrap(step: Step) -> bool:
    if step.name not in movement.MAY_WRAP or (aval := step.avals[0]).shape:
        return False
    return aval.dtype.kind in "iu" and aval.dtype.itemsize < 4


def _warn(operand: str, step: Step) -> None:
    text = (
        f"Arithmetic on {operand} wraps in {step.avals[0].dtype} here, where numba would widen it. "
        "Convert it with `int` or `astype`"
    )
    warnings.warn(compat.located(text, step.eqn), stacklevel=3)


def _is_entry(value: Value) -> bool:
    while value.step and (value.step.name in graph.LOOK_UPS or movement.is_move(value.step.name)):
        value = value.step.inputs[0]
    return value.step is None and bool(value.aval.shape or not value.is_concrete)
