"""Operations on a small window round each cell: convolutions, pooling and stencils."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.lift.lifter import (
    InMemory,
    Lifter,
    Run,
    as_it_is,
    number_of,
    register,
    replaced,
    runs,
)
from jaxstencil._compiler.lift.moves import padded
from jaxstencil._compiler.scalar.array_ops import combine
from jaxstencil._compiler.scalar.shared import MOST_UNROLLED
from jaxstencil._compiler.scalar.stencil import opened, points_of, unrolled
from jaxstencil._compiler.windows.recognise import Recogniser
from jaxstencil._ir import graph
from jaxstencil._ir.extension import mapped
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.index import Index, Indices
from jaxstencil._ir.kernel import Kernel, Point, Position, Tap, box_shape
from jaxstencil._ir.kernel_view import kernel_of
from jaxstencil._ir.program import Node, in_order

_MOST_TAPS = 256
# A reduction of more values than this gains more from its own algorithm than from being fused.
MOST_REDUCED = 49
# Between more features than this, XLA's convolution is a product of matrices, and is faster.
_MOST_FEATURE_PAIRS = 16
_LARGEST_REDUCTIONS: weakref.WeakKeyDictionary[Kernel, int] = weakref.WeakKeyDictionary()


def taps(step: Step) -> int:
    """How many elements one element of the result reads."""
    params = step.eqn.params
    if (kernel := kernel_of(step)) is not None:
        return sum(math.prod(box_shape(tap)) for each in kernel.taps for tap in each if tap.spans)
    if step.name != "conv_general_dilated":
        return math.prod(params.get("window_dimensions", ()))
    shape = step.inputs[1].aval.shape
    return math.prod(shape[axis] for axis in params["dimension_numbers"].rhs_spec[1:])


def _too_wide(step: Step, **_: Any) -> str | None:
    count = taps(step)
    return f"its window has {count} values, and the limit is {_MOST_TAPS}" * (count > _MOST_TAPS)


def _convolution_limit(step: Step, **params: Any) -> str | None:
    shape, spec = step.inputs[1].aval.shape, params["dimension_numbers"].rhs_spec
    pairs = shape[spec[0]] // params["feature_group_count"] * shape[spec[1]]
    if params["batch_group_count"] > 1 or pairs > _MOST_FEATURE_PAIRS:
        return "it is a convolution between many features"
    return _too_wide(step)


@register("conv_general_dilated", _convolution_limit)
def _convolution(s: Lifter, value: Value, at: Indices, x: Value, w: Value, **params: Any) -> Node:
    x_spec, w_spec, out_spec = params["dimension_numbers"]
    p, dtype, shape = s.program, value.aval.dtype, [w.aval.shape[axis] for axis in w_spec]
    batch, feature, *cell = (at[axis] for axis in out_spec)
    per_group = shape[0] // params["feature_group_count"]
    group = feature.over(per_group) if per_group < shape[0] else Index.fixed(0)
    gaps = [(*ends, step - 1) for ends, step in zip(params["padding"], params["lhs_dilation"])]
    in_order_of = lambda items, spec: [items[k] for k in np.argsort(spec)]
    config = in_order_of([(0, 0, 0), (0, 0, 0), *gaps], x_spec)
    products = []
    for inner, *tap in np.ndindex(*shape[1:]):
        steps = zip(cell, params["window_strides"], tap, params["rhs_dilation"])
        place = [batch, group.times(shape[1]).plus(inner)]
        place += [index.times(stride).plus(k * spacing) for index, stride, k, spacing in steps]
        element = padded(s, x, in_order_of(place, x_spec), config, s.zero(x))
        weight = s.read(w, in_order_of([feature, *map(Index.fixed, (inner, *tap))], w_spec))
        products.append(combine(p, "mul", [p.convert(n, dtype) for n in (element, weight)], dtype))
    return combine(p, "add", products, dtype)


@register("reduce_window_sum reduce_window_max reduce_window_min", _too_wide)
def _pool(s: Lifter, value: Value, at: Indices, x: Value, **params: Any) -> Node:
    assert value.step is not None
    op, dtype = value.step.name.split("_")[-1].replace("sum", "add"), value.aval.dtype
    config = [(*ends, step - 1) for ends, step in zip(params["padding"], params["base_dilation"])]
    identity, elements = combine(s.program, op, [], dtype), []
    for tap in np.ndindex(*params["window_dimensions"]):
        steps = zip(at, params["window_strides"], tap, params["window_dilation"])
        place = [index.times(stride).plus(k * spacing) for index, stride, k, spacing in steps]
        elements.append(padded(s, x, place, config, identity))
    return combine(s.program, op, elements, dtype)


def _stencil_limit(step: Step, **_: Any) -> str | None:
    kernel = kernel_of(step)
    assert kernel is not None
    is_loop = lambda eqn: eqn.primitive.name in ("while", "masked_while")
    if any(v.step and graph.contains(v.step.eqn, is_loop) for v in graph.ancestors(kernel.body)):
        return "the stencil has a loop of its own, so memory is not what limits it"
    cells = (x.aval.shape[len(axes) :] for x, axes in zip(step.inputs, kernel.operand_axes) if axes)
    if (size := max(map(math.prod, cells), default=1)) > MOST_UNROLLED:
        return f"the stencil reads {size} values from one cell"
    if taps(step) > MOST_REDUCED and (count := _largest_reduction(kernel)) > MOST_REDUCED:
        return f"its reduction of {count} values has an algorithm of its own"
    return _too_wide(step)


def _largest_reduction(kernel: Kernel) -> int:
    if kernel not in _LARGEST_REDUCTIONS:
        found = Recogniser(opened(kernel)).found.values()
        _LARGEST_REDUCTIONS[kernel] = max((node.footprint.count for node in found), default=0)
    return _LARGEST_REDUCTIONS[kernel]


@register("stencil", _stencil_limit)
def _stencil(s: Lifter, value: Value, at: Indices, *xs: Value, **_: Any) -> Node:
    kernel = kernel_of(value.step)
    assert kernel is not None
    if kernel not in s.templates:
        s.templates[kernel] = unrolled(s.scalarizer, kernel)
    if len(kernel.kept[value.index]) < len(kernel.shape):
        raise Unsupported("the stencil sums over its cells")
    rank, (every, shared) = len(kernel.shape), s.templates[kernel]
    results = every[value.index]
    if any(node.op in ("fold", "loop") for node in in_order(results)):
        raise Unsupported("the stencil has a loop of its own, so memory is not what limits it")
    trailing = [number_of(index, "a stencil's result") for index in at[rank:]]
    node = results[np.ravel_multi_index(trailing, value.aval.shape[rank:]) if trailing else 0]
    reads = {}
    tables = {x.args[0].params["label"] for x in in_order([node]) if x.op == "look_up"}
    for point in points_of([node]):
        if isinstance(tap := point.read, Tap) and (point in tables or tap.operand in shared):
            whole = shared.get(tap.operand) or Value(xs[tap.operand].aval, label=tap)
            read = s.program.input(
                _in_memory(s, whole, xs)._replace(element=point.element), whole.aval.dtype
            )
        else:
            read = _point(s, kernel, point, at, xs)
        reads[s.program.input(point, read.dtype)] = read
    return s.program.substitute([node], reads)[0]


def _in_memory(s: Lifter, whole: Value, xs: Sequence[Value]) -> InMemory:
    """For a value of a kernel that is the same at every cell."""
    if whole.label is not None:
        return InMemory((xs[whole.label.operand],), as_it_is, whole.aval.shape)
    leaves = graph.inputs_of([whole])

    def make(*arrays: Any) -> Any:
        (array,) = graph.evaluate([whole], dict(zip(leaves, arrays)).__getitem__)
        return jnp.asarray(array, whole.aval.dtype)

    values = tuple(xs[leaf.label.operand] for leaf in leaves)
    return InMemory(values, s.templates.setdefault((whole, make.__name__), make), whole.aval.shape)


def _point(s: Lifter, kernel: Kernel, point: Point, at: Indices, xs: Sequence[Value]) -> Node:
    read, p = point.read, s.program
    place = tuple(at[span.axis].times(span.stride).plus(span.start) for span in read.spans)
    if isinstance(read, Position):
        return s.position(place[0])
    if not isinstance(read, Tap):
        above = p.apply("not", s.is_below(place[0], read.low))
        return p.apply("and", above, s.is_below(place[0], read.high))
    x, rank = xs[read.operand], len(place)
    if not x.aval.size:
        return s.zero(x)
    trailing = np.unravel_index(point.element, x.aval.shape[rank:] or [1])

    def from_axis(axis: int, place: Indices) -> Node:
        if axis == rank:
            return s.read(x, [*place, *map(Index.fixed, trailing)])
        touched = read.spans[axis].touched(kernel.shape)
        pieces = _extension(x.aval.shape[axis], kernel.extensions[read.operand][axis], touched)

        def piece(k: int) -> Node:
            if (run := pieces[k][1]) is None:
                return s.zero(x)
            return from_axis(axis + 1, replaced(place, axis, run.at(place[axis])))

        return s.piecewise(place[axis], [start for start, _ in pieces], piece)

    return from_axis(0, place)


@functools.lru_cache(maxsize=256)
def _extension(
    size: int, rules: tuple[str, str], touched: tuple[int, int]
) -> list[tuple[int, Run | None]]:
    """Where each piece of an extended axis starts, and what it reads. None stands for zeros."""

    def outside(rule: str, start: int, stop: int) -> list[tuple[int, Run | None]]:
        if start >= stop or rule == "zero":
            return [(start, None)] * (start < stop)
        if stop - start > 16 * size + _MOST_TAPS:
            raise Unsupported("the stencil reaches much further than the grid is long")
        sources = mapped(np.arange(start, stop), size, rule, np)
        return [(run.start, run) for run in runs(sources, start)]

    low, high = touched
    below = outside(rules[0], low, min(0, high + 1))
    above = outside(rules[1], max(size, low), high + 1)
    return [*below, *[(0, Run(0, 0, 1))] * (high >= 0 and low < size), *above]
