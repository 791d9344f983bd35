"""Adds a cotangent that is zero at all but a few places, by writing just those places.

JAX transposes `line[i]` to an array of zeros with one value set, and adds all of that to another.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxstencil._ir import graph
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.recurrence import MOST_IN_REGISTERS


def with_sparse_sums(outputs: Sequence[Value]) -> list[Value]:
    def traced(request: graph.Request) -> list[Any]:
        known: dict[Value, Any] = {}

        def added(total: Any, value: Value) -> Any:
            if _is_zero(value):
                return total
            step = value.step
            assert step is not None
            if step.name == "add_any":
                return added(added(total, step.inputs[0]), step.inputs[1])
            first, *others = (known[x] for x in step.inputs)
            if step.name == "scatter-add":
                return graph.bind_step(step, [added(total, step.inputs[0]), *others])[0]
            block, starts = (first, _lows(step)) if step.name == "pad" else (others[0], others[1:])
            held = lax.dynamic_slice(total, starts, block.shape, allow_negative_indices=False)
            return lax.dynamic_update_slice(
                total, held + block, starts, allow_negative_indices=False
            )

        def apply(step: Step, arguments: Sequence[Any]) -> Sequence[Any]:
            if _is_large_sum(step):
                for k in 1, 0:
                    if _is_sparse(step.inputs[k]):
                        return [added(arguments[1 - k], step.inputs[k])]
            return graph.bind_step(step, arguments)

        return graph.evaluate(outputs, lambda x: request(x.label, x.aval), known=known, apply=apply)

    return (
        graph.trace(traced) if any(map(_is_large_sum, graph.steps_behind(outputs))) else [*outputs]
    )


def _is_large_sum(step: Step) -> bool:
    return step.name == "add_any" and step.avals[0].size > MOST_IN_REGISTERS


def _is_sparse(value: Value) -> bool:
    if (step := value.step) is None or _is_zero(value):
        return _is_zero(value)
    if step.name == "dynamic_update_slice":
        return _is_zero(step.inputs[0])
    if step.name == "pad":
        block, fill = step.inputs
        is_block = all(min(x[:2]) >= 0 and not x[2] for x in step.eqn.params["padding_config"])
        return is_block and _is_zero(fill) and 2 * block.aval.size <= value.aval.size
    terms = {"add_any": step.inputs, "scatter-add": step.inputs[:1]}.get(step.name)
    return terms is not None and all(map(_is_sparse, terms))


def _lows(pad: Step) -> list[int]:
    return [low for low, _, _ in pad.eqn.params["padding_config"]]


def _is_zero(value: Value) -> bool:
    if value.step is not None:
        return value.step.name == "broadcast_in_dim" and _is_zero(value.step.inputs[0])
    return value.is_concrete and not np.any(value.constant)
