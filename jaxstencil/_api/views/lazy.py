"""Views that have not been built: how to slice them, and how to read one cell's part of them."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._api.views.cells import Labels
from jaxstencil._api.views.tiles import Windows
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.kernel import Span
from jaxstencil._ir.layout import Layout
from jaxstencil.lowering import offsets
from jaxstencil.lowering.xla import as_strided as plain
from jaxstencil.primitives import as_strided
from jaxstencil.primitives.batch_axes import whole_after


@dataclasses.dataclass(frozen=True)
class View:
    """`layout` counts the elements of `load(*inputs)`, which has `base_shape`."""

    inputs: tuple[Value, ...]
    load: Callable[..., Any]
    base_shape: tuple[int, ...]
    layout: Layout

    @classmethod
    def whole(cls, value: Value) -> View:
        return cls((value,), jnp.asarray, value.aval.shape, Layout.dense(value.aval.shape))

    @classmethod
    def of(cls, step: Step) -> View:
        """The result of an `as_strided_p`."""
        layout, rank = step.eqn.params["layout"], step.eqn.params["batch_rank"]
        x, *offset = step.inputs
        if not offset:
            base = cls.whole(x)
        else:
            least, run = layout.offset - layout.first, Layout((layout.span,), (1,))

            def load(x: Any, offset: Any) -> Any:
                (start,) = offsets.clamped([offset], step.eqn.params["layout"], x.shape[rank:])
                return as_strided.read(
                    x, start - least, layout=run, batch_rank=rank, backend="auto"
                )

            shape = (*step.avals[0].shape[:rank], layout.span)
            base, layout = (
                cls(step.inputs, load, shape, Layout.dense(shape)),
                layout.moved_to(least),
            )
        return base._with(Layout.of(base.layout.axes[:rank] + layout.axes, layout.offset))

    def after(self, step: Step) -> View | None:
        """The view that `step` makes of this one, if it does no more than that."""
        layout, params, shape = self.layout, step.eqn.params, step.avals[0].shape
        if 0 in shape:
            return None
        if step.name == "transpose":
            return self._with(layout.picked(params["permutation"]))
        if step.name == "rev":
            return self._with(layout.flipped(params["dimensions"]))
        if step.name == "slice":
            steps = params["strides"] or [1] * len(shape)
            axes = list(enumerate(steps))
            return self._picked(shape, _Placement(list(params["start_indices"]), axes))
        if step.eqn.primitive is as_strided.as_strided_p and len(step.inputs) == 1:
            outer = View.of(step).layout
        elif step.name == "squeeze" or (step.name == "reshape" and params["dimensions"] is None):
            outer = Layout.dense(shape)
        else:
            return None
        placement = _place(outer, layout.shape)
        return None if placement is None else self._picked(shape, placement)

    def built(self, *arrays: Any) -> Any:
        rank = self.layout.batch_rank(self.base_shape)
        base, layout = whole_after(self.load(*arrays), rank), self.layout.after(rank)
        return as_strided.read(base, layout=layout, batch_rank=rank, backend="auto")

    def by_cells(self, labels: Labels) -> Cells | None:
        """None if two axes of the cells would move along one axis of the array."""
        for shape in self._base_shapes(labels):
            if (placement := _place(self.layout, shape)) is not None:
                moved = [
                    a for (a, step), m in zip(placement.axes, labels) if step and m is not None
                ]
                if len(set(moved)) == len(moved):
                    return Cells(self, labels, shape, placement)
        return None

    def _base_shapes(self, labels: Labels) -> Iterator[tuple[int, ...]]:
        shape, size = self.base_shape, math.prod(self.base_shape)
        yield shape
        pitches = {abs(s) for s, label in zip(self.layout.strides, labels) if label is not None}
        pairs = list(itertools.pairwise(sorted({size, 1, *pitches} - {0}, reverse=True)))
        if all(long % short == 0 for long, short in pairs):
            yield tuple(long // short for long, short in pairs)
        for kept in reversed(range(len(shape) - 1)):
            yield (*shape[:kept], math.prod(shape[kept:]))

    def _with(self, layout: Layout) -> View:
        return dataclasses.replace(self, layout=layout)

    def _picked(self, shape: Sequence[int], placement: _Placement) -> View:
        strides = self.layout.strides
        offset = self.layout.offset + sum(i * step for i, step in zip(placement.starts, strides))
        steps = [step and step * strides[axis] for axis, step in placement.axes]
        return self._with(Layout.of(zip(shape, steps), offset))


class _Placement(NamedTuple):
    """A view's first index in an array, and for each of its axes, an axis there and a step."""

    starts: list[int]
    axes: list[tuple[int, int]]


def _place(layout: Layout, shape: Sequence[int]) -> _Placement | None:
    """None if a step along the view would carry from one axis of the array to another."""
    pitches, axes = Layout.dense(shape).strides, []
    for stride in layout.strides:
        found = (k for k, pitch in enumerate(pitches) if pitch and stride % pitch == 0)
        axis = next(found, 0)
        axes.append((axis, stride and stride // pitches[axis]))
    starts = list(map(int, np.unravel_index(layout.offset, shape)))
    for axis, size in enumerate(shape):
        along = [(n, step) for n, (a, step) in zip(layout.shape, axes) if a == axis]
        if not Layout.of(along, starts[axis]).fits(size):
            return None
    return _Placement(starts, axes)


class Cells:
    """A view, as a box of its array for each cell and the way to arrange that box."""

    def __init__(self, view: View, labels: Labels, shape: Sequence[int], placement: _Placement):
        self._view, self._shape = view, shape
        dims = list(zip(view.layout.shape, labels, placement.axes))
        moves = {a: (m, step) for _, m, (a, step) in dims if m is not None and step}
        self._flipped = [axis for axis, (_, step) in moves.items() if step < 0]
        self._order = sorted(moves, key=moves.__getitem__)
        self._order += [axis for axis in range(len(shape)) if axis not in moves]
        self._spans, self._slices, self._box = [], [], []
        places = {}
        for axis in self._order:
            sign = -1 if axis in self._flipped else 1
            start = placement.starts[axis] if sign > 0 else shape[axis] - 1 - placement.starts[axis]
            inner = [(n, sign * step) for n, m, (a, step) in dims if m is None and a == axis]
            line = Layout.of(inner, start)
            spacing = math.gcd(*line.strides) or 1
            self._box.append(size := (line.span - 1) // spacing + 1)
            places[axis] = sign, spacing, (start - line.first) // spacing
            if axis in moves:
                label, stride = moves[axis]
                length = size if size > 1 else None
                self._spans.append(Span(label, line.first, length, spacing, abs(stride)))
                self._slices.append(slice(None))
            else:
                self._slices.append(slice(line.first, line.first + line.span, spacing))
        pitches = dict(zip(self._order, Layout.dense(self._box).strides))
        steps = lambda axis, step: places[axis][0] * step // places[axis][1] * pitches[axis]
        self._window = Layout.of(
            [(n, step and steps(axis, step)) for n, m, (axis, step) in dims if m is None],
            sum(places[axis][2] * pitches[axis] for axis in places),
        )

    def windows(self, *arrays: Any) -> Windows:
        base = lax.rev(self._view.load(*arrays).reshape(self._shape), self._flipped)
        return Windows(base.transpose(self._order)[tuple(self._slices)], tuple(self._spans))

    def arranged(self, box: Any) -> Any:
        if self._window == Layout.dense(self._window.shape) and self._window.size == box.size:
            return box.reshape(self._window.shape)
        return plain.read(self._window, box)
