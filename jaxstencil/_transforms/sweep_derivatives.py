"""The tangent and the adjoint of a sweep, which are sweeps too.

Once its results are known, a sweep is a stencil on them, and the tangent of that is a sweep.

A linear sweep is `y = A y + B x`, where `A` reads only earlier cells. The total cotangent of `y` is
then `t = given + A' t`, a sweep the other way, and that of `x` is `B' t`, a stencil's adjoint. Each
cell works out its own part of `A' t` and hands it on, so its coefficients are computed once.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxstencil._ir import graph
from jaxstencil._ir.kernel import (
    ZERO_FILL,
    Kernel,
    Reader,
    Span,
    Tap,
    make_kernel,
    trace_body,
)
from jaxstencil._ir.sweep import Sweep, make_sweep
from jaxstencil._transforms import derive
from jaxstencil._transforms.adjoint.transposition import Run, transposed_body

Apply = Callable[[Sweep, Sequence[Any]], list[Any]]


def tangent(
    sweep: Sweep, primals: Sequence[Any], tangents: Mapping[int, Any], apply: Apply
) -> tuple[list[Any], dict[int, Any]]:
    """The results, and those of their tangents that are not zero."""
    kernel = sweep.kernel
    avals, perturbed = sweep.operands(list(map(jax.typeof, primals))), sorted(tangents)
    while True:
        derived, sources, covered = derive.tangent(kernel, avals, perturbed)
        reached = [i for i, x in sweep.feeds.items() if x in covered and i not in perturbed]
        if not reached:
            break
        perturbed += reached
    body = derive.values_under_jvp(kernel, perturbed)
    whole, used = make_sweep(
        kernel.shape, sweep.reverse, kernel.extensions, body, sweep.feeds, range(len(body))
    )
    results = apply(whole, [primals[i] for i in used])
    arrays = [*primals, *(results[i] for i in sweep.fed)]
    moved = {k: perturbed[i - len(arrays)] for k, i in enumerate(sources) if i >= len(arrays)}
    feeds = {k: covered.index(sweep.feeds[i]) for k, i in moved.items() if i in sweep.feeds}
    shown = [k for k, result in enumerate(covered) if result < sweep.shown]
    linear, used = make_sweep(
        kernel.shape, sweep.reverse, derived.extensions, derived.body, feeds, shown
    )
    operands = [tangents[moved[k]] if k in moved else arrays[sources[k]] for k in used]
    return results[: sweep.shown], dict(zip(covered, apply(linear, operands)))


def transpose(
    sweep: Sweep,
    arrays: Sequence[Any],
    unknown: Sequence[int],
    cotangents: Mapping[int, Any],
    apply: Apply,
    run: Run,
) -> dict[int, Any]:
    """The cotangents of the `unknown` arrays, of which only abstract values are given."""
    kernel, operands = sweep.kernel, sweep.operands(arrays)
    linear = _linear_operands(sweep, unknown)
    if fixed := [i for i in sweep.feeds if i not in linear]:
        known, used = sweep.showing([sweep.feeds[i] for i in fixed])
        for i, result in zip(fixed, apply(known, [arrays[k] for k in used])):
            operands[i] = result

    own = [i for i in unknown if _is_read_cell_by_cell(kernel, i, arrays[i])]
    spread = [i for i in unknown if i not in own]
    dependent = derive.depending_on(kernel.body, set(spread))
    wanted = [k for k, value in enumerate(kernel.body) if value in dependent]
    adjoint, inputs = _adjoint(sweep, operands, linear, cotangents, own, wanted)
    results = apply(adjoint, inputs)
    found = dict(zip(own, results))
    if wanted:
        stencil, used = make_kernel(
            kernel.shape, kernel.extensions, [kernel.body[k] for k in wanted]
        )
        rest = {i: _zeros(operands[i]) if i in linear else operands[i] for i in used}
        spreading = lambda given: list(run(stencil, [given.get(i, rest[i]) for i in used]))
        pull = jax.linear_transpose(spreading, {i: arrays[i] for i in spread})
        found |= pull(results[len(own) :])[0]
    return found


def _adjoint(
    sweep: Sweep,
    operands: Sequence[Any],
    linear: Sequence[int],
    cotangents: Mapping[int, Any],
    own: Sequence[int],
    wanted: Sequence[int],
) -> tuple[Sweep, list[Any]]:
    """It gives the cotangents of the `own` operands, and the total ones of the `wanted` results."""
    kernel, count = sweep.kernel, len(operands)
    here = tuple(map(Span, range(len(kernel.shape))))
    arrays = [*operands, *(cotangents.get(k, like) for k, like in enumerate(kernel.results))]
    parts = transposed_body(kernel, arrays, linear)
    passed = [tap for tap in parts if tap.operand in sweep.feeds]
    first = len(arrays)
    arrays += [operands[tap.operand] for tap in passed]

    def body(read: Reader) -> list[Any]:
        @functools.cache
        def total(result: int) -> Any:
            terms = [read(Tap(here, count + result))] if result in cotangents else []
            for number, tap in enumerate(passed, first):
                if sweep.feeds[tap.operand] == result:
                    terms.append(
                        read(Tap(tuple(Span(s.axis, -s.start) for s in tap.spans), number))
                    )
            return functools.reduce(operator.add, terms or [_zeros(kernel.body[result].aval)])

        def leaf(value: graph.Value) -> Any:
            is_cotangent = isinstance(value.label, Tap) and value.label.operand >= count
            return total(value.label.operand - count) if is_cotangent else read(value.label)

        taps = [*passed, *(Tap(here, i) for i in own)]
        return [*graph.evaluate([parts[tap] for tap in taps], leaf), *map(total, wanted)]

    values = trace_body(arrays, body)
    adjoint, used = make_sweep(
        kernel.shape,
        [not back for back in sweep.reverse],
        [*kernel.extensions, *[(ZERO_FILL,) * len(here)] * len(kernel.body)],
        values,
        {first + k: k for k in range(len(passed))},
        range(len(passed), len(values)),
    )
    return adjoint, [arrays[i] for i in used]


def _linear_operands(sweep: Sweep, unknown: Sequence[int]) -> list[int]:
    linear, body = set(unknown), sweep.kernel.body
    while True:
        dependent = derive.depending_on(body, linear)
        reached = {i for i, result in sweep.feeds.items() if body[result] in dependent}
        if reached <= linear:
            return sorted(linear)
        linear |= reached


def _is_read_cell_by_cell(kernel: Kernel, operand: int, array: Any) -> bool:
    here = Tap(tuple(map(Span, range(len(kernel.shape)))), operand)
    return kernel.taps[operand] == (here,) and array.shape[: len(here.spans)] == kernel.shape


def _zeros(like: Any) -> Any:
    return jnp.zeros(like.shape, like.dtype)
