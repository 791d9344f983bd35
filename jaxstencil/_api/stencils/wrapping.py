"""Warns where a kernel that JAX can trace does narrow arithmetic, which numba would widen.

A window is widened as it is read, but a table is JAX's own array. A cast says that narrow is meant.
"""

from __future__ import annotations

import warnings

from jax.extend import core

from jaxstencil._base import compat
from jaxstencil._ir import graph, movement
from jaxstencil._ir.graph import Value

_MAY_WRAP = movement.names("add integer_pow mul neg square sub")


def warn_of_wrapping(kernel: core.ClosedJaxpr) -> None:
    for step in graph.steps_behind(graph.as_graph(kernel)[1]):
        if step.name not in _MAY_WRAP or (aval := step.avals[0]).shape:
            continue
        if aval.dtype.kind in "iu" and aval.dtype.itemsize < 4 and any(map(_is_entry, step.inputs)):
            text = (
                f"Arithmetic on an entry of a table wraps in {aval.dtype} here, where numba would "
                "widen it. Convert the entry with `int` or `astype`"
            )
            warnings.warn(compat.located(text, step.eqn), stacklevel=2)
            return


def _is_entry(value: Value) -> bool:
    while value.step and (value.step.name in graph.LOOK_UPS or movement.is_move(value.step.name)):
        value = value.step.inputs[0]
    return value.step is None and bool(value.aval.shape)
