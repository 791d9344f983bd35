"""The tangent and the adjoint of a recurrence, which are recurrences too.

With s' = F(s, x, p) and y = G(s, x, p), the tangent carries ds beside s. It computes s again, so
the operands are the only residuals, and forward mode stores nothing.

The adjoint runs the other way. It carries the cotangent of s and a running sum for that of p, and
puts out the cotangent of x. It cannot carry s backwards, so a pass in the first direction records
those states that its coefficients read. A step that is linear in what is differentiated reads none.
Of a large state, it records only the small values that a step takes from it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxstencil._base.sizes import comparable
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Request, Value
from jaxstencil._ir.jaxprs import of_some
from jaxstencil._ir.recurrence import MOST_IN_REGISTERS, Layout, Recurrence, assemble, collect
from jaxstencil._transforms import custom_rules
from jaxstencil._transforms.sparse_sums import with_sparse_sums

Apply = Callable[[Recurrence, Sequence[Any]], list[Any]]

# A plain sum of more single-precision terms than this may lose half of its digits.
_LONGEST_PLAIN_SUM = 4096


class _Label(NamedTuple):
    """An input of a derived step, named after an operand or an output of the original."""

    role: str
    number: int


def tangent(
    recurrence: Recurrence, primals: Sequence[Any], tangents: Mapping[int, Any], apply: Apply
) -> tuple[list[Any], dict[int, Any]]:
    """The results, and those of their tangents that are not zero."""
    items, count = recurrence.items(primals), len(recurrence.updates)
    perturbed = set(tangents)
    while True:
        updates, derivatives = _tangent_step(recurrence, items, sorted(perturbed))
        reached = {i for i in derivatives if i < count}
        if reached <= perturbed:
            break
        perturbed |= reached

    body = tuple(custom_rules.values_of_graph(recurrence.body, perturbed.__contains__))
    own = dataclasses.replace(recurrence, updates=body[:count], outputs=body[count:])
    values = apply(recurrence if body == recurrence.body else own, primals)

    states = sorted(i for i in perturbed if i < count)
    covered = [i for i in derivatives if i >= count]
    zeros = graph.trace(lambda _: [_zeros(items[i]) for i in states])
    derived, labels = assemble(
        recurrence.domain,
        lambda label: (
            recurrence.layouts[label.number]
            if label.role == "primal" or label.number in tangents
            else ()
        ),
        {
            **{_Label("tangent", i): derivatives.get(i, zero) for i, zero in zip(states, zeros)},
            **{_Label("primal", i): update for i, update in enumerate(updates)},
        },
        [derivatives[i] for i in covered],
        [_Label("tangent", i) for i in states],
    )

    def operand(role: str, number: int) -> Any:
        if role == "primal":
            return primals[number]
        return tangents[number] if number in tangents else _zeros(items[number])

    results = apply(derived, [operand(*label) for label in labels])
    return values, dict([*zip(states, results), *zip(covered, results[len(derived.updates) :])])


def _tangent_step(
    recurrence: Recurrence, items: Sequence[Any], perturbed: Sequence[int]
) -> tuple[list[Value], dict[int, Value]]:
    """The next states, and the tangents of those results of a step that have any."""
    count = len(recurrence.updates)
    inexact = [
        i for i, x in enumerate(recurrence.body) if jnp.issubdtype(x.aval.dtype, jnp.inexact)
    ]

    def step(request: Request) -> list[Any]:
        primals = [request(_Label("primal", i), item) for i, item in enumerate(items)]

        def primal(values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            results = recurrence.step(values)
            return [results[i] for i in inexact], results[:count]

        # Unlike `jax.jvp`, this separates the linear part of each loop and branch, which is what
        # lets the adjoint transpose it.
        _, linear, updates = jax.linearize(
            of_some(primal, primals, perturbed), *(primals[i] for i in perturbed), has_aux=True
        )
        return [*updates, *linear(*(request(_Label("tangent", i), items[i]) for i in perturbed))]

    values = graph.trace(step)
    nonzero = graph.depending_on(values, {_Label("tangent", i) for i in perturbed}.__contains__)
    return values[:count], {i: x for i, x in zip(inexact, values[count:]) if x in nonzero}


def transpose(
    recurrence: Recurrence,
    operands: Sequence[Any],
    unknown: Sequence[int],
    cotangents: Mapping[int, Any],
    apply: Apply,
) -> dict[int, Any]:
    """The cotangents of the `unknown` operands, of which `operands` has only abstract values."""
    domain, count = recurrence.domain, len(recurrence.updates)
    items = recurrence.items(operands)
    linear, dependent = _linear_part(recurrence, unknown)
    states = [i for i in linear if i < count]
    streams = [i for i in linear if domain.axis in recurrence.layouts[i]]
    sums = [i for i in linear if i not in states and i not in streams]
    long = comparable(domain.length) > _LONGEST_PLAIN_SUM
    compensated = [i for i in sums if long and jnp.finfo(items[i].dtype).bits < 64]
    driven = [i for i in cotangents if i >= count and recurrence.body[i] in dependent]
    carried = [
        *(_Label("cotangent", i) for i in states),
        *(_Label("sum", i) for i in sums),
        *(_Label("error", i) for i in compensated),
    ]

    picks = _picks(recurrence, dependent)

    def step(request: Request) -> list[Any]:
        known = {value: request(_Label("pick", k), value.aval) for k, value in enumerate(picks)}
        pulled = _pull_back(recurrence, items, linear, dependent, states + driven, request, known)
        totals, errors = [], []
        for i in sums:
            total = request(_Label("sum", i), items[i])
            totals.append(total + pulled[i])
            if i in compensated:
                lost = _rounding_error(total, pulled[i], totals[-1])
                errors.append(request(_Label("error", i), items[i]) + lost)
        return [*(pulled[i] for i in states), *totals, *errors, *(pulled[i] for i in streams)]

    recordable = {
        _Label("primal", i): Value(x.aval, label=i) for i, x in enumerate(recurrence.updates)
    }
    recordable |= {_Label("pick", k): value for k, value in enumerate(picks)}

    def layout_of(label: _Label) -> Layout:
        if label in recordable:
            return domain.axes
        if label.role == "primal":
            return recurrence.layouts[label.number]
        is_given = label.role == "cotangent" and label.number in cotangents
        return recurrence.result_layouts[label.number] if is_given else ()

    values = with_sparse_sums(graph.trace(step))
    adjoint, labels = assemble(
        dataclasses.replace(domain, reverse=not domain.reverse),
        layout_of,
        dict(zip(carried, values)),
        values[len(carried) :],
        [label for label in carried if label.number in unknown],
        spent=recordable,
    )
    recorded = {label: recordable[label] for label in labels if label in recordable}
    histories = _histories(recurrence, operands, recorded, apply)

    def operand(role: str, number: int) -> Any:
        if role == "primal":
            return operands[number]
        is_given = role == "cotangent" and number in cotangents
        return cotangents[number] if is_given else _zeros(items[number])

    results = apply(adjoint, [histories[x] if x in histories else operand(*x) for x in labels])
    found: dict[int, Any] = {}
    numbers = [*(label.number for label in labels[: len(adjoint.updates)]), *streams]
    for i, result, layout in zip(numbers, results, adjoint.result_layouts):
        if i in unknown:
            part = collect(result, layout, recurrence.layouts[i])
            found[i] = found[i] + part if i in found else part
    return found


def _linear_part(recurrence: Recurrence, unknown: Iterable[int]) -> tuple[list[int], set[Value]]:
    """The operands that are linear in `unknown` at some time, and the values computed from them."""
    linear = set(unknown)
    while True:
        dependent = graph.depending_on(recurrence.body, linear.__contains__)
        reached = {i for i, update in enumerate(recurrence.updates) if update in dependent}
        if reached <= linear:
            return sorted(linear), dependent
        linear |= reached


def _pull_back(
    recurrence: Recurrence,
    items: Sequence[Any],
    linear: Sequence[int],
    dependent: set[Value],
    results: Sequence[int],
    request: Request,
    known: dict[Value, Any],
) -> dict[int, Any]:
    """The cotangents of one step's `linear` items, from those of its `results`."""
    results = [i for i in results if recurrence.body[i] in dependent]
    outputs = [recurrence.body[i] for i in results]
    graph.evaluate(
        [value for value in graph.ancestors(outputs) if value not in dependent],
        lambda value: request(_Label("primal", value.label), items[value.label]),
        known=known,
    )

    def linear_step(given: dict[int, Any]) -> list[Any]:
        return graph.evaluate(outputs, lambda value: given[value.label], known=dict(known))

    transposed = jax.linear_transpose(linear_step, {i: items[i] for i in linear})
    return transposed([request(_Label("cotangent", i), x.aval) for i, x in zip(results, outputs)])[
        0
    ]


