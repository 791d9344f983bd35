"""The representation of a stencil.

A kernel evaluates one pure function, its body, at every cell of a box, its domain. The body's
inputs are *reads*: taps on the operands, the cell's position, and tests of that position.

The only boundary rules at this level map an index to another index, or to a zero. Every other rule
("skip", `cval`, `Dirichlet`...) is ordinary arithmetic on `Within` reads inside the body, so it is
differentiated with the rest, and a code generator folds it away in the interior.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstencil._base.sizes import ceil_div
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Value
from jaxstencil._ir.program import Place

# The compiler numbers the cells of a window, so its time and memory grow with their count.
MOST_WINDOW_CELLS = 1 << 22


class Span(NamedTuple):
    """Indices along one axis: `stride * cell[axis] + start + spacing * k` for k below `size`.

    With no `size` it is a single index, and adds no axis to the value that is read.
    """

    axis: int
    start: int = 0
    size: int | None = None
    spacing: int = 1
    stride: int = 1

    @property
    def offsets(self) -> range:
        return range(self.start, self.start + self.spacing * (self.size or 1), self.spacing)

    @property
    def reach(self) -> tuple[int, int]:
        ends = self.offsets[0], self.offsets[-1]
        return min(ends), max(ends)

    def touched(self, shape: Sequence[int]) -> tuple[int, int]:
        """The least and greatest index, over a whole domain."""
        low, high = self.reach
        return low, high + self.stride * (shape[self.axis] - 1)


@dataclasses.dataclass(frozen=True)
class Tap:
    """Elements of an operand: a span for each leading axis, and the trailing axes whole."""

    spans: tuple[Span, ...]
    operand: int


@dataclasses.dataclass(frozen=True)
class Position:
    """The indices of its one span, as int32."""

    spans: tuple[Span]


@dataclasses.dataclass(frozen=True)
class Within:
    """Whether `low <= index < high`, for the indices of its one span."""

    spans: tuple[Span]
    low: int
    high: int


Read = Tap | Position | Within

# For each leading axis of an operand, what is read below index 0 and past the end: "zero", "edge",
# "reflect", "symmetric" or "wrap".
Extension = tuple[tuple[str, str], ...]
ZERO_FILL = ("zero", "zero")


@dataclasses.dataclass(frozen=True)
class Point:
    """An input of a scalar program: a read of one cell, and a flat index into its trailing axes.

    One that changes from trip to trip of a fold has `moving` places, and spans that cover them.
    """

    read: Read
    element: int = 0
    moving: tuple[Place, ...] = ()

    @property
    def places(self) -> tuple[Place, ...]:
        """The offset along each span, and then the element."""
        return self.moving or (*(Place(s.start) for s in self.read.spans), Place(self.element))

    @property
    def counters(self) -> frozenset[object]:
        return frozenset().union(*(place.counters for place in self.moving))


def check_window_size(cells: int) -> None:
    if cells > MOST_WINDOW_CELLS:
        raise ValueError(
            f"A window may have at most {MOST_WINDOW_CELLS:,} cells, and this one has {cells:,}. "
            "Split it into a pass along each axis, or use an FFT."
        )


def box_shape(read: Read) -> tuple[int, ...]:
    return tuple(span.size for span in read.spans if span.size is not None)


def with_spans(read: Read, spans: Sequence[Span]) -> Read:
    return dataclasses.replace(read, spans=tuple(spans))  # type: ignore[arg-type]


def read_aval(read: Read, operands: Sequence[Any]) -> jax.ShapeDtypeStruct:
    if isinstance(read, Tap):
        operand = operands[read.operand]
        return jax.ShapeDtypeStruct(
            box_shape(read) + tuple(operand.shape[len(read.spans) :]),
            operand.dtype,
            weak_type=getattr(operand, "weak_type", False),
        )
    return jax.ShapeDtypeStruct(box_shape(read), np.int32 if isinstance(read, Position) else bool)


def interior_of(
    shape: Sequence[int], reads: Iterable[Read], operands: Sequence[Any]
) -> list[tuple[int, int]]:
    """`(start, stop)` on each axis, of the cells where no boundary affects these reads."""
    ranges = [(0, size) for size in shape]
    for read in reads:
        if isinstance(read, Tap):
            bounds = [(0, size) for size in operands[read.operand].shape]
        else:
            bounds = [(read.low, read.high)] if isinstance(read, Within) else []
        for span, ends in zip(read.spans, bounds):
            start, stop = (ceil_div(end - near, span.stride) for near, end in zip(span.reach, ends))
            ranges[span.axis] = max(start, ranges[span.axis][0]), min(stop, ranges[span.axis][1])
    return ranges


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """What a stencil computes, apart from how any back end schedules it.

    Result `i` has the domain's axes in `kept[i]`, being summed over the others, and then the axes
    of `body[i]`. Operands' axes, and kept axes, come in the domain's order.
    """

    shape: tuple[int, ...]
    extensions: tuple[Extension, ...]
    body: tuple[Value, ...]
    kept: tuple[tuple[int, ...], ...]

    @property
    def summed_axes(self) -> tuple[tuple[int, ...], ...]:
        """For each result, the axes of the domain over which its cells' values are summed."""
        axes = range(len(self.shape))
        return tuple(tuple(axis for axis in axes if axis not in kept) for kept in self.kept)

    @functools.cached_property
    def reads(self) -> dict[Read, Any]:
        """Each read that the body uses, with its abstract value."""
        return {value.label: value.aval for value in graph.inputs_of(self.body)}

    @functools.cached_property
    def taps(self) -> tuple[tuple[Tap, ...], ...]:
        """The taps on each operand. Every operand has at least one."""
        taps: list[list[Tap]] = [[] for _ in self.extensions]
        for read in self.reads:
            if isinstance(read, Tap):
                taps[read.operand].append(read)
        return tuple(map(tuple, taps))

    @property
    def operand_axes(self) -> list[tuple[int, ...]]:
        """For each operand, the axes of the domain that its leading axes follow."""
        return [tuple(span.axis for span in taps[0].spans) for taps in self.taps]

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(
                tuple(self.shape[axis] for axis in kept) + value.aval.shape, value.aval.dtype
            )
            for value, kept in zip(self.body, self.kept)
        ]

    def touched(self, operand: int) -> list[tuple[int, int]]:
        """For each leading axis of an operand, the least and greatest index that is read."""
        ranges = [[span.touched(self.shape) for span in tap.spans] for tap in self.taps[operand]]
        return [
            (min(low for low, _ in axis), max(high for _, high in axis)) for axis in zip(*ranges)
        ]

    @property
    def largest_index(self) -> int:
        """The greatest size of any index, or of a bound that one is compared with."""
        ends = [end for read in self.reads for s in read.spans for end in s.touched(self.shape)]
        ends += [end for r in self.reads if isinstance(r, Within) for end in (r.low, r.high)]
        return max(map(abs, [0, *ends, *self.shape]))

    def evaluate(self, values: Mapping[Read, Any]) -> list[Any]:
        """The body at one cell."""
        return graph.evaluate(self.body, lambda value: values[value.label])

    def __repr__(self) -> str:
        cells = sum(math.prod(box_shape(tap)) for taps in self.taps for tap in taps)
        return f"Kernel(shape={self.shape}, taps={cells}, results={len(self.body)})"


