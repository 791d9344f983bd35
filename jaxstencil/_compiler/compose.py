"""One kernel in place of two, where the second reads the results of the first.

Each tap on such a result becomes the first body again, at a shifted cell. Where that cell is
outside the first domain, the second kernel's boundary rule says which shift to use in its place.
The value there is computed and discarded, so the result is not for taking derivatives of.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxstencil._ir import graph, movement
from jaxstencil._ir.extension import period_of
from jaxstencil._ir.kernel import (
    Kernel,
    Read,
    Reader,
    Span,
    Tap,
    Within,
    axes_varied,
    box_shape,
    make_kernel,
    trace_body,
    with_spans,
)
from jaxstencil._transforms import adjoint

# Storing a field and reading it back costs about as much as this many additions for each cell.
_MOST_RECOMPUTED = 64
_MOST_CELLS_OUTSIDE = 4
_CHEAP = frozenset(
    "abs add add_any eq ge gt integer_pow le lt max min mul ne neg square sub".split()
)
_FREE = frozenset("and convert_element_type jaxstencil_guard not or select_n".split())
_COST_OF_OTHERS = 8
_WRAP = ("wrap", "wrap")


def compose(
    second: Kernel, first: Kernel, results: Mapping[int, int], operands: Sequence[Any]
) -> tuple[Kernel, list[int]] | None:
    """`results` maps operands of `second` to results of `first`.

    `operands` has those of `second` and then those of `first`. Returns a kernel and the indices of
    the operands that it reads, or None if the two are better, or only possible, apart.
    """
    taps = [tap for operand in results for tap in second.taps[operand]]
    rank, count = len(first.shape), len(second.extensions)
    strides = {tuple(span.stride for span in tap.spans) for tap in taps}
    if len(second.shape) != rank or len(strides) > 1 or any(len(t.spans) != rank for t in taps):
        return None
    if any(len(first.kept[result]) < rank for result in results.values()):
        return None
    (stride,) = strides
    offsets = {o for tap in taps for o in itertools.product(*(s.offsets for s in tap.spans))}
    if (len(offsets) / math.prod(stride) - 1) * _cost(first) > _MOST_RECOMPUTED:
        return None
    periodic = set()
    for operand, axis in itertools.product(results, range(rank)):
        rules, (low, high) = second.extensions[operand][axis], second.touched(operand)[axis]
        outside = max(-low, high + 1 - first.shape[axis])
        if outside > 0 and "wrap" in rules:
            if rules != _WRAP or not adjoint.is_periodic(first, operands[count:], axis):
                return None
            periodic.add(axis)
        elif outside > _MOST_CELLS_OUTSIDE and set(rules) != {"zero"}:
            return None
    extensions = [
        tuple(_WRAP if s.axis in periodic else rules for s, rules in zip(each[0].spans, extension))
        for each, extension in zip(first.taps, first.extensions)
    ]

    def body(read: Reader) -> list[Any]:
        cell = _Cell(second, first, results, stride, read)
        return second.evaluate({each: cell.value(each) for each in second.reads})

    traced = trace_body(operands, body)
    return make_kernel(second.shape, [*second.extensions, *extensions], traced, second.kept)


def _cost(kernel: Kernel) -> int:
    steps = {v.step for v, axes in axes_varied(kernel.body).items() if v.step and axes}
    total = sum(
        max(aval.size for aval in (*step.avals, *(x.aval for x in step.inputs)))
        * (1 if step.name in _CHEAP or step.name.startswith(("reduce", "dot")) else _COST_OF_OTHERS)
        for step in steps
        if step.name not in _FREE and not movement.is_move(step.name)
    )
    return max(total, 1)


@dataclasses.dataclass
class _Cell:
    """One cell of the second kernel, while the merged body is traced."""

    second: Kernel
    first: Kernel
    results: Mapping[int, int]
    strides: tuple[int, ...]
    read: Reader
    _shifted: dict[tuple[int, ...], list[Any]] = dataclasses.field(default_factory=dict)

    def value(self, read: Read) -> Any:
        if not isinstance(read, Tap) or read.operand not in self.results:
            return self.read(read)
        offsets = itertools.product(*(span.offsets for span in read.spans))
        points = [self._extended(read.operand, each, 0) for each in offsets]
        if not box_shape(read):
            return points[0]
        return jnp.stack(points).reshape(box_shape(read) + points[0].shape)

    def _extended(self, operand: int, offsets: tuple[int, ...], axis: int) -> Any:
        """An operand at these offsets, with its boundary rules applied from `axis` on."""
        if axis == len(offsets):
            return self._first_at(offsets)[self.results[operand]]
        value = self._extended(operand, offsets, axis + 1)
        rules = self.second.extensions[operand][axis]
        size, cells, stride = self.first.shape[axis], self.second.shape[axis], self.strides[axis]
        low, high = (min(max(-((offsets[axis] - end) // stride), 0), cells) for end in (0, size))
        # From the inside outwards, so that each test is true in the interior.
        sides = reversed(range(low)), range(high, cells)
        for is_high, (rule, outside) in enumerate(zip(rules, sides)):
            for cell in outside if rule != "wrap" else ():
                bounds = (0, cell) if is_high else (cell + 1, cells)
                is_further_in = self.read(Within((Span(axis),), *bounds))
                if rule == "zero":
                    value = lax.select(is_further_in, value, lax.full_like(value, 0))
                    break
                shift = _source(stride * cell + offsets[axis], size, rule) - stride * cell
                moved = (*offsets[:axis], shift, *offsets[axis + 1 :])
                value = lax.select(is_further_in, value, self._extended(operand, moved, axis + 1))
        return value

    def _first_at(self, offsets: tuple[int, ...]) -> list[Any]:
        if offsets in self._shifted:
            return self._shifted[offsets]

        def leaf(value: graph.Value) -> Any:
            read = value.label
            if isinstance(read, Tap):
                read = Tap(read.spans, len(self.second.extensions) + read.operand)
            spans = [
                s._replace(
                    start=s.start + s.stride * offsets[s.axis],
                    stride=s.stride * self.strides[s.axis],
                )
                for s in read.spans
            ]
            return self.read(with_spans(read, spans))

        body = self.first.body
        values = graph.evaluate(body, leaf)
        self._shifted[offsets] = [jnp.asarray(x, v.aval.dtype) for x, v in zip(values, body)]
        return self._shifted[offsets]


def _source(index: int, size: int, rule: str) -> int:
    """`extension.source_index`, for an index that is known."""
    if rule == "edge" or size == 1:
        return min(max(index, 0), size - 1)
    period = period_of(rule, size)
    return min(index % period, period - (rule == "symmetric") - index % period)
