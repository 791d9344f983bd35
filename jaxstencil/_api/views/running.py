"""Finds sums and extremes of whole windows, which take constant time per cell by rolling."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxstencil._ir import graph, movement
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.kernel import Span, Tap
from jaxstencil._ir.statistics import Extreme, Total
from jaxstencil.primitives.batch_axes import whole_along
from jaxstencil.primitives.rolling import rolling_p

SUMS = ("reduce_sum",)
EXTREMES = ("reduce_max", "reduce_min")
# Unless each element is in this many windows, reading them all is quicker.
_LEAST_OVERLAP = 32


def rolled(
    body: Sequence[Value], shape: Sequence[int], arrays: Sequence[Any], names: Collection[str]
) -> tuple[list[Value], list[Any]]:
    """The same body, reading the reductions that have these names from further arrays."""
    arrays, replaced = list(arrays), {}
    for value in graph.ancestors(body):
        if value.step is None or value.step.name not in names or value.aval.shape:
            continue
        if spans := _rollable_spans(value.step.inputs[0], arrays):
            point = Tap(tuple(Span(span.axis, stride=span.stride) for span in spans), len(arrays))
            replaced[value] = Value(value.aval, label=point)
            arrays.append(_roll(value.step, spans, shape, arrays))
    same = lambda value: value
    return graph.evaluate(body, same, known=replaced, constant=same, apply=graph.copy_step), arrays


def _rollable_spans(terms: Value, arrays: Sequence[Any]) -> tuple[Span, ...] | None:
    """The window, if each of the terms is the same function of its own element."""
    found = set()
    for value in graph.ancestors([terms]):
        if value.label is not None and value.label.spans:
            spans = value.label.spans
            if (
                arrays[value.label.operand].ndim > len(spans)
                or value.aval.shape != terms.aval.shape
            ):
                return None
            found.add(spans)
        elif value.aval.shape and not (value.step and _treats_elements_alike(value.step)):
            return None
    if len(found) != 1 or terms.aval.dtype not in (np.float32, np.float64):
        return None
    (spans,) = found
    has_gaps = any(span.spacing != 1 or span.stride > (span.size or 1) for span in spans)
    overlap = math.prod((span.size or 1) / span.stride for span in spans)
    # A scalar that comes from the window, such as its mean, differs from cell to cell.
    scalars = [value for value in graph.ancestors([terms]) if not value.aval.shape]
    varies = any(value.label.spans for value in graph.inputs_of(scalars))
    return None if has_gaps or varies or overlap < _LEAST_OVERLAP else spans


def _treats_elements_alike(step: Step) -> bool:
    is_filled = step.name == "broadcast_in_dim" and not step.inputs[0].aval.shape
    return is_filled or step.name in movement.ELEMENTWISE or step.name == "pvary"


def _roll(step: Step, spans: Sequence[Span], shape: Sequence[int], arrays: Sequence[Any]) -> Any:
    """The reduction of the window that starts at each element. Those cut short are never read."""
    starts, ends = zip(*(span.touched(shape) for span in spans))
    limits = [end + 1 for end in ends]
    sliding = [k for k, span in enumerate(spans) if span != Span(span.axis)]

    def leaf(value: Value) -> Any:
        array = arrays[value.label.operand]
        return lax.slice(whole_along(array, sliding), starts, limits) if array.ndim else array

    def apply(step: Step, arguments: Sequence[Any]) -> Sequence[Any]:
        if not step.avals[0].shape:
            return graph.bind_step(step, arguments)
        if step.name == "broadcast_in_dim":
            return arguments
        like = next((x for x in arguments if np.ndim(x)), None)
        if step.name == "select_n" and like is not None:
            arguments = [x if np.ndim(x) else _filled(like, x) for x in arguments]
        return graph.bind_step(step, arguments)

    (result,) = graph.evaluate(step.inputs, leaf, apply=apply)
    for axis, span in enumerate(spans):
        if (size := span.size or 1) > 1:
            # With a `min_count` of the whole window, a NaN spreads as it does in `jnp.max`.
            statistic = Total() if step.name in SUMS else Extreme(size, step.name == "reduce_max")
            window = {"axis": axis, "before": 0, "after": size - 1}
            result = rolling_p.bind(result, statistic=statistic, backend="auto", **window)
    return result


def _filled(like: Any, scalar: Any) -> Any:
    return lax.broadcast(scalar, like.shape, out_sharding=jax.typeof(like).sharding)