def _picks(recurrence: Recurrence, dependent: set[Value]) -> list[Value]:
    """The small values that a step computes straight from a large state that is known."""
    large, picks = set[Value](), []
    for value in graph.ancestors(recurrence.body):
        is_state = value.label is not None and value.label < len(recurrence.updates)
        is_taken = value.step is not None and not large.isdisjoint(value.step.inputs)
        if value not in dependent and (is_state or is_taken):
            if value.aval.size > MOST_IN_REGISTERS:
                large.add(value)
            elif is_taken and value.aval.dtype != jax.dtypes.float0:
                picks.append(value)
    return picks


def _histories(
    recurrence: Recurrence, operands: Sequence[Any], wanted: Mapping[_Label, Value], apply: Apply
) -> dict[_Label, Any]:
    """Some of a step's values, at every step."""
    if not wanted:
        return {}
    recorder, used = assemble(
        recurrence.domain,
        recurrence.layouts.__getitem__,
        dict(enumerate(recurrence.updates)),
        list(wanted.values()),
        (),
    )
    results = apply(recorder, [operands[i] for i in used])
    return dict(zip(wanted, results[len(recorder.updates) :]))


def _rounding_error(first: Any, second: Any, total: Any) -> Any:
    """Exactly what `total = first + second` lost. This is Knuth's two-sum, which is linear."""
    kept = total - first
    return (first - (total - kept)) + (second - kept)


def _zeros(item: Any) -> Any:
    return jnp.zeros(item.shape, item.dtype)
