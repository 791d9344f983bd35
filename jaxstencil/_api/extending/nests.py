"""Every description as one loop nest, in which each cell stores a block of some arrays."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxstencil._api.extending.descriptions import (
    Insert,
    MaskedLoop,
    Recurrence,
    Sweep,
    View,
    item_at,
)
from jaxstencil._ir.kernel_view import KernelView

Index = Sequence[Any]


@dataclasses.dataclass(frozen=True)
class Nest:
    """`at(cell, written, arrays)` gives, for each of the `written` arrays, an index into its
    leading axes and the block to store there. `finish(written)` gives the rule's results."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    written: list[Any]
    at: Callable[[Index, Sequence[Any], Sequence[Any]], list[tuple[Index, Any]]]
    finish: Callable[[list[Any]], list[Any]] = list


@functools.singledispatch
def nest_of(work: Any, arrays: Sequence[Any]) -> Nest:
    raise TypeError(
        f"work must be what describe gives for a primitive other than steps_p, got {work!r}."
    )


def _zeros(types: Sequence[Any]) -> list[Any]:
    return [jnp.zeros(each.shape, each.dtype) for each in types]


@nest_of.register(KernelView)
@nest_of.register(MaskedLoop)
@nest_of.register(View)
def _independent(work: Any, arrays: Sequence[Any]) -> Nest:
    """XLA takes the sums, since it adds in pairs, and one running total would lose digits."""
    shape, summed = work.shape, getattr(work, "summed_axes", [()])
    by_cell = [
        jax.ShapeDtypeStruct(shape + x.shape[len(shape) - len(axes) :], x.dtype)
        for x, axes in zip(work.results, summed)
    ]
    return Nest(
        shape,
        (0,) * len(shape),
        _zeros(by_cell),
        lambda cell, _, arrays: [(cell, value) for value in work.at(cell, *arrays)],
        lambda found: [x.sum(a, dtype=x.dtype) if a else x for x, a in zip(found, summed)],
    )


@nest_of.register
def _sweep(work: Sweep, arrays: Sequence[Any]) -> Nest:
    waits = map(any, zip(*work.dependences))
    return Nest(
        work.shape,
        tuple((-1 if back else 1) * wait for back, wait in zip(work.reverse, waits)),
        _zeros(work.fields),
        lambda cell, fields, arrays: [(cell, value) for value in work.at(cell, fields, *arrays)],
        lambda fields: fields[: len(work.results)],
    )


@nest_of.register
def _recurrence(work: Recurrence, arrays: Sequence[Any]) -> Nest:
    count, direction = len(initial := work.initial(*arrays)), -1 if work.reverse else 1

    def at(cell: Index, written: Sequence[Any], arrays: Sequence[Any]) -> list[tuple[Index, Any]]:
        lane = [*cell[: work.axis], *cell[work.axis + 1 :]]
        values = work.at(cell, [item_at(state, lane) for state in written[:count]], *arrays)
        return [(lane if i < count else cell, value) for i, value in enumerate(values)]

    order = tuple(direction * (axis == work.axis) for axis in range(len(work.shape)))
    return Nest(work.shape, order, initial + _zeros(work.results[count:]), at)


@nest_of.register
def _insert(work: Insert, arrays: Sequence[Any]) -> Nest:
    """A cell is one element. A skipped row stores what is in slot 0, so rows then take turns."""
    rank, shape = len(work.shape), arrays[1].shape

    def at(cell: Index, written: Sequence[Any], arrays: Sequence[Any]) -> list[tuple[Index, Any]]:
        slot, value = item_at(arrays[2], cell[:rank]), item_at(arrays[1], cell)
        index = [*cell[: rank - 1], jnp.maximum(slot, 0), *cell[rank:]]
        old = item_at(written[0], index) if work.may_skip else value
        return [(index, jax.lax.select(slot < 0, old, value))]

    order = tuple(int(work.may_skip and axis == rank - 1) for axis in range(len(shape)))
    return Nest(shape, order, [arrays[0]], at)
