"""Reads and writes at indices that are constants, as `x[order]` and `x.at[1:-1].set` have."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.lift.lifter import MOST_CHANNELS, Lifter, register, runs
from jaxstencil._compiler.scalar.array_ops import combine
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.index import Index, Indices
from jaxstencil._ir.program import Node

UPDATES = {
    "dynamic_update_slice": "set",
    "scatter": "set",
    **{f"scatter-{op}": op for op in ("add", "sub", "mul", "min", "max")},
}
_MOST_BLOCKS_IN_A_PLANE = 4


def _starts(s: Lifter, starts: Sequence[Value], x: Value, sizes: Sequence[int]) -> list[int]:
    ends = [whole - part for whole, part in zip(x.aval.shape, sizes)]
    return [min(max(int(s.known(start)), 0), end) if end else 0 for start, end in zip(starts, ends)]


@register("dynamic_slice")
def _dynamic_slice(
    s: Lifter, _: Value, at: Indices, x: Value, *starts: Value, **params: Any
) -> Node:
    return s.read(x, list(map(Index.plus, at, _starts(s, starts, x, params["slice_sizes"]))))


@register("dynamic_update_slice")
def _dynamic_update(s: Lifter, _: Value, at: Indices, x: Value, new: Value, *starts: Value) -> Node:
    sizes = new.aval.shape
    lattice = [(start, 1, size) for start, size in zip(_starts(s, starts, x, sizes), sizes)]
    return s.on_lattice(at, lattice, functools.partial(s.read, new), s.read(x, at))


def _start_tables(
    s: Lifter, indices: Value, indexed: Sequence[int], batching: Sequence[tuple[int, int]]
) -> dict[int, np.ndarray]:
    """For each axis of the operand that is indexed, where each entry of the batch starts."""
    table = s.known(indices)
    starts = {int(axis): table[..., k] for k, axis in enumerate(indexed)}
    counts = np.indices(table.shape[:-1], sparse=True)
    return starts | {axis: np.broadcast_to(counts[k], table.shape[:-1]) for axis, k in batching}


def _line(table: np.ndarray) -> tuple[int | None, np.ndarray]:
    """The one axis along which a table varies, if it does, and its entries along that."""
    varied = [axis for axis in range(table.ndim) if np.any(table != table.take([0], axis))]
    if len(varied) > 1:
        raise Unsupported("its indices follow no simple pattern")
    line = table[tuple(slice(None) if axis in varied else 0 for axis in range(table.ndim))]
    return next(iter(varied), None), np.ravel(line).astype(np.int64)


@register("gather")
def _gather(s: Lifter, value: Value, at: Indices, x: Value, indices: Value, **params: Any) -> Node:
    window_dims, collapsed, indexed, *batching = params["dimension_numbers"]
    shape, batch = x.aval.shape, [i for dim, i in enumerate(at) if dim not in window_dims]
    window_axes = [a for a in range(len(shape)) if a not in (*collapsed, *batching[0])]
    window = dict(zip(window_axes, (at[dim] for dim in window_dims)))
    moving = [index for index in batch if index.axis is not None]
    chosen = tuple(index.offset if index.axis is None else slice(None) for index in batch)
    key = value, *(index.offset if index.axis is None else None for index in batch)
    if key not in s.templates:
        s.templates[key] = lines = {}
        for axis, table in _start_tables(s, indices, indexed, list(zip(*batching))).items():
            (dim, line), end = _line(np.asarray(table[chosen])), shape[axis]
            clamped = line.clip(0, end - max(params["slice_sizes"][axis], 1))
            if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP and np.any(line != clamped):
                del s.templates[key]
                raise Unsupported("some of its indices are out of bounds")
            lines[axis] = dim, clamped
    lines = s.templates[key]

    def from_axis(axis: int, place: list[Index]) -> Node:
        if axis == len(shape):
            followed = [index.axis for index in place if index.axis is not None]
            if len(set(followed)) < len(followed):
                raise Unsupported("it reads along a diagonal")
            return s.read(x, place)
        within = window.get(axis, Index.fixed(0))
        dim, line = lines.get(axis, (None, [0]))
        if dim is None:
            return from_axis(axis + 1, [*place, within.plus(line[0])])
        if within.axis is not None:
            raise Unsupported("it reads windows that slide")
        pieces = runs(line + within.offset)
        piece = lambda k: from_axis(axis + 1, [*place, pieces[k].at(moving[dim])])
        return s.piecewise(moving[dim], [run.start for run in pieces], piece)

    return from_axis(0, [])


class _Block(NamedTuple):
    """A lattice of the operand, and where the update that goes there is.

    `dims[axis]` is the update's axis that runs along that of the lattice, if one does.
    """

    lattice: list[tuple[int, int, int]]
    dims: dict[int, int]
    entry: dict[int, int]


def _blocks(s: Lifter, x: Value, indices: Value, new: Value, params: Any) -> list[_Block]:
    """Axes of the batch along which one index goes up evenly become those of a lattice."""
    window_dims, inserted, indexed, *batching = params["dimension_numbers"]
    shape, sizes = x.aval.shape, new.aval.shape
    batch_dims = [dim for dim in range(len(sizes)) if dim not in window_dims]
    window_axes = [a for a in range(len(shape)) if a not in (*inserted, *batching[0])]
    dims = dict(zip(window_axes, window_dims))
    widths = [sizes[dims[axis]] if axis in dims else 1 for axis in range(len(shape))]
    starts = _start_tables(s, indices, indexed, list(zip(*batching)))
    starts = {axis: table.astype(np.int64) for axis, table in starts.items()}
    if params["mode"] == lax.GatherScatterMode.CLIP:
        starts = {a: table.clip(0, shape[a] - widths[a]) for a, table in starts.items()}
    fits = lambda axis, start: np.all((start >= 0) & (start <= shape[axis] - widths[axis]))
    steps: dict[int, int] = {}
    for k, dim in enumerate(batch_dims):
        changes = {axis: np.diff(table, axis=k) for axis, table in starts.items()}
        changes = {axis: change for axis, change in changes.items() if change.any()}
        for axis, change in changes.items() if len(changes) == 1 else ():
            is_free = axis not in steps and widths[axis] == 1 and fits(axis, starts[axis])
            if is_free and np.all(change == change.flat[0]):
                steps[axis], dims[axis] = int(change.flat[0]), dim
    listed = [1 if dim in dims.values() else sizes[dim] for dim in batch_dims]
    if math.prod(listed) > MOST_CHANNELS:
        raise Unsupported("its indices follow no simple pattern")
    blocks = []
    for entry in np.ndindex(*listed):
        firsts = {axis: int(table[entry]) for axis, table in starts.items()}
        if all(fits(axis, first) for axis, first in firsts.items()):
            lattice = [
                (firsts.get(a, 0), steps.get(a, 1), sizes[dims[a]] if a in dims else 1)
                for a in range(len(shape))
            ]
            blocks.append(_Block(lattice, dims, dict(zip(batch_dims, entry))))
    return blocks


def _applies(step: Step, *, update_jaxpr: Any, **_: Any) -> str | None:
    is_custom = step.name == "scatter" and update_jaxpr is not None
    return "it changes points with `.at[...].apply`" if is_custom else None


@register(" ".join(name for name in UPDATES if name.startswith("scatter")), _applies)
def _scatter(
    s: Lifter, value: Value, at: Indices, x: Value, indices: Value, new: Value, **params: Any
) -> Node:
    assert value.step is not None
    op, node, hits = UPDATES[value.step.name], s.read(x, at), 0
    if not new.aval.size:
        return node
    if value not in s.templates:
        s.templates[value] = _blocks(s, x, indices, new, params)

    def updated(block: _Block, old: Node, numbers: list[Index]) -> Node:
        place = {dim: Index.fixed(k) for dim, k in block.entry.items()}
        place |= {dim: numbers[axis] for axis, dim in block.dims.items()}
        update = s.read(new, [place[dim] for dim in sorted(place)])
        return update if op == "set" else combine(s.program, op, [old, update], old.dtype)

    for block in s.templates[value]:
        old, node = (
            node,
            s.on_lattice(at, block.lattice, functools.partial(updated, block, node), node),
        )
        hits += node is not old
    if hits > _MOST_BLOCKS_IN_A_PLANE:
        raise Unsupported("it writes to scattered points")
    return node
