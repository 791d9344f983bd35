"""Elementwise operations, and those along a short axis of channels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.lift.lifter import MOST_CHANNELS, Lifter, number_of, register
from jaxstencil._compiler.scalar.array_ops import combine
from jaxstencil._compiler.scalar.arrays import from_list
from jaxstencil._ir import movement, tables
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.index import Index, Indices
from jaxstencil._ir.program import Node

REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    **{f"reduce_{op}": op for op in ("max", "min", "and", "or")},
}
_MOST_PRODUCTS = 256


def _changes_width(step: Step, **_: Any) -> str | None:
    is_alike = step.avals[0].shape == step.inputs[0].aval.shape
    return None if is_alike else "it is a bitcast between types of different sizes"


@register(" ".join(movement.ELEMENTWISE - movement.UNCHANGED))
@register("clz fmuladd le_to lt_to nextafter polynomial population_count threefry2x32")
@register("bitcast_convert_type", _changes_width)
def _elementwise(s: Lifter, value: Value, at: Indices, *xs: Value, **params: Any) -> Node:
    step = value.step
    assert step is not None
    if any(x.aval.ndim not in (0, len(at)) for x in xs) or len({a.shape for a in step.avals}) > 1:
        raise Unsupported(f"`{step.eqn.primitive.name}` is not elementwise here")
    slots = [s.program.input(k, x.aval.dtype) for k, x in enumerate(xs)]
    is_builtin = step.name in movement.ELEMENTWISE
    key = step if not is_builtin else (step.name, *slots, value.aval.dtype, *params.items())
    if key not in s.templates:
        scalar = lambda aval: jax.core.ShapedArray((), aval.dtype)
        leaves = tuple(Value(scalar(x.aval), label=slot) for x, slot in zip(xs, slots))
        eqn = step.eqn.replace(outvars=[type(v)(scalar(v.aval)) for v in step.eqn.outvars])
        results = Step(eqn, leaves).new_results()
        s.templates[key] = s.scalarizer.graph(results, lambda leaf: from_list([leaf.label], ()))
    operands = {slot: s.read(x, at) for slot, x in zip(slots, xs)}
    return s.program.substitute([s.templates[key][value.index].item()], operands)[0]


@register("iota")
def _iota(s: Lifter, value: Value, at: Indices, *, dimension: int, **_: Any) -> Node:
    return s.program.convert(s.position(at[dimension]), value.aval.dtype)


def _too_many_counts(step: Step, **_: Any) -> str | None:
    return "it draws more than 2**32 random numbers" if step.avals[0].size > 2**32 else None


@register("iota_2x32_shape", _too_many_counts)
def _counts(s: Lifter, value: Value, at: Indices, **_: Any) -> Node:
    """The high word of each element's flat index, or the low one."""
    p, shape, total = s.program, value.aval.shape, s.zero(value)
    for axis, index in enumerate(at if value.index else ()):
        stride = p.constant(math.prod(shape[axis + 1 :]), np.uint32)
        total = p.apply(
            "add", total, p.apply("mul", p.convert(s.position(index), np.uint32), stride)
        )
    return total


def axes_worked_along(step: Step) -> tuple[int, ...]:
    params = step.eqn.params
    return tuple(params.get("axes", [params.get("axis", params.get("dimension"))]))


def _too_long(step: Step, **_: Any) -> str | None:
    count = math.prod(step.inputs[0].aval.shape[axis] for axis in axes_worked_along(step))
    return f"`{step.name}` runs along {count} values" if count > MOST_CHANNELS else None


@register(" ".join(REDUCTIONS))
@register("argmax argmin cummax cummin cumprod cumsum sort", _too_long)
def _along_channels(s: Lifter, value: Value, at: Indices, *xs: Value, **params: Any) -> Node:
    step = value.step
    assert step is not None
    if reason := _too_long(step):
        raise Unsupported(reason)
    axes, shape = axes_worked_along(step), xs[0].aval.shape
    keeps_rank = len(at) == len(shape)
    others = iter(index for k, index in enumerate(at) if not (keeps_rank and k in axes))
    lines = [
        list(map(Index.fixed, range(size))) if axis in axes else [next(others)]
        for axis, size in enumerate(shape)
    ]
    box = list(map(len, lines))
    arrays = [from_list([s.read(x, i) for i in itertools.product(*lines)], box) for x in xs]
    results = tables.UNROLLED[step.name](s.scalarizer, step, *arrays, **params)
    result = results[value.index] if isinstance(results, list) else results
    name = f"`{step.name}`"
    return result[
        tuple(number_of(i, name) if keeps_rank and k in axes else 0 for k, i in enumerate(at))
    ]


def products(step: Step) -> int:
    """How many a `dot_general` has for each cell, if its larger operand is the grid's."""
    shapes, (summed, batch) = (
        [x.aval.shape for x in step.inputs],
        step.eqn.params["dimension_numbers"],
    )
    free = [
        math.prod(size for axis, size in enumerate(shape) if axis not in (*over, *shared))
        for shape, over, shared in zip(shapes, summed, batch)
    ]
    terms = math.prod(shapes[0][axis] for axis in summed[0])
    return terms * min(free) if terms > 1 else terms


def _too_many_products(step: Step, *, dimension_numbers: Any, **_: Any) -> str | None:
    terms = math.prod(step.inputs[0].aval.shape[axis] for axis in dimension_numbers[0][0])
    is_large = terms > MOST_CHANNELS or products(step) > _MOST_PRODUCTS
    return "it is a product of large matrices or long vectors" if is_large else None


@register("dot_general", _too_many_products)
def _dot(s: Lifter, value: Value, at: Indices, *xs: Value, **params: Any) -> Node:
    (summed, batch), dtype = params["dimension_numbers"], value.aval.dtype
    free = iter(at[len(batch[0]) :])
    places = [
        dict(zip(shared, at))
        | {a: next(free) for a in range(x.aval.ndim) if a not in (*over, *shared)}
        for x, over, shared in zip(xs, summed, batch)
    ]

    def factor(side: int, term: tuple[int, ...]) -> Node:
        place = places[side] | dict(zip(summed[side], map(Index.fixed, term)))
        return s.program.convert(s.read(xs[side], [place[a] for a in sorted(place)]), dtype)

    terms = np.ndindex(*(xs[0].aval.shape[axis] for axis in summed[0]))
    products = [combine(s.program, "mul", [factor(0, t), factor(1, t)], dtype) for t in terms]
    return combine(s.program, "add", products, dtype)


def reduced(op: str, array: Any, axes: Sequence[int]) -> Any:
    """JAX's own reduction by one of the operations in `REDUCTIONS`."""
    (name,) = (name for name, each in REDUCTIONS.items() if each == op)
    return getattr(jax.lax, name)(array, tuple(axes))
