"""Makes a sweep of a stencil, by pointing its reads of earlier cells at its results.

A boundary rule can turn a read of an earlier cell into one of a later cell, or the reverse: with
"wrap", `a[1]` at the last cell reads the first, which is new by then. So a tap is cut into pieces,
in each of which its true offset is fixed, and tests of the position choose between them.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._ir.extension import mapped
from jaxstencil._ir.kernel import Kernel, Read, Reader, Span, Tap, Within, box_shape, trace_body
from jaxstencil._ir.sweep import Sweep, is_earlier, make_sweep

MOST_PIECES = 2048


class _Piece(NamedTuple):
    """From cell `start` up to the next piece, a tap reads at `offset`."""

    start: int
    offset: int


def in_place(
    kernel: Kernel, arrays: Sequence[Any], targets: Mapping[int, int], reverse: Sequence[bool]
) -> tuple[Sweep, list[int]]:
    """`targets` has the result that overwrites each of some operands."""
    feeds = {len(arrays) + operand: result for operand, result in targets.items()}
    operands = [*arrays, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)]
    counted = itertools.count(1)

    def at_cell(read: Reader, tap: Tap) -> Any:
        sides = zip(tap.spans, kernel.shape, kernel.extensions[tap.operand])
        pieces = [_pieces(span.start, size, rules) for span, size, rules in sides]

        def chosen(offsets: tuple[int, ...]) -> Any:
            """What is read, once the true offsets along the first axes are known."""
            axis, ahead = len(offsets), [-d if back else d for d, back in zip(offsets, reverse)]
            is_outside = any(d and abs(d) >= size for d, size in zip(offsets, kernel.shape))
            if is_outside or (not is_earlier(ahead) and (any(offsets) or axis == len(pieces))):
                return read(tap)
            if axis < len(pieces):
                options = [chosen((*offsets, piece.offset)) for piece in pieces[axis]]
                return _by_position(
                    read, tap.spans[axis], kernel.shape[axis], pieces[axis], options
                )
            if next(counted) > MOST_PIECES:
                raise ValueError(
                    f"A sweep may read at most {MOST_PIECES} earlier cells. An offset from "
                    "data counts as the whole neighborhood, and a cell that a boundary rule copies "
                    "counts again. Use boundary='constant', or a `lax.scan` over whole rows."
                )
            spans = itertools.starmap(Span, enumerate(offsets))
            return read(Tap(tuple(spans), len(arrays) + tap.operand))

        return chosen(())

    def value(read: Reader, wanted: Read) -> Any:
        if not isinstance(wanted, Tap) or wanted.operand not in targets:
            return read(wanted)
        points = itertools.product(*([Span(s.axis, k) for k in s.offsets] for s in wanted.spans))
        values = [at_cell(read, Tap(spans, wanted.operand)) for spans in points]
        return jnp.stack(values).reshape(box_shape(wanted)) if box_shape(wanted) else values[0]

    body = lambda read: kernel.evaluate({each: value(read, each) for each in kernel.reads})
    values = trace_body(operands, body)
    return make_sweep(kernel.shape, reverse, kernel.extensions, values, feeds, range(len(values)))


def _pieces(offset: int, size: int, rules: tuple[str, str]) -> list[_Piece]:
    if not (offset and size) or (rule := rules[offset > 0]) == "zero":
        return [_Piece(0, offset)]
    cells = np.arange(max(size - offset, 0), size) if offset > 0 else np.arange(min(-offset, size))
    offsets = mapped(cells + offset, size, rule, np) - cells
    changes = np.flatnonzero(np.diff(offsets, prepend=offsets[0] - 1))
    outside = [_Piece(int(cells[k]), int(offsets[k])) for k in changes]
    inside = [_Piece(max(-offset, 0), offset)] * (len(cells) < size)
    return sorted(outside + inside)


def _by_position(
    read: Reader, span: Span, size: int, pieces: Sequence[_Piece], options: Sequence[Any]
) -> Any:
    """Each test holds on the side away from the wall, so all of them do in the interior."""
    order = range(len(pieces)) if span.start > 0 else range(len(pieces))[::-1]
    result = options[order[0]]
    for inner, outer in itertools.pairwise(order):
        if options[outer] is not options[inner]:
            ends = (0, pieces[outer].start) if span.start > 0 else (pieces[inner].start, size)
            result = lax.select(read(Within((Span(span.axis),), *ends)), result, options[outer])
    return result
