"""The batched kernel and the tangent kernel."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import jax
import numpy as np

from jaxstencil._ir import graph
from jaxstencil._ir.kernel import (
    ZERO_FILL,
    Kernel,
    Read,
    Reader,
    Span,
    Tap,
    make_kernel,
    trace_body,
    with_spans,
)
from jaxstencil._ir.sweep import Sweep
from jaxstencil._transforms import custom_rules


def batch(kernel: Kernel, size: int, batched: Sequence[bool]) -> Kernel:
    """Add a leading axis to the domain, to every result, and to the `batched` operands."""

    def moved(read: Read) -> Read:
        spans = [span._replace(axis=span.axis + 1) for span in read.spans]
        gains_axis = isinstance(read, Tap) and batched[read.operand]
        return with_spans(read, [Span(0), *spans] if gains_axis else spans)

    return Kernel(
        (size, *kernel.shape),
        tuple((ZERO_FILL, *rules) if b else rules for rules, b in zip(kernel.extensions, batched)),
        tuple(graph.relabel(kernel.body, moved)),
        tuple((0, *(axis + 1 for axis in kept)) for kept in kernel.kept),
    )


def batch_sweep(sweep: Sweep, size: int, batched: Sequence[bool]) -> Sweep:
    """`batched` is for the arrays. Every result gains the axis, and so do the reads of it."""
    kernel = batch(sweep.kernel, size, [*batched, *[True] * len(sweep.fed)])
    return Sweep(kernel, (False, *sweep.reverse), sweep.fed, sweep.shown)


def tangent(
    kernel: Kernel, operands: Sequence[Any], perturbed: Sequence[int]
) -> tuple[Kernel, list[int], list[int]]:
    """The kernel for the tangents of the results that depend on the `perturbed` operands.

    Its operands are drawn from the primals followed by the tangents. Returns the kernel, the
    indices of the operands that it reads, and the indices of the results that it covers.
    """
    taps = [tap for operand in perturbed for tap in kernel.taps[operand]]
    tangent_of = {operand: len(operands) + i for i, operand in enumerate(perturbed)}
    inexact = [
        i
        for i, value in enumerate(kernel.body)
        if jax.dtypes.issubdtype(value.aval.dtype, np.inexact)
    ]

    def body(read: Reader) -> list[Any]:
        values = {each: read(each) for each in kernel.reads}

        def primal(*tapped: Any) -> list[Any]:
            results = kernel.evaluate({**values, **dict(zip(taps, tapped))})
            return [results[i] for i in inexact]

        # Unlike `jax.jvp`, this separates the linear part of each loop and branch, which is
        # what lets the adjoint transpose it.
        _, linear = jax.linearize(primal, *(values[tap] for tap in taps))
        return linear(*(read(Tap(tap.spans, tangent_of[tap.operand])) for tap in taps))

    values = trace_body([*operands, *(operands[i] for i in perturbed)], body)
    nonzero = depending_on(values, set(tangent_of.values()))
    covered = [i for i, value in zip(inexact, values) if value in nonzero]
    derived, used = make_kernel(
        kernel.shape,
        [*kernel.extensions, *(kernel.extensions[i] for i in perturbed)],
        [value for value in values if value in nonzero],
        [kernel.kept[i] for i in covered],
    )
    return derived, used, covered


def values_under_jvp(kernel: Kernel, perturbed: Container[int]) -> Sequence[graph.Value]:
    """The body that gives the results that go with `tangent`."""
    return custom_rules.values_of_graph(
        kernel.body, lambda read: isinstance(read, Tap) and read.operand in perturbed
    )


def depending_on(body: Sequence[graph.Value], operands: set[int]) -> set[graph.Value]:
    """The values in a body that are computed from taps on these operands."""
    return graph.depending_on(body, lambda read: isinstance(read, Tap) and read.operand in operands)
