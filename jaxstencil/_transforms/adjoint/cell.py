"""What the ways of evaluating an adjoint's terms share: stored fields, and shifted cells."""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxstencil._ir import graph
from jaxstencil._ir.graph import Value
from jaxstencil._ir.guard import evaluate_guarded, zero_unless
from jaxstencil._ir.kernel import Reader, Span, Tap, Within, axes_varied, trace_body, with_spans
from jaxstencil._transforms.adjoint.term import Term, all_of

FREE = frozenset({"and", "or", "not", "select_n", "jaxstencil_guard", "convert_element_type"})

# What a first stencil stores: a value, or one element of it.
_Stored = tuple[Value, tuple[int, ...]]


class TermEvaluator:
    """Adds an entry to `operands` for each field that it asks to be `stored`."""

    def __init__(self, shape: Sequence[int], operands: Sequence[Any], cotangents: dict[Tap, Value]):
        self.shape = tuple(shape)
        self.operands = list(operands)
        self.cotangents = cotangents
        self.varied = axes_varied(list(cotangents.values()))
        self.stored: dict[_Stored, int] = {}
        self.owners = _count_owners(list(cotangents.values()))
        self.is_free: dict[Value, bool] = {}
        for value in self.varied:
            step = value.step
            self.is_free[value] = (
                step is None
                or not self.varied[value]
                or (step.name in FREE and all(self.is_free[x] for x in step.inputs))
            )

    def stored_body(self) -> list[Value]:
        def body(read: Reader) -> list[Any]:
            values = graph.evaluate([value for value, _ in self.stored], lambda v: read(v.label))
            return [_element(x, index) for x, (_, index) in zip(values, self.stored)]

        return trace_body(self.operands, body)

    def field(self, value: Value, index: tuple[int, ...] = ()) -> int:
        """The operand that holds this value, or this element of it, at every cell."""
        if (value, index) not in self.stored:
            self.stored[value, index] = len(self.operands)
            shape = self.shape + value.aval.shape[len(index) :]
            self.operands.append(jax.ShapeDtypeStruct(shape, value.aval.dtype))
        return self.stored[value, index]


def _count_owners(outputs: Sequence[Value]) -> dict[Value, set[int]]:
    """Which outputs need each value. Counting stops at two."""
    owners: dict[Value, set[int]] = collections.defaultdict(set)
    for index, value in enumerate(outputs):
        owners[value].add(index)
    for value in reversed(graph.ancestors(outputs)):
        for argument in value.step.inputs if value.step else ():
            if len(owners[argument]) < 2:
                owners[argument] |= owners[value]
    return owners


def _element(x: Any, index: tuple[int, ...]) -> Any:
    return jnp.asarray(x)[index] if index else x


@dataclasses.dataclass
class Cell:
    """One cell of an adjoint's domain, while its body is traced."""

    evaluator: TermEvaluator
    read: Reader
    shape: tuple[int, ...]
    periodic: set[int]

    def inside(self, span: Span) -> Any:
        """Whether the forward domain holds the shifted cells, or None if it always does."""
        low, high = span.touched(self.shape)
        size = self.evaluator.shape[span.axis]
        if span.axis in self.periodic or (low >= 0 and high < size):
            return None
        return self.read(Within((span,), 0, size))

    def recompute(self, terms: Sequence[Term]) -> dict[Term, Any]:
        wanted = collections.defaultdict(list)
        for term in terms:
            for index, shift in term.points():
                wanted[shift].append((term, index))
        addends = collections.defaultdict(list)
        for shift, elements in wanted.items():
            outputs = [self.evaluator.cotangents[term.tap] for term, _ in elements]
            live, values = self.at(dict(shift), outputs, range(len(self.shape)))
            for (term, index), value in zip(elements, values):
                addends[term].append(zero_unless(live, _element(value, index)))
        return {term: functools.reduce(operator.add, addends[term]) for term in terms}

    def at(
        self, shift: dict[int, int], outputs: Sequence[Value], axes: Iterable[int]
    ) -> tuple[Any, list[Any]]:
        """Whether the shifted cell is in the forward domain along `axes`, and `outputs` there."""

        def shifted(value: Value) -> Any:
            spans = [
                span._replace(start=span.start + span.stride * shift.get(span.axis, 0))
                for span in value.label.spans
            ]
            return self.read(with_spans(value.label, spans))

        inside = {axis: self.inside(Span(axis, shift.get(axis, 0))) for axis in axes}
        tested = frozenset(axis for axis, condition in inside.items() if condition is not None)
        live = all_of(list(inside.values()))
        return live, evaluate_guarded(outputs, shifted, live, self.evaluator.varied, tested)

    def from_stored_elements(self, term: Term) -> Any:
        addends = []
        for index, shift in term.points():
            spans = tuple(Span(axis, dict(shift).get(axis, 0)) for axis in range(len(self.shape)))
            field = self.evaluator.field(self.evaluator.cotangents[term.tap], index)
            addends.append(self.read(Tap(spans, field)))
        return functools.reduce(operator.add, addends)
