"""The transpose of a kernel, as kernels that gather.

Let `c_t(i)` be the cotangent of tap `t` at cell `i`, which the transposed body gives. The tap read
index `stride * i + offset_t`, so the cotangent of that operand at index `j` is the sum over its
taps of `c_t((j - offset_t) / stride)`, counting only cells that are in the domain. Each such *term*
is evaluated at a shifted cell. A strided operand gets a sum for each phase `j % stride` in use.

An operand that is extended by copies gets its cotangent on the extended range, folded back after.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._base.sizes import ceil_div
from jaxstencil._ir import graph
from jaxstencil._ir.extension import fold
from jaxstencil._ir.graph import Value
from jaxstencil._ir.kernel import (
    ZERO_FILL,
    Extension,
    Kernel,
    Reader,
    Span,
    Tap,
    make_kernel,
    trace_body,
)
from jaxstencil._transforms import derive
from jaxstencil._transforms.adjoint.cell import TermEvaluator
from jaxstencil._transforms.adjoint.evaluate import term_values
from jaxstencil._transforms.adjoint.term import Term
from jaxstencil._transforms.adjoint.weights import weighted, weighted_sum

_WRAP = ("wrap", "wrap")
Run = Callable[[Kernel, Sequence[Any]], Sequence[Any]]


class _Range(NamedTuple):
    """The adjoint's cells along one axis: `count` of them, the first at index `stride * first`."""

    first: int
    count: int  # type: ignore[assignment]
    periodic: bool = False


def transpose(
    kernel: Kernel,
    operands: Sequence[Any],
    linear: Sequence[int],
    cotangents: Sequence[Any | None],
    run: Run,
) -> dict[int, Any]:
    """The cotangents of the `linear` operands, of which only shapes and dtypes are given.

    A cotangent of None is zero, and operands whose cotangent is zero are left out of the result.
    """
    arrays = [*operands, *cotangents]
    extensions = [*kernel.extensions, *((ZERO_FILL,) * len(kept) for kept in kernel.kept)]
    tap_cotangents = transposed_body(kernel, arrays, linear)
    groups = collections.defaultdict(list)
    for operand in sorted({tap.operand for tap in tap_cotangents}):
        groups[_ranges(kernel, operands, operand)].append(operand)

    weights, unweighted = {}, {}
    for tap, value in tap_cotangents.items():
        weights[tap], unweighted[tap] = weighted(value)
    evaluator = TermEvaluator(kernel.shape, arrays, unweighted)
    gathers = [
        _Gather(kernel, ranges, members, weights).traced(evaluator)
        for ranges, members in groups.items()
    ]
    if evaluator.stored:
        first, used = make_kernel(kernel.shape, extensions, evaluator.stored_body())
        arrays += run(first, [arrays[i] for i in used])
        extensions += [(ZERO_FILL,) * len(kernel.shape)] * len(evaluator.stored)
    return {
        operand: cotangent
        for gather in gathers
        for operand, cotangent in gather.results(arrays, extensions, run).items()
    }


def transposed_body(
    kernel: Kernel, arrays: Sequence[Any], linear: Sequence[int]
) -> dict[Tap, Value]:
    """The cotangent of each tap on a linear operand, at one cell."""
    count = len(kernel.extensions)
    dependent = derive.depending_on(kernel.body, set(linear))
    results = [
        i
        for i, value in enumerate(kernel.body)
        if value in dependent and arrays[count + i] is not None
    ]
    outputs = [kernel.body[i] for i in results]
    leaves = [value for value in graph.inputs_of(outputs) if value in dependent]
    if not leaves:
        return {}

    def body(read: Reader) -> Sequence[Any]:
        known: dict[Value, Any] = {}
        residuals = [value for value in graph.ancestors(outputs) if value not in dependent]
        graph.evaluate(residuals, lambda value: read(value.label), known=known)

        def linear_part(*tapped: Any) -> list[Any]:
            leaf = dict(zip(leaves, tapped)).__getitem__
            return graph.evaluate(outputs, leaf, known=dict(known))

        like = [jax.ShapeDtypeStruct(leaf.aval.shape, leaf.aval.dtype) for leaf in leaves]
        cotangents = [read(Tap(tuple(map(Span, kernel.kept[i])), count + i)) for i in results]
        return jax.linear_transpose(linear_part, *like)(cotangents)

    return dict(zip((leaf.label for leaf in leaves), trace_body(arrays, body)))


def _ranges(kernel: Kernel, operands: Sequence[Any], operand: int) -> tuple[_Range, ...]:
    ranges = [_Range(0, size) for size in kernel.shape]
    spans = kernel.taps[operand][0].spans
    for span, size, rules, (low, high) in zip(
        spans, operands[operand].shape, kernel.extensions[operand], kernel.touched(operand)
    ):
        if rules == _WRAP and _is_periodic(kernel, operands, span.axis):
            ranges[span.axis] = _Range(0, size, periodic=True)
            continue
        first = (0 if rules[0] == "zero" else min(low, 0)) // span.stride
        stop = size if rules[1] == "zero" else max(high + 1, size)
        ranges[span.axis] = _Range(first, ceil_div(stop, span.stride) - first)
    return tuple(ranges)


