"""Follows the elements of a term back to the scalars that they share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._ir import graph, movement
from jaxstencil._ir.constants import Constants
from jaxstencil._ir.elements import indexed, numbered
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.guard import guard, zero_unless
from jaxstencil._ir.kernel import Read, Span, Tap, box_shape, with_spans
from jaxstencil._transforms.adjoint.cell import Cell
from jaxstencil._transforms.adjoint.term import Term, all_of

_DEEPEST_FOLLOWED = 60
_MOST_PIECES = 4

_Later = Callable[[], Any]


class CannotFollow(Exception):
    pass


class Follower:
    """Computes a whole term as one array, whose element `k` comes from the cell at shift `k`.

    Following may fail, so it first only plans: each method returns a function that traces later.
    `elements` gives, for each element of the term, the flat index of the one wanted from a value,
    or -1 where any will do.
    """

    def __init__(self, cell: Cell, term: Term):
        self.cell, self.term, self.evaluator = cell, term, cell.evaluator
        self.fields: set[Value] = set()
        self._planned: dict[tuple[Value, bytes], _Later] = {}
        self._integers = Constants()
        self._dim_of = {span.axis: dim for dim, span in enumerate(term.tap.spans)}
        self._shifts = dict(zip(self._dim_of, np.ix_(*term.shifts)))
        self._moving = {axis for axis, shifts in self._shifts.items() if shifts.any()}
        cotangent = self.evaluator.cotangents[term.tap]
        if cotangent.aval.shape != box_shape(term.tap):
            raise CannotFollow
        sizes = [span.size or 1 for span in term.tap.spans]
        self._plan = self._follow(cotangent, numbered(sizes)[np.ix_(*term.picks)], 0)

    def total(self) -> Any:
        return zero_unless(self._live, jnp.broadcast_to(self._plan(), self.term.shape)).sum()

    @functools.cached_property
    def _live(self) -> Any:
        conditions = []
        for axis in range(len(self.cell.shape)):
            span = self._span(Span(axis), self._shifts.get(axis, np.array(0)))
            inside = self.cell.inside(span)
            conditions.append(None if inside is None else self._spread(inside, [span]))
        return all_of(conditions)

    def _follow(self, value: Value, elements: np.ndarray, depth: int) -> _Later:
        key = value, elements.tobytes()
        if key not in self._planned:
            self._planned[key] = functools.cache(self._plan_value(value, elements, depth))
        return self._planned[key]

    def _plan_value(self, value: Value, elements: np.ndarray, depth: int) -> _Later:
        if self._moving.isdisjoint(self.evaluator.varied[value]):
            return lambda: self._unshifted(value, elements)
        if value.step is None:
            return self._plan_read(value.label, value.aval.shape, elements)
        is_shared = math.prod(self.term.shape) > 1 or len(self.evaluator.owners[value]) > 1
        is_scalar = value.aval.shape == ()
        worth_storing = is_scalar and is_shared and not self.evaluator.is_free[value]
        if not worth_storing and depth < _DEEPEST_FOLLOWED:
            try:
                return self._plan_step(value.step, value.index, elements, depth + 1)
            except CannotFollow:
                if not is_scalar:
                    raise
        if not is_scalar:
            raise CannotFollow
        self.fields.add(value)
        spans = tuple(map(Span, range(len(self.cell.shape))))
        return lambda: self._plan_read(Tap(spans, self.evaluator.field(value)), (), elements)()

    def _plan_step(self, step: Step, index: int, elements: np.ndarray, depth: int) -> _Later:
        aval = step.avals[index]
        numbers = [numbered(x.aval.shape) for x in step.inputs]
        at = lambda table: np.where(elements < 0, -1, np.ravel(table)[elements])
        if movement.is_move(step.name):
            starts = np.cumsum([0, *(each.size for each in numbers)])
            shifted = [np.asarray(each + start) for each, start in zip(numbers, starts)]
            picked = at(movement.move(step.name, shifted, step.eqn.params)[index])
            parts = [
                (x, np.where((picked >= start) & (picked < stop), picked - start, -1))
                for x, start, stop in zip(step.inputs, starts, starts[1:])
            ]
            return self._pieced(parts, depth)
        if step.name == "gather" and (indices := self._integers.of(step.inputs[1])) is not None:
            sources = indexed(step.inputs[0].aval.shape, indices, aval.shape, **step.eqn.params)
            if sources is not None:
                return self._follow(step.inputs[0], at(sources), depth)
        if step.name == "scatter-add" and (sources := self._scattered(step)) is not None:
            base, added = self._follow(step.inputs[0], elements, depth), at(sources)
            if (added < 0).all():
                return base
            updates = self._follow(step.inputs[2], added, depth)
            return lambda: base() + zero_unless(added >= 0, updates())
        is_outer_product = step.name == "dot_general" and aval.ndim == sum(
            x.aval.ndim for x in step.inputs
        )
        if is_outer_product:
            wanted = list(map(at, np.divmod(numbered(aval.shape), numbers[1].size)))
        elif step.name in movement.ELEMENTWISE:
            wanted = [at(np.broadcast_to(each, aval.shape)) for each in numbers]
        else:
            raise CannotFollow
        plans = [self._follow(x, each, depth) for x, each in zip(step.inputs, wanted)]
        if is_outer_product:
            return lambda: plans[0]().astype(aval.dtype) * plans[1]().astype(aval.dtype)
        return lambda: graph.bind_step(step, [plan() for plan in plans])[index]

    def _pieced(self, parts: Sequence[tuple[Value, np.ndarray]], depth: int) -> _Later:
        """Each element comes from one of some values."""
        used = [(x, own) for x, own in parts if (own >= 0).any()]
        if len(used) > _MOST_PIECES:
            raise CannotFollow
        (first, _), *others = [(self._follow(x, own, depth), own >= 0) for x, own in used]
        chosen = lambda value, other: jax.lax.select(other[1], other[0](), value)
        return lambda: functools.reduce(chosen, others, first())

    def _scattered(self, step: Step) -> np.ndarray | None:
        """The update that each element gets, if none gets two."""
        (x, places, updates), params = step.inputs, step.eqn.params
        if (indices := self._integers.of(places)) is None:
            return None
        window_dims, collapsed, _, batch_dims, _ = numbers = params["dimension_numbers"]
        window = (updates.aval.shape[dim] for dim in window_dims)
        sizes = [1 if a in (*collapsed, *batch_dims) else next(window) for a in range(x.aval.ndim)]
        options = {"dimension_numbers": numbers, "slice_sizes": sizes, "mode": params["mode"]}
        if (targets := indexed(x.aval.shape, indices, updates.aval.shape, **options)) is None:
            return None
        sources = np.full(x.aval.size, -1)
        sources[targets.ravel()] = np.arange(targets.size)
        return sources if (sources >= 0).sum() == targets.size else None

    def _unshifted(self, value: Value, elements: np.ndarray) -> Any:
        _, (whole,) = self.cell.at({}, [value], sorted(self.evaluator.varied[value]))
        if value.aval.size == 1:
            picked = jnp.broadcast_to(
                jnp.asarray(whole, value.aval.dtype).reshape(()), self.term.shape
            )
        elif np.array_equal(elements.ravel(), np.arange(value.aval.size)):
            picked = jnp.reshape(whole, self.term.shape)
        else:
            picked = jnp.ravel(whole)[np.where(elements < 0, elements.max(), elements)]
        return picked if value.constant is not None else guard(self._live, picked)

    def _plan_read(self, read: Read, shape: tuple[int, ...], elements: np.ndarray) -> _Later:
        # A scalar is read at every shift.
        matters = elements >= 0 if math.prod(shape) > 1 else np.ones(elements.shape, bool)
        known = np.where(elements < 0, elements.max(), elements)
        indices = list(np.unravel_index(known, shape)) if shape else []
        spans = []
        for span in read.spans:
            offsets = span.start + span.stride * self._shifts.get(span.axis, np.array(0))
            if span.size is not None:
                offsets = offsets + span.spacing * indices.pop(0)
            spans.append(self._span(span, offsets, matters))
        if any(np.ptp(trailing) for trailing in indices):
            raise CannotFollow
        index = tuple(int(trailing.flat[0]) for trailing in indices)

        def later() -> Any:
            value = self.cell.read(with_spans(read, spans))
            return guard(self._live, self._spread(value[(..., *index)] if index else value, spans))

        return later

    def _span(self, like: Span, offsets: np.ndarray, matters: Any = True) -> Span:
        """The span with these offsets, which may change only along its own axis of the term."""
        matters = np.broadcast_to(matters, self.term.shape)
        offsets = np.broadcast_to(offsets, self.term.shape)[matters]
        if not np.ptp(offsets):
            return like._replace(start=int(offsets[0]), size=None, spacing=1)
        if like.axis in self._dim_of:
            places = np.nonzero(matters)[self._dim_of[like.axis]]
            first, last = places.argmin(), places.argmax()
            spacing = int((offsets[last] - offsets[first]) // max(1, places[last] - places[first]))
            start = int(offsets[first] - spacing * places[first])
            if spacing and (offsets == start + spacing * places).all():
                size = self.term.shape[self._dim_of[like.axis]]
                return like._replace(start=start, size=size, spacing=spacing)
        raise CannotFollow

    def _spread(self, value: Any, spans: Sequence[Span]) -> Any:
        dims = [self._dim_of[span.axis] for span in spans if span.size is not None]
        return jax.lax.broadcast_in_dim(value, self.term.shape, dims)
