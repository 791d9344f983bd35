"""Operations that only move elements. Each changes the indices, or chooses by position."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.lift.lifter import MOST_CHANNELS, Lifter, register, replaced
from jaxstencil._ir import movement
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.index import Index, Indices
from jaxstencil._ir.program import Node

_MOST_PIECES = 64


@register(" ".join(movement.UNCHANGED))
def _unchanged(s: Lifter, value: Value, at: Indices, *xs: Value, **_: Any) -> Node:
    return s.read(xs[value.index], at)


@register("slice")
def _slice(s: Lifter, _: Value, at: Indices, x: Value, **params: Any) -> Node:
    steps, starts = params["strides"] or [1] * len(at), params["start_indices"]
    return s.read(x, [i.times(step).plus(start) for i, step, start in zip(at, steps, starts)])


@register("rev")
def _rev(s: Lifter, _: Value, at: Indices, x: Value, *, dimensions: Any) -> Node:
    flipped = {axis: at[axis].times(-1).plus(x.aval.shape[axis] - 1) for axis in dimensions}
    return s.read(x, [flipped.get(axis, index) for axis, index in enumerate(at)])


@register("transpose")
def _transpose(s: Lifter, _: Value, at: Indices, x: Value, *, permutation: Any) -> Node:
    return s.read(x, [at[k] for k in np.argsort(permutation)])


@register("broadcast_in_dim")
def _broadcast(s: Lifter, _: Value, at: Indices, x: Value, **params: Any) -> Node:
    return s.read(x, [at[axis] for axis in params["broadcast_dimensions"]])


@register("split")
def _split(s: Lifter, value: Value, at: Indices, x: Value, *, sizes: Any, axis: int) -> Node:
    return s.read(x, replaced(at, axis, at[axis].plus(sum(sizes[: value.index]))))


@register("unstack")
def _unstack(s: Lifter, value: Value, at: Indices, x: Value, *, axis: int) -> Node:
    return s.read(x, [*at[:axis], Index.fixed(value.index), *at[axis:]])


def _too_many_pieces(step: Step, **params: Any) -> str | None:
    count = math.prod(params.get("reps", [len(step.inputs)]))
    return f"it joins {count} arrays" if count > _MOST_PIECES else None


@register("stack", _too_many_pieces)
def _stack(s: Lifter, _: Value, at: Indices, *xs: Value, axis: int) -> Node:
    others = [*at[:axis], *at[axis + 1 :]]
    return s.piecewise(at[axis], range(len(xs)), lambda k: s.read(xs[k], others))


@register("concatenate", _too_many_pieces)
def _concatenate(s: Lifter, _: Value, at: Indices, *xs: Value, dimension: int) -> Node:
    parts, index = [x for x in xs if x.aval.size], at[dimension]
    starts = [0, *itertools.accumulate(x.aval.shape[dimension] for x in parts[:-1])]
    piece = lambda k: s.read(parts[k], replaced(at, dimension, index.plus(-starts[k])))
    return s.piecewise(index, starts, piece)


@register("tile", _too_many_pieces)
def _tile(s: Lifter, _: Value, at: Indices, x: Value, *, reps: Any) -> Node:
    def from_axis(axis: int, at: Indices) -> Node:
        if axis == len(at):
            return s.read(x, at)
        starts = range(0, reps[axis] * x.aval.shape[axis], x.aval.shape[axis])
        piece = lambda k: from_axis(axis + 1, replaced(at, axis, at[axis].plus(-starts[k])))
        return s.piecewise(at[axis], starts, piece)

    return from_axis(0, at)


@register("pad")
def _pad(s: Lifter, _: Value, at: Indices, x: Value, fill: Value, *, padding_config: Any) -> Node:
    return padded(s, x, at, padding_config, s.read(fill, ()))


def padded(s: Lifter, x: Value, at: Sequence[Index], config: Any, fill: Node) -> Node:
    """`lax.pad(x, fill, config)[at]`."""
    lattice = [(low, gap + 1, size) for (low, _, gap), size in zip(config, x.aval.shape)]
    return s.on_lattice(at, lattice, lambda numbers: s.read(x, numbers), fill)


def _regrouping_limit(step: Step, **params: Any) -> str | None:
    if params.get("dimensions") is not None and step.name == "reshape":
        return "it reshapes and transposes at once"
    shapes = step.avals[0].shape, step.inputs[0].aval.shape
    for group in _groups(*shapes):
        for axes, shape in zip(group, shapes):
            if math.prod(shape[axis] for axis in axes[1:]) > MOST_CHANNELS < shape[axes[0]]:
                return "it merges or splits axes of the grid"
    return None


@register("reshape squeeze", _regrouping_limit)
def _reshape(s: Lifter, value: Value, at: Indices, x: Value, **_: Any) -> Node:
    """Axes are merged and split in groups. Only a group's first axis can follow the grid."""
    new, old = value.aval.shape, x.aval.shape

    def from_group(groups: list[Any], found: dict[int, Index]) -> Node:
        if not groups:
            return s.read(x, [found.get(axis, Index.fixed(0)) for axis in range(len(old))])
        (new_axes, (first, *inner)), *later = groups
        flat = _flattened([at[axis] for axis in new_axes], [new[axis] for axis in new_axes])
        sizes = [old[axis] for axis in inner]
        period = math.prod(sizes)

        def with_rest(rest: int) -> Node:
            places = dict(zip(inner, map(Index.fixed, np.unravel_index(rest, sizes or [1]))))
            return from_group(later, {**found, **places, first: flat.over(period)})

        if flat.divisor == 1 and flat.stride % period == 0:
            return with_rest(flat.offset % period)
        if period > MOST_CHANNELS:
            raise Unsupported("it merges axes of the grid")
        node = with_rest(0)
        for rest in range(1, period):
            node = s.if_multiple(flat.plus(-rest), period, lambda r=rest: with_rest(r), node)  # type: ignore[misc]
        return node

    return from_group(list(_groups(new, old)), {})


def _groups(new: Sequence[int], old: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes of two shapes that hold the same elements."""
    left, right = ([a for a, size in enumerate(shape) if size > 1] for shape in (new, old))
    while left and right and 0 not in new:
        ours, theirs = [left.pop(0)], [right.pop(0)]
        while gap := math.prod(new[a] for a in ours) - math.prod(old[a] for a in theirs):
            (theirs if gap > 0 else ours).append((right if gap > 0 else left).pop(0))
        yield ours, theirs


def _flattened(indices: Sequence[Index], sizes: Sequence[int]) -> Index:
    terms = [index.times(math.prod(sizes[k + 1 :])) for k, index in enumerate(indices)]
    moving = [term for term in terms if term.axis is not None] or [Index.fixed(0)]
    if len(moving) > 1:
        raise Unsupported("it splits an axis into several of the grid")
    return moving[0].plus(sum(term.offset for term in terms if term.axis is None))