Reader = Callable[[Read], Any]


def trace_body(operands: Sequence[Any], fun: Callable[[Reader], Sequence[Any]]) -> list[Value]:
    """Trace `fun(read)`. It may append to `operands`, of which only shapes and dtypes are used."""
    return graph.trace(lambda request: fun(lambda read: request(read, read_aval(read, operands))))


def make_kernel(
    shape: Sequence[int],
    extensions: Sequence[Extension],
    body: Sequence[Value],
    kept: Sequence[tuple[int, ...]] | None = None,
) -> tuple[Kernel, list[int]]:
    """A kernel on just the operands that `body` reads, and the indices of those operands."""
    labels = [value.label for value in graph.inputs_of(body)]
    used = sorted({read.operand for read in labels if isinstance(read, Tap)})
    renumbered = {old: new for new, old in enumerate(used)}
    if used != list(range(len(used))):
        body = graph.relabel(
            body,
            lambda read: (
                Tap(read.spans, renumbered[read.operand]) if isinstance(read, Tap) else read
            ),
        )
    if kept is None:
        kept = [tuple(range(len(shape)))] * len(body)
    return Kernel(tuple(shape), tuple(extensions[i] for i in used), tuple(body), tuple(kept)), used


def axes_varied(body: Sequence[Value]) -> dict[Value, frozenset[int]]:
    """The axes of the domain along which each value may change from cell to cell."""
    varied: dict[Value, frozenset[int]] = {}
    for value in graph.ancestors(body):
        if value.step is not None:
            varied[value] = frozenset().union(*(varied[x] for x in value.step.inputs))
        else:
            spans = () if value.label is None else value.label.spans
            varied[value] = frozenset(span.axis for span in spans)
    return varied