def _is_periodic(kernel: Kernel, operands: Sequence[Any], axis: int) -> bool:
    """Whether the body gives the same at cell `i` and, outside the domain, at `i + size`."""
    size = kernel.shape[axis]
    for read in kernel.reads:
        for position, span in enumerate(read.spans):
            if span.axis != axis:
                continue
            if not isinstance(read, Tap) or span.stride != 1:
                return False
            wraps = kernel.extensions[read.operand][position] == _WRAP
            if operands[read.operand].shape[position] != size or not (
                wraps or span.reach == (0, 0)
            ):
                return False
    return True


@dataclasses.dataclass(frozen=True)
class _Gather:
    """One kernel, for the cotangents of the operands whose adjoints have the same domain."""

    forward: Kernel
    ranges: tuple[_Range, ...]
    members: Sequence[int]
    weights: dict[Tap, float]
    body: Sequence[Value] = ()

    def traced(self, evaluator: TermEvaluator) -> _Gather:
        shape = [each.count for each in self.ranges]
        periodic = {axis for axis, each in enumerate(self.ranges) if each.periodic}
        sums = [(operand, phase) for operand in self.members for phase in self._phases(operand)]
        terms = [self._terms(operand, phase) for operand, phase in sums]

        def body(read: Reader) -> list[Any]:
            value_of = term_values(evaluator, read, shape, periodic, list(itertools.chain(*terms)))
            totals = collections.defaultdict(list)
            for (operand, phase), addends in zip(sums, terms):
                like = evaluator.operands[operand]
                values = [(self.weights[term.tap], value_of[term]) for term in addends]
                values = values or [(1.0, jnp.zeros(like.shape[len(phase) :], like.dtype))]
                totals[operand].append(weighted_sum(values))
            return [jnp.stack(each) if len(each) > 1 else each[0] for each in totals.values()]

        return dataclasses.replace(self, body=trace_body(evaluator.operands, body))

    def results(
        self, arrays: Sequence[Any], extensions: Sequence[Extension], run: Run
    ) -> dict[int, Any]:
        extensions = list(extensions)
        taps = {
            v.label.operand: v.label for v in graph.inputs_of(self.body) if isinstance(v.label, Tap)
        }
        for operand, tap in taps.items():
            extensions[operand] = tuple(
                _WRAP if self.ranges[span.axis].periodic else rules
                for span, rules in zip(tap.spans, extensions[operand])
            )
        kept = [tuple(span.axis for span in self._spans(operand)) for operand in self.members]
        kernel, used = make_kernel(
            [each.count for each in self.ranges], extensions, self.body, kept
        )
        return {
            operand: self._assemble(operand, arrays[operand], sums)
            for operand, sums in zip(self.members, run(kernel, [arrays[i] for i in used]))
        }

    def _spans(self, operand: int) -> tuple[Span, ...]:
        return self.forward.taps[operand][0].spans

    def _residues(self, operand: int) -> list[list[int]]:
        """For each axis, the values of `index % stride` that some tap reads."""
        columns = zip(*(tap.spans for tap in self.forward.taps[operand]))
        return [sorted({k % s.stride for s in column for k in s.offsets}) for column in columns]

    def _phases(self, operand: int) -> list[tuple[int, ...]]:
        return list(itertools.product(*self._residues(operand)))

    def _terms(self, operand: int, phase: tuple[int, ...]) -> list[Term]:
        terms = []
        for tap in self.forward.taps[operand]:
            offsets = [np.array(span.offsets) for span in tap.spans]
            picks = [
                np.flatnonzero(o % s.stride == r) for o, s, r in zip(offsets, tap.spans, phase)
            ]
            if tap in self.weights and all(map(len, picks)):
                shifts = [
                    self.ranges[span.axis].first - offset[pick] // span.stride
                    for span, offset, pick in zip(tap.spans, offsets, picks)
                ]
                terms.append(Term(tap, tuple(picks), tuple(shifts)))
        return terms

    def _assemble(self, operand: int, like: Any, sums: Any) -> Any:
        spans = self._spans(operand)
        rank, strides = len(spans), [span.stride for span in spans]
        if max(strides, default=1) > 1:
            sums = _interleaved(sums, strides, self._residues(operand), like.shape[rank:])
        below = [-self.ranges[span.axis].first * span.stride for span in spans]
        return fold(sums, below, like.shape[:rank], list(self.forward.extensions[operand]))


def _interleaved(
    sums: Any, strides: Sequence[int], residues: Sequence[list[int]], trailing: Sequence[int]
) -> Any:
    """Put each cell's phases at `stride * cell + residue`, with zeros in the places between."""
    rank = len(strides)
    counts = sums.shape[:rank]
    blocks = sums.reshape(*counts, *map(len, residues), *trailing)
    blocks = jnp.moveaxis(blocks, range(rank, 2 * rank), range(1, 2 * rank, 2))
    for axis, stride, used in zip(range(1, 2 * rank, 2), strides, residues):
        if len(used) < stride:
            shape = (*blocks.shape[:axis], stride, *blocks.shape[axis + 1 :])
            places = (*[slice(None)] * axis, np.array(used))
            blocks = jnp.zeros(shape, blocks.dtype).at[places].set(blocks, unique_indices=True)
    return blocks.reshape(*map(operator.mul, counts, strides), *trailing)
