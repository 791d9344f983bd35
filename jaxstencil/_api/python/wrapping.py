"""Warns where a narrow integer wraps, as in JAX, and numba would widen it.

A window is widened as it is read, but a table or a step's input is JAX's own array. A cast says
that narrow is meant.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxstencil._base import compat
from jaxstencil._ir import graph, movement
from jaxstencil._ir.graph import Step, Value


def warn_of_wrapped_entries(kernel: core.ClosedJaxpr) -> None:
    for step in graph.steps_behind(graph.as_graph(kernel)[1]):
        if _may_wrap(step) and any(map(_is_entry, step.inputs)):
            return _warn("an entry of a table", step)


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
        if type(start) is not int or 0 <= start < 128:
            continue
        dtype = jnp.result_type(end)
        if dtype.kind in "iu" and not np.iinfo(dtype).min <= start <= np.iinfo(dtype).max:
            warnings.warn(
                f"The state starts from {start}, which wraps in the {dtype} that the loop gives "
                "it. Give it a wider type, as with `np.int32`, or a value that fits.",
                stacklevel=3,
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
    return value.step is None and bool(value.aval.shape)
