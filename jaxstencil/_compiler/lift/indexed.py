"""Reads and writes at indices that are constants, as `x[order]` and `x.at[1:-1].set` have."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.lift.lifter import (
    MOST_CHANNELS,
    InMemory,
    Lifter,
    as_it_is,
    register,
    replaced,
    runs,
)
from jaxstencil._compiler.scalar.array_ops import choose, clamped, combine
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.index import Index, Indices
from jaxstencil._ir.program import Node

UPDATES = {
    "dynamic_update_slice": "set",
    "scatter": "set",
    **{f"scatter-{op}": op for op in ("add", "sub", "mul", "min", "max")},
}
_MOST_BLOCKS_IN_A_PLANE = 4
_MOST_PICKED = 4


def _from_starts(
    s: Lifter, x: Value, starts: Sequence[Value], sizes: Sequence[int], make: Callable[..., Node]
) -> Node:
    """`make(firsts)`, for the clamped starts. One of a few channels may be picked as it runs."""
    ends = [whole - part for whole, part in zip(x.aval.shape, sizes)]
    known = lambda k: min(max(int(s.known(starts[k])), 0), ends[k]) if ends[k] else 0
    if not (ends and 0 < ends[-1] < _MOST_PICKED and s.constants.of(starts[-1]) is None):
        return make(list(map(known, range(len(ends)))))
    firsts = list(map(known, range(len(ends) - 1)))
    options = [make([*firsts, last]) for last in range(ends[-1] + 1)]
    return choose(s.program, s.read(starts[-1], ()), options)


@register("dynamic_slice")
def _dynamic_slice(
    s: Lifter, _: Value, at: Indices, x: Value, *starts: Value, **params: Any
) -> Node:
    read = lambda firsts: s.read(x, list(map(Index.plus, at, firsts)))
    return _from_starts(s, x, starts, params["slice_sizes"], read)


@register("dynamic_update_slice")
def _dynamic_update(s: Lifter, _: Value, at: Indices, x: Value, new: Value, *starts: Value) -> Node:
    def written(firsts: Sequence[int]) -> Node:
        lattice = [(first, 1, size) for first, size in zip(firsts, new.aval.shape)]
        return s.on_lattice(at, lattice, functools.partial(s.read, new), s.read(x, at))

    return _from_starts(s, x, starts, new.aval.shape, written)


def _start_tables(
    table: np.ndarray, indexed: Sequence[int], batching: Sequence[tuple[int, int]]
) -> dict[int, np.ndarray]:
    """For each axis of the operand that is indexed, where each entry of the batch starts."""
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
    if s.constants.of(indices) is None:
        keys = [s.read(indices, [*batch, Index.fixed(k)]) for k in range(len(indexed))]
        window |= {axis: batch[k] for axis, k in zip(*batching)}
        return _look_up(s, x, dict(zip(indexed, keys)), window, params)
    moving = [index for index in batch if index.axis is not None]
    entry = tuple(index.offset if index.axis is None else None for index in batch)
    if (value, entry) not in s.templates:
        s.templates[value, entry] = _gathered_lines(s, x, indices, entry, params)
    lines = s.templates[value, entry]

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


def _gathered_lines(
    s: Lifter, x: Value, indices: Value, entry: Sequence[int | None], params: Any
) -> dict[int, tuple[int | None, np.ndarray]]:
    """The `_line` of each indexed axis, clamped. `entry` is None where the batch is not fixed."""
    _, _, indexed, *batching = params["dimension_numbers"]
    chosen, lines = tuple(slice(None) if k is None else k for k in entry), {}
    for axis, table in _start_tables(s.known(indices), indexed, list(zip(*batching))).items():
        dim, line = _line(np.asarray(table[chosen]))
        inside = line.clip(0, x.aval.shape[axis] - max(params["slice_sizes"][axis], 1))
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP and np.any(line != inside):
            raise Unsupported("some of its indices are out of bounds")
        lines[axis] = dim, inside
    return lines


def _look_up(
    s: Lifter, x: Value, keys: dict[int, Node], window: dict[int, Index], params: Any
) -> Node:
    """`keys` has the index along some axes. Choosing among a few entries beats a gather."""
    p, shape = s.program, x.aval.shape
    if not 0 < x.aval.size < 2**31:
        raise Unsupported("its table is empty, or has more than 2**31 values")
    if any(params["slice_sizes"][axis] > MOST_CHANNELS for axis in window):
        raise Unsupported("it copies long rows, at indices that are not known until it runs")
    counts = {axis: shape[axis] - params["slice_sizes"][axis] + 1 for axis in keys}
    place = [window.get(axis, Index.fixed(0)) for axis in range(len(shape))]
    (axis, key), *others = keys.items()
    if not others and counts[axis] <= MOST_CHANNELS and x.aval.size <= MOST_CHANNELS**2:
        entries = (replaced(place, axis, place[axis].plus(k)) for k in range(counts[axis]))
        found = choose(p, key, [s.read(x, entry) for entry in entries])
    else:
        flat = p.constant(0, np.int32)
        for axis, size in enumerate(shape):
            # Lanes beyond the result's box are computed too.
            index = clamped(p, s.position(place[axis]), size - counts.get(axis, 1), np.int32)
            if axis in keys:
                index = p.apply("add", index, clamped(p, keys[axis], counts[axis] - 1, np.int32))
            flat = p.apply("add", p.apply("mul", flat, p.constant(size, np.int32)), index)
        first = p.input(InMemory((x,), as_it_is, shape), x.aval.dtype)
        found = p.apply("look_up", first, flat, dtype=x.aval.dtype)
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return found
    fill = p.constant(0 if params["fill_value"] is None else params["fill_value"], found.dtype)
    for axis, key in keys.items():
        found = p.select(
            p.apply("eq", key, clamped(p, key, counts[axis] - 1, key.dtype)), found, fill
        )
    return found


class _Block(NamedTuple):
    """A lattice of the operand, and where the update that goes there is.

    `dims[axis]` is the update's axis that runs along that of the lattice, if one does.
    """

    lattice: list[tuple[int, int, int]]
    dims: dict[int, int]
    entry: dict[int, int]


def _blocks(x: Value, table: np.ndarray, new: Value, params: Any) -> list[_Block]:
    """Axes of the batch along which one index goes up evenly become those of a lattice."""
    window_dims, inserted, indexed, *batching = params["dimension_numbers"]
    shape, sizes = x.aval.shape, new.aval.shape
    batch_dims = [dim for dim in range(len(sizes)) if dim not in window_dims]
    window_axes = [a for a in range(len(shape)) if a not in (*inserted, *batching[0])]
    dims = dict(zip(window_axes, window_dims))
    widths = [sizes[dims[axis]] if axis in dims else 1 for axis in range(len(shape))]
    starts = _start_tables(table, indexed, list(zip(*batching)))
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
    op, p = UPDATES[value.step.name], s.program

    def updated(block: _Block, old: Node, numbers: list[Index]) -> Node:
        place = {dim: Index.fixed(k) for dim, k in block.entry.items()}
        place |= {dim: numbers[axis] for axis, dim in block.dims.items()}
        update = s.read(new, [place.get(dim, Index.fixed(0)) for dim in range(new.aval.ndim)])
        return update if op == "set" else combine(p, op, [old, update], old.dtype)

    def written(blocks: list[_Block]) -> Node:
        node, hits = s.read(x, at), 0
        for block in blocks:
            old = node
            node = s.on_lattice(at, block.lattice, functools.partial(updated, block, old), old)
            hits += node is not old
        if hits > _MOST_BLOCKS_IN_A_PLANE:
            raise Unsupported("it writes to scattered points")
        return node

    if not new.aval.size:
        return s.read(x, at)
    if value not in s.templates:
        tables = _possible_indices(s, x, indices, params["dimension_numbers"])
        s.templates[value] = [_blocks(x, table, new, params) for table in tables]
    options = list(map(written, s.templates[value]))
    if len(options) == 1:
        return options[0]
    channel = s.read(indices, [Index.fixed(indices.aval.size - 1)])
    is_negative = p.apply("lt", channel, p.constant(0, channel.dtype))
    return p.select(is_negative, options[0], choose(p, channel, options[1:]))


def _possible_indices(s: Lifter, x: Value, indices: Value, numbers: Any) -> list[np.ndarray]:
    """The one table, or else one for each of a few last channels, and for one past each end."""
    step, count = indices.step, x.aval.shape[-1]
    is_channel = numbers.scatter_dims_to_operand_dims[-1:] == (x.aval.ndim - 1,)
    if s.constants.of(indices) is None and is_channel and count <= _MOST_PICKED:
        *others, last = step.inputs if step and step.name == "concatenate" else [indices]
        if last.aval.shape == (1,):
            known = [s.known(each).astype(np.int64) for each in others]
            return [np.concatenate([*known, [k]]) for k in range(-1, count + 1)]
    return [s.known(indices)]
