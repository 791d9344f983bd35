"""Indexing. A computed index is an address in a table or a line, or else a chain of selects."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.scalar.array_ops import choose, clamped
from jaxstencil._compiler.scalar.arrays import Nodes, from_list
from jaxstencil._compiler.scalar.lines import Line
from jaxstencil._compiler.scalar.scalarize import Scalarizer, check_aval
from jaxstencil._compiler.scalar.shared import MOST_UNROLLED, Table
from jaxstencil._ir import tables
from jaxstencil._ir.graph import Step
from jaxstencil._ir.program import BOOL, Node, Program

_MOST_CHOICES = 100_000
# Choosing among this many values is as quick as a gather.
_MOST_CHOSEN = 16


class _Place:
    """Element `offsets` of a block of shape `sizes`, which begins at `starts`, clamped to fit."""

    def __init__(
        self,
        p: Program,
        shape: Sequence[int],
        starts: Sequence[Node | int],
        sizes: Sequence[int],
        offsets: Sequence[int],
    ):
        self.p, self.shape, self.offsets = p, shape, offsets
        self.starts = [
            int(s.constant) if isinstance(s, Node) and s.op == "constant" else s for s in starts
        ]
        self.lasts = [extent - size for extent, size in zip(shape, sizes)]

    def fits(self) -> Node:
        """Whether the block lay inside the array without being clamped."""
        fits = self.p.constant(True, BOOL)
        for start, last in zip(self.starts, self.lasts):
            fits = self.p.apply("and", fits, self._between(start, 0, last))
        return fits

    def read(self, array: Any, axis: int = 0) -> Node:
        if axis == len(self.starts):
            return array.item()
        start = self.starts[axis]
        options = [
            self.read(array[i + self.offsets[axis], ...], axis + 1) for i in self._options(axis)
        ]
        return options[0] if isinstance(start, int) else choose(self.p, start, options)

    @property
    def choices(self) -> int:
        return math.prod(len(self._options(axis)) for axis in range(len(self.starts)))

    def flat(self, dtype: Any) -> Node:
        p, total, fixed = self.p, self.p.constant(0, dtype), 0
        for axis, (start, last) in enumerate(zip(self.starts, self.lasts)):
            stride = math.prod(self.shape[axis + 1 :])
            fixed += stride * (self.offsets[axis] + self._options(axis)[0])
            if isinstance(start, Node):
                start = clamped(p, start, last, dtype)
                total = p.apply("add", total, p.apply("mul", start, p.constant(stride, dtype)))
        return p.apply("add", total, p.constant(fixed, dtype))

    def candidates(self, axis: int = 0) -> Iterator[tuple[tuple[int, ...], Node]]:
        """Each element that it may be, with the condition under which it is."""
        if axis == len(self.starts):
            yield (), self.p.constant(True, BOOL)
            return
        start, last = self.starts[axis], self.lasts[axis]
        for i in self._options(axis):
            here = self._between(start, i if i > 0 else -np.inf, i if i < last else np.inf)
            for rest, there in self.candidates(axis + 1):
                yield (i + self.offsets[axis], *rest), self.p.apply("and", here, there)

    def _options(self, axis: int) -> Sequence[int]:
        start, last = self.starts[axis], self.lasts[axis]
        return [min(max(start, 0), last)] if isinstance(start, int) else range(last + 1)

    def _between(self, start: Node | int, low: Any, high: Any) -> Node:
        p = self.p
        if isinstance(start, int):
            return p.constant(low <= start <= high, BOOL)
        info = np.iinfo(start.dtype)
        if low > info.max:
            return p.constant(False, BOOL)
        low, high = (
            p.constant(end, start.dtype) for end in (max(low, info.min), min(high, info.max))
        )
        return p.apply("and", p.apply("ge", start, low), p.apply("le", start, high))


def _is_computed(indices: Sequence[Nodes]) -> bool:
    return any(node.op != "constant" for each in indices for node in each.flat)


def _addressed(s: Scalarizer, x: Any, accesses: int, indices: Sequence[Nodes]) -> Any:
    """A line, if a computed index goes into one, even one that has been moved. Otherwise nodes."""
    if not _is_computed(indices):
        return s.nodes(x)
    if isinstance(x, Line):
        return x
    for line in s.lines:
        if line.size == x.size and (changed := line.changed_to(x)):
            return changed
    if x.size * accesses > _MOST_CHOICES:
        raise Unsupported(f"it has {accesses} computed indices into an array of shape {x.shape}")
    return x


def _write(
    p: Program, array: Nodes, place: _Place, update: Node, op: str | None, allowed: Node
) -> None:
    if isinstance(array, Line):
        old = array.read(flat := place.flat("int32"))
        array.write(
            flat, p.select(allowed, update if op is None else p.apply(op, old, update), old)
        )
        return
    for index, condition in place.candidates():
        new = update if op is None else p.apply(op, array[index], update)
        array[index] = p.select(p.apply("and", condition, allowed), new, array[index])


def _reader(
    s: Scalarizer, x: Any, count: int, indices: Sequence[Nodes]
) -> Callable[[_Place], Node]:
    """For `count` reads."""
    check_aval(jax.ShapeDtypeStruct((count,), BOOL), s.largest_array)
    if (shared := s.shared) is None or (table := shared.as_table(x)) is None:
        if isinstance(x := _addressed(s, x, count, indices), Line):
            return lambda place: x.read(place.flat("int32"))
        return lambda place: place.read(x)
    is_small = lambda place: not isinstance(x, Table) and place.choices <= _MOST_CHOSEN
    entry = lambda place: shared.entry(table, place.flat(table.index_type))
    return lambda place: place.read(x) if is_small(place) else entry(place)


def _dynamic_slice(s: Scalarizer, step: Step, x: Any, *starts: Nodes, slice_sizes: Any) -> Any:
    at = functools.partial(_Place, s.program, x.shape, [x.item() for x in starts], slice_sizes)
    lead, size = next((k for k, n in enumerate(slice_sizes) if n > 1), 0), math.prod(slice_sizes)
    if (
        isinstance(x, Table)
        and size > MOST_UNROLLED
        and slice_sizes[lead + 1 :] == x.shape[lead + 1 :]
    ):
        start = at([0] * len(starts)).flat(x.index_type)
        return Table(
            x.whole, slice_sizes, s.program.apply("add", x.start, start) if x.start else start
        )
    read = _reader(s, x, size, starts)
    return from_list([read(at(k)) for k in np.ndindex(slice_sizes)], slice_sizes)


def _dynamic_update_slice(
    s: Scalarizer, step: Step, x: Nodes, update: Nodes, *starts: Nodes
) -> Nodes:
    x = _addressed(s, x, update.size, starts)
    result, corner, always = (
        x.copy(),
        [start.item() for start in starts],
        s.program.constant(True, BOOL),
    )
    for k in np.ndindex(update.shape):
        _write(
            s.program,
            result,
            _Place(s.program, x.shape, corner, update.shape, k),
            update.item(k),
            None,
            always,
        )
    return result


def _places(
    p: Program,
    x: Nodes,
    indices: Nodes,
    shape: Sequence[int],
    sizes: Sequence[int],
    numbers: Sequence[Any],
) -> Iterator[_Place]:
    """For each element of a gather's result or a scatter's updates, its place in `x`.

    The two kinds of dimension numbers have the same fields in the same order.
    """
    window_dims, collapsed, index_map, batch_dims, index_batch_dims = numbers
    axes = range(len(x.shape))
    window_axes = [axis for axis in axes if axis not in (*collapsed, *batch_dims)]
    for element in np.ndindex(*shape):
        batch = tuple(i for dim, i in enumerate(element) if dim not in window_dims)
        starts: dict[int, Any] = dict(zip(index_map, indices[batch]))
        starts.update((axis, batch[dim]) for axis, dim in zip(batch_dims, index_batch_dims))
        offsets = {axis: element[dim] for axis, dim in zip(window_axes, window_dims)}
        yield _Place(
            p, x.shape, [starts.get(a, 0) for a in axes], sizes, [offsets.get(a, 0) for a in axes]
        )


def _gather(
    s: Scalarizer,
    step: Step,
    x: Nodes,
    indices: Nodes,
    *,
    dimension_numbers: Any,
    slice_sizes: Any,
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Nodes:
    p, aval = s.program, step.avals[0]
    nearest = _reader(s, x, aval.size, [indices])

    def read(place: _Place) -> Node:
        if mode != lax.GatherScatterMode.FILL_OR_DROP:
            return nearest(place)
        return p.select(place.fits(), nearest(place), p.constant(fill_value, aval.dtype))

    return from_list(
        map(read, _places(p, x, indices, aval.shape, slice_sizes, dimension_numbers)), aval.shape
    )


def _scatter(
    op: str | None,
    s: Scalarizer,
    step: Step,
    x: Nodes,
    indices: Nodes,
    updates: Nodes,
    *,
    dimension_numbers: Any,
    mode: Any,
    update_jaxpr: Any,
    **_: Any,
) -> Nodes:
    if (op is None and update_jaxpr is not None) or (op and step.inputs[0].aval.dtype == BOOL):
        raise Unsupported("it has a scatter that applies a function, or does arithmetic on bools")
    x = _addressed(s, x, updates.size, [indices])
    p, result = s.program, x.copy()
    window_dims, collapsed, _map, batch_dims, _index_batch_dims = dimension_numbers
    window_sizes = (updates.shape[dim] for dim in window_dims)
    sizes = [
        1 if axis in (*collapsed, *batch_dims) else next(window_sizes) for axis in range(x.ndim)
    ]
    for place, update in zip(
        _places(p, x, indices, updates.shape, sizes, dimension_numbers), updates.flat
    ):
        allowed = p.constant(True, BOOL) if mode == lax.GatherScatterMode.CLIP else place.fits()
        _write(p, result, place, update, op, allowed)
    return result


_RULES: dict[str, Callable[..., Any]] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": functools.partial(_scatter, None),
    **{
        f"scatter-{op}": functools.partial(_scatter, op)
        for op in ("add", "sub", "mul", "min", "max")
    },
}
tables.UNROLLED.update(_RULES)
