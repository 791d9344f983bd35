"""A pipeline as a stencil for each of its stages, whose fields go through memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._compiler.lift.arithmetic import reduced
from jaxstencil._ir.index import Box
from jaxstencil._ir.kernel import (
    ZERO_FILL,
    Extension,
    Position,
    Reader,
    Span,
    Tap,
    Within,
    make_kernel,
    trace_body,
)
from jaxstencil._ir.kernel_view import KernelView
from jaxstencil._ir.pipeline import Below, Cell, Field, Parameter, Pipeline, Reading, nodes_of
from jaxstencil._ir.program import Node
from jaxstencil.lowering.xla.emit import emit


def run(pipeline: Pipeline, rule: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
    """`rule` is a back end's for stencils."""
    made: dict[Field, Any] = {}
    for stage in pipeline.stages:
        made.update(zip(stage, _Stage(pipeline, stage, operands, made).run(rule)))
    return [read_from(made, reading) for reading in pipeline.readings]


def read_from(made: Mapping[Field, Any], reading: Reading) -> Any:
    """Each field that was made is an array of the shape of its box."""
    array = reading.array
    planes = [
        made[field][
            tuple(slice(a - first, b - first) for (a, b), (first, _) in zip(array.box, field.box))
        ]
        for field in array.fields.values()
    ]
    dims = [array.dimension(axis) for axis in range(len(array.box))]
    channels = [size for dim, size in enumerate(array.shape) if dim not in dims]
    stacked = jnp.stack(planes).reshape(*channels, *planes[0].shape)
    whole = jnp.moveaxis(stacked, range(len(channels), stacked.ndim), dims)
    return whole if reading.op is None else reduced(reading.op, whole, reading.axes)


class _Stage:
    def __init__(
        self,
        pipeline: Pipeline,
        fields: list[Field],
        operands: Sequence[Any],
        made: Mapping[Field, Any],
    ):
        self.pipeline, self.nodes, self.box = pipeline, nodes_of(fields), fields[0].box
        self.operands, self.made = operands, made
        # The kernel's operands: each a field, or the number of an array that is read whole.
        self.numbers: dict[Field | int, int] = {}
        self.types: list[Any] = []

    def run(self, rule: Callable[..., Any]) -> list[Any]:
        def body(read: Reader) -> list[Any]:
            whole = lambda label: read(Tap((), self._number(label.operand.index))).ravel()
            return emit(self.nodes, functools.partial(self._input, read, whole), whole)

        values = trace_body(self.types, body)
        shape = [stop - start for start, stop in self.box]
        kernel, used = make_kernel(shape, list(map(self._extension, self.numbers)), values)
        sources = list(self.numbers)
        return jax.tree.leaves(
            rule(*(self._array(sources[i]) for i in used), kernel=KernelView(kernel))
        )

    def _input(self, read: Reader, whole: Callable[[Any], Any], node: Node) -> Any:
        if isinstance(label := node.params["label"], Parameter):
            return whole(label)[label.element]
        if isinstance(label, Cell):
            spans = tuple(
                Span(axis, self.box[axis][0] + label.offsets[axis] - start)
                for axis, (start, _) in self._held(label.field).items()
            )
            return read(Tap(spans, self._number(label.field)))
        span, (start, stop) = Span(label.axis, self.box[label.axis][0]), self.box[label.axis]
        if not isinstance(label, Below):
            return read(Position((span,)))
        # A kernel's interior is where its tests hold, so that should be the larger side.
        if label.bound - start > stop - label.bound:
            return read(Within((span,), start, label.bound))
        return ~read(Within((span,), label.bound, stop))

    def _number(self, source: Field | int) -> int:
        if source not in self.numbers:
            self.numbers[source] = len(self.types)
            self.types.append(jax.eval_shape(lambda: self._array(source)))
        return self.numbers[source]

    def _held(self, field: Field) -> dict[int, tuple[int, int]]:
        """The range of its array on each axis that it follows. One that wraps is whole."""
        followed = {index.axis for index in field.indices}
        return {
            axis: (0, self.pipeline.shape[axis]) if axis in self.pipeline.wraps else ends
            for axis, ends in enumerate(field.box)
            if field.operand is None or axis in followed
        }

    def _extension(self, source: Field | int) -> Extension:
        axes = () if isinstance(source, int) else self._held(source)
        return tuple(("wrap", "wrap") if a in self.pipeline.wraps else ZERO_FILL for a in axes)

    def _array(self, source: Field | int) -> Any:
        if isinstance(source, int):
            return self.operands[source]
        held = self._held(source)
        box = tuple(source.box[axis] for axis in held)
        array = self.made[source] if source.operand is None else self._loaded(source, held, box)
        widths = [(a - first, last - b, 0) for (a, b), (first, last) in zip(box, held.values())]
        return lax.pad(array, np.zeros((), array.dtype), widths) if np.any(widths) else array

    def _loaded(self, field: Field, axes: Mapping[int, Any], box: Box) -> Any:
        assert field.operand is not None
        array, indices = self.operands[field.operand.index], field.indices
        moving = [index for index in indices if index.axis is not None]
        if [(x.axis, x.stride, x.divisor) for x in moving] == [(axis, 1, 1) for axis in axes]:
            ends = lambda x: slice(*map(x.at, field.box[x.axis]))
            return array[tuple(x.offset if x.axis is None else ends(x) for x in indices)]
        cells: Any = dict(zip(axes, jnp.ix_(*(jnp.arange(*ends) for ends in box))))
        return array[tuple(x.offset if x.axis is None else x.at(cells[x.axis]) for x in indices)]
