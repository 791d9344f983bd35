"""Brings the taps that lie far outside a small array nearer, where they read the same values.

An adjoint is computed on the box that the taps touch, so its cost would grow with their offsets.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstencil._ir.extension import period_of
from jaxstencil._ir.kernel import ZERO_FILL, Kernel, Read, Reader, Span, Tap, box_shape, trace_body

# A box that grows by no more than this at each side costs less than taking windows apart would.
_NEAR = 16
# A window with more cells than this, and no gaps, is kept whole for the sake of its reductions.
_MOST_TAKEN_APART = 256


def with_near_taps(kernel: Kernel, operands: Sequence[Any]) -> Kernel:
    def sides(tap: Tap) -> Iterator[tuple[Span, Any, tuple[str, str]]]:
        return zip(tap.spans, operands[tap.operand].shape, kernel.extensions[tap.operand])

    def near_spans(tap: Tap) -> Iterator[list[Span]]:
        for span, size, rules in sides(tap):
            yield [_nearest(span, at, kernel.shape[span.axis], size, rules) for at in span.offsets]

    far = {
        tap
        for tap in itertools.chain(*kernel.taps)
        for span, size, rules in sides(tap)
        if rules != ZERO_FILL and max(map(abs, span.reach)) > max(3 * size, _NEAR)
    }

    def value(read: Reader, wanted: Read) -> Any:
        if not isinstance(wanted, Tap) or wanted not in far:
            return read(wanted)
        if math.prod(box_shape(wanted)) > _MOST_TAKEN_APART and all(
            abs(span.spacing) == 1 for span in wanted.spans
        ):
            moved = [_moved(s, kernel.shape[s.axis], *side) for s, *side in sides(wanted)]
            return read(Tap(tuple(moved), wanted.operand))
        points = list(itertools.product(*near_spans(wanted)))
        numbers = {spans: number for number, spans in enumerate(dict.fromkeys(points))}
        values = [read(Tap(spans, wanted.operand)) for spans in numbers]
        if not box_shape(wanted):
            return values[0]
        return jnp.stack(values)[np.reshape([numbers[x] for x in points], box_shape(wanted))]

    if not far or 0 in kernel.shape:
        return kernel
    body = lambda read: kernel.evaluate({each: value(read, each) for each in kernel.reads})
    return dataclasses.replace(kernel, body=tuple(trace_body(operands, body)))


def _moved(span: Span, cells: Any, size: Any, rules: tuple[str, str]) -> Span:
    inner = min(max(0, span.reach[0]), span.reach[1])
    shift = _nearest(span, inner, cells, size, rules).start - inner
    return span._replace(start=span.start + shift)


def _nearest(span: Span, offset: int, cells: Any, size: Any, rules: tuple[str, str]) -> Span:
    """One index, moved by whole periods while every cell's read stays past the same end."""
    if isinstance(size, int):
        above, below = offset - size, -1 - offset - span.stride * (cells - 1)
        if above > 0:
            offset -= above - above % period_of(rules[1], size)
        elif below > 0:
            offset += below - below % period_of(rules[0], size)
    return Span(span.axis, offset, stride=span.stride)
