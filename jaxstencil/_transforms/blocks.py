"""A kernel on one block of its domain.

The block is treated as a whole domain, with the kernel's boundary rules at both of its ends. Where
an end is really a seam between blocks, that spoils the cells within the kernel's *width* of it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._ir import graph
from jaxstencil._ir.extension import extend
from jaxstencil._ir.kernel import (
    ZERO_FILL,
    Kernel,
    Position,
    Read,
    Reader,
    Span,
    Tap,
    Within,
    make_kernel,
    trace_body,
    with_spans,
)


@dataclasses.dataclass(frozen=True)
class Extent:
    """`size` cells along one axis, from global index `start`. Those in `owned` count in sums.

    On an axis that wraps, a block may go past either end of the domain.
    """

    size: int
    start: Any
    owned: tuple[Any, Any]

    def is_owned(self, index: Any) -> Any:
        return (index >= self.owned[0]) & (index < self.owned[1])


Block = Mapping[int, Extent]


def reach(kernel: Kernel, axis: int) -> int:
    """How much further from a seam the results are spoiled than the operands."""
    spans = [span for read, span in _spans_along(kernel, axis) if isinstance(read, Tap)]
    return max((abs(offset) for span in spans for offset in span.reach), default=0)


def width(kernel: Kernel, axis: int) -> int:
    """A test of the position belongs to the end that its bound is nearer to."""
    widths, size = [reach(kernel, axis)], kernel.shape[axis]
    for read, span in _spans_along(kernel, axis):
        if isinstance(read, Within):
            low, high = span.reach
            widths += [b - low if 2 * b <= size else size - b + high for b in (read.low, read.high)]
    return max(widths)


def end_rules(kernel: Kernel, axis: int) -> set[str]:
    """Whether what happens at the ends of an axis is to "wrap", or something "local", or both."""
    rules = set()
    for read, span in _spans_along(kernel, axis):
        if isinstance(read, Within):
            rules.add("local")
        elif isinstance(read, Tap):
            sides = kernel.extensions[read.operand][read.spans.index(span)]
            crossed = span.reach[0] < 0, span.reach[1] > 0
            rules |= {"wrap" if x == "wrap" else "local" for x, c in zip(sides, crossed) if c}
    return rules


def is_strided(kernel: Kernel, axis: int) -> bool:
    return any(span.stride != 1 for _, span in _spans_along(kernel, axis))


def is_aligned(kernel: Kernel, operands: Sequence[Any], axis: int) -> bool:
    """Whether the operands and the domain can be cut at the same places along an axis."""
    return len(end_rules(kernel, axis)) < 2 and all(
        size == kernel.shape[axis]
        for taps, operand in zip(kernel.taps, operands)
        for span, size in zip(taps[0].spans, operand.shape)
        if span.axis == axis
    )


def aligned(
    kernel: Kernel, arrays: Sequence[Any], axis: int, unit: int
) -> tuple[Kernel, list[Any]]:
    """With the operands extended along an axis, and the domain too, to a multiple of `unit`."""
    places = {
        i: k
        for i, taps in enumerate(kernel.taps)
        for k, s in enumerate(taps[0].spans)
        if s.axis == axis
    }
    touched = [kernel.touched(i)[k] for i, k in places.items()]
    below = max([0, *(-low for low, _ in touched)])
    size = below + max([kernel.shape[axis], *(high + 1 for _, high in touched)])
    size += -size % unit
    arrays, extensions = list(arrays), list(map(list, kernel.extensions))
    for i, k in places.items():
        above = size - below - arrays[i].shape[k]
        longer = extend(arrays[i], k, below, max(above, 0), extensions[i][k])
        arrays[i], extensions[i][k] = jax.lax.slice_in_dim(longer, 0, size, axis=k), ZERO_FILL

    def moved(read: Read) -> Read:
        shift = below if isinstance(read, Tap) else 0
        spans = [s._replace(start=s.start + shift) if s.axis == axis else s for s in read.spans]
        return with_spans(read, spans)

    shape = (*kernel.shape[:axis], size, *kernel.shape[axis + 1 :])
    body = tuple(graph.relabel(kernel.body, moved))
    return Kernel(shape, tuple(map(tuple, extensions)), body, kernel.kept), arrays


def on_block(kernel: Kernel, arrays: Sequence[Any], block: Block) -> tuple[Kernel, list[Any]]:
    """`arrays` are the block's parts of the operands. Positions stay those of the whole domain."""
    numbers = [x for extent in block.values() for x in (extent.start, *extent.owned)]
    operands = [*arrays, jnp.stack([jnp.asarray(x, jnp.int32) for x in numbers])]

    def body(read: Reader) -> list[Any]:
        found = iter(read(Tap((), len(arrays))))
        extents = {
            axis: Extent(extent.size, next(found), (next(found), next(found)))
            for axis, extent in block.items()
        }

        def local(each: Read) -> Any:
            if isinstance(each, Tap) or (span := each.spans[0]).axis not in block:
                return read(each)
            size, extent = kernel.shape[span.axis], extents[span.axis]
            if isinstance(each, Within):
                bounds = (
                    b if 2 * b <= size else b - size + extent.size for b in (each.low, each.high)
                )
                return read(Within(each.spans, *bounds))
            cell = (read(Position((Span(span.axis),))) + extent.start) % size
            return cell + (np.array(span.offsets, np.int32) if span.size else span.start)

        results = kernel.evaluate({each: local(each) for each in kernel.reads})
        results = [jnp.asarray(x, value.aval.dtype) for x, value in zip(results, kernel.body)]
        for i, summed in enumerate(kernel.summed_axes):
            for axis in extents.keys() & summed:
                is_owned = extents[axis].is_owned(read(Position((Span(axis),))))
                results[i] = jnp.where(is_owned, results[i], jnp.zeros_like(results[i]))
        return results

    shape = [block[axis].size if axis in block else size for axis, size in enumerate(kernel.shape)]
    extensions = [*kernel.extensions, ()]
    smaller, used = make_kernel(shape, extensions, trace_body(operands, body), kernel.kept)
    return smaller, [operands[i] for i in used]


def _spans_along(kernel: Kernel, axis: int) -> list[tuple[Read, Span]]:
    return [(read, span) for read in kernel.reads for span in read.spans if span.axis == axis]
