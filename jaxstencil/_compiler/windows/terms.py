"""Tells the fields, the weights and the scalars apart, among the terms of one reduction."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from jaxstencil._compiler.windows.footprint import Footprint
from jaxstencil._compiler.windows.nodes import Gate
from jaxstencil._ir import elements
from jaxstencil._ir.elements import Applied, Elements, Picked, Term
from jaxstencil._ir.graph import Value
from jaxstencil._ir.kernel import Point, Span, Tap, with_spans


class NoAlgorithm(Exception):
    """The reduction is left to a loop."""


class Window:
    """The window that some terms read, each of which has one axis of elements."""

    def __init__(
        self,
        terms: Sequence[Term],
        rank: int,
        varied: Mapping[Value, frozenset[int]],
        known: Elements,
    ):
        self.known, self._varied = known, varied
        self.reads: dict[Picked, Point] = {}
        offsets: dict[int, np.ndarray] = {}
        strides: dict[int, int] = {}
        for pick in elements.picks_of(terms):
            if pick.value.label is None or is_scalar(pick):
                continue
            read = pick.value.label
            along, trailing = elements.offsets_of(read, pick.value.aval, pick.elements)
            if np.ptp(trailing):
                continue
            spans = []
            for span, own in zip(read.spans, along):
                start, moves = int(own.min()), bool(np.ptp(own))
                if moves and not (
                    np.array_equal(offsets.setdefault(span.axis, own - start), own - start)
                    and strides.setdefault(span.axis, span.stride) == span.stride
                ):
                    raise NoAlgorithm
                spans.append(Span(span.axis, start, 1 if moves else None, stride=span.stride))
            self.reads[pick] = Point(with_spans(read, spans), int(trailing[0]))
        footprint = Footprint.of(rank, offsets, strides) if offsets else None
        if footprint is None:
            raise NoAlgorithm
        self.footprint = footprint
        for pick, point in self.reads.items():
            spans = list(point.read.spans)
            if any(span.axis in offsets and span.size is None for span in spans):
                raise NoAlgorithm
            spans = [Span(s.axis, s.start) if s.size else s for s in spans]
            self.reads[pick] = Point(with_spans(point.read, spans), point.element)

    def is_field(self, term: Term) -> bool:
        picks = elements.picks_of([term])
        return all(x in self.reads or (is_scalar(x) and self._is_shared(x)) for x in picks)

    def is_weight(self, term: Term) -> bool:
        return all(map(self._is_shared, elements.picks_of([term])))

    def _is_shared(self, pick: Picked) -> bool:
        return self._varied[pick.value].isdisjoint(self.footprint.axes)

    def constant(self, term: Term) -> np.ndarray | None:
        """The value of each term, if those are known now."""
        array = None if isinstance(term, Applied) else self.known.constant(term.value)
        return None if array is None else array.ravel()[term.elements]  # type: ignore[union-attr]

    def keep(self, mask: np.ndarray) -> None:
        self.footprint = self.footprint.where(mask)

    def narrowest(self, field: Term) -> tuple[Term, np.dtype]:
        """Without the exact conversions at its end, and the type that its values were read in."""
        if not self.is_field(field):
            raise NoAlgorithm
        while (source := _converted(field)) is not None:
            field = source
        types, constants, pending = set(), [], [field]
        while pending:
            if (source := _converted(term := pending.pop())) is not None:
                pending.append(source)
            elif isinstance(term, Applied) and term.step.name == "select_n":
                pending += term.args[1:]
            elif is_scalar(term) and (constant := self.constant(term)) is not None:
                constants.append(constant[0])
            else:
                types.add(term.value.aval.dtype)
        dtype = types.pop() if len(types) == 1 else field.value.aval.dtype
        fits = dtype.kind in "iu" and all(
            np.iinfo(dtype).min <= x <= np.iinfo(dtype).max and x == int(x) for x in constants
        )
        return field, dtype if fits else field.value.aval.dtype


@dataclasses.dataclass
class Product:
    """The factors of the terms of a sum, by kind."""

    window: Window
    fields: list[Term] = dataclasses.field(default_factory=list)
    gates: list[Gate] = dataclasses.field(default_factory=list)
    weights: list[Term] = dataclasses.field(default_factory=list)
    divisors: list[Term] = dataclasses.field(default_factory=list)
    centred: list[tuple[Term, Picked]] = dataclasses.field(default_factory=list)

    def take(self, term: Term) -> None:
        window, is_float = self.window, term.value.aval.dtype.kind == "f"
        if window.is_field(term):
            return self.fields.append(term)
        name, args = (term.step.name, term.args) if isinstance(term, Applied) else ("", ())
        keeps_type = all(x.value.aval.dtype == term.value.aval.dtype for x in args)
        if name == "mul" and keeps_type:
            self.take(args[0])
            self.take(args[1])
        elif name == "div" and is_float and is_scalar(args[1]) and window.is_weight(args[1]):
            self.take(args[0])
            self.divisors.append(args[1])
        elif window.is_weight(term):
            self.weights.append(term)
        elif _is_square(term):
            self.take(args[0])
            self.take(args[0])
        elif name == "select_n" and args[0].value.aval.dtype == np.bool_:
            zeros = [np.all(window.constant(x) == 0) for x in args[1:]]
            if not any(zeros):
                raise NoAlgorithm
            self._gate(args[0], bool(zeros[0]))
            self.take(args[2 if zeros[0] else 1])
        elif name == "sub" and is_float and window.is_field(args[0]) and is_scalar(args[1]):
            assert isinstance(args[1], Picked)
            self.centred.append((args[0], args[1]))
        else:
            raise NoAlgorithm

    def _gate(self, condition: Term, counts: bool) -> None:
        if (mask := self.window.constant(condition)) is not None:
            self.window.keep(mask == counts)
        elif self.window.is_field(condition):
            self.gates.append((condition, counts))
        elif isinstance(condition, Applied) and condition.step.name == ("and" if counts else "or"):
            for arg in condition.args:
                self._gate(arg, counts)
        else:
            raise NoAlgorithm

    def constant_weights(self) -> tuple[np.ndarray | None, list[Term]]:
        """The product of those that are known, in the shape of the footprint, and the others."""
        values = [self.window.constant(term) for term in self.weights]
        known, footprint = [x for x in values if x is not None], self.window.footprint
        others = [term for term, value in zip(self.weights, values) if value is None]
        if not known:
            return None, others
        return functools.reduce(np.multiply, known)[footprint.terms] * footprint.mask, others


def is_scalar(term: Term) -> bool:
    return isinstance(term, Picked) and not np.ptp(term.elements)


def is_bare(term: Term) -> bool:
    """Whether it is just what a tap reads."""
    return isinstance(term, Picked) and isinstance(term.value.label, Tap)


def _is_square(term: Term) -> bool:
    return isinstance(term, Applied) and (
        term.step.name == "square"
        or (term.step.name == "integer_pow" and term.step.eqn.params["y"] == 2)
    )


def _converted(term: Term) -> Term | None:
    """The operand of a conversion that changes no value."""
    if not (isinstance(term, Applied) and term.step.name == "convert_element_type"):
        return None
    old, new = term.args[0].value.aval.dtype, term.value.aval.dtype
    is_exact = np.can_cast(old, new) and (new.kind != "f" or old.itemsize < 8 or old == new)
    # A kernel reads a narrow integer as an int32, which may then become a float32.
    inner = _converted(term.args[0]) if not is_exact and old.kind in "iu" else None
    if inner is not None and inner.value.aval.dtype.itemsize < 4 <= new.itemsize:
        return inner if np.can_cast(inner.value.aval.dtype, new) else None
    return term.args[0] if is_exact else None
