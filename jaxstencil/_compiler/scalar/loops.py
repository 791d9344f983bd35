"""Turns the work on a large window into counted loops, so that its code does not grow with it.

No large array is ever made. A reduction pulls the elements that one trip needs through the moves
and elementwise operations behind it, down to reads whose offsets follow the counters. Arrays of
elements have an axis for what is unrolled, and then one for each counter.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxstencil._compiler.scalar import array_ops
from jaxstencil._compiler.scalar.arrays import Nodes, from_list
from jaxstencil._compiler.scalar.scalarize import Scalarizer, check_aval
from jaxstencil._compiler.scalar.shared import MOST_UNROLLED, whole_of
from jaxstencil._ir import elements, graph
from jaxstencil._ir.elements import Applied, Picked, Term
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.kernel import Kernel, Point, Read, Tap, axes_varied, with_spans
from jaxstencil._ir.program import Counter, Node, Place

Counters = tuple[Counter, ...]
# For each element of a reduction that is unrolled, the nodes that summarise some of its terms.
_Summaries = list[tuple[Node, ...]]

_COMBINERS = {**array_ops.REDUCTIONS, "dot_general": "add"}
_ARG_EXTREMES = {"argmax": ("max", "gt"), "argmin": ("min", "lt")}


class _CannotLoop(Exception):
    """A trip would have to index an array that exists only as unrolled code."""


class Looper:
    """Values of more than `most_unrolled` elements get loops, of `per_trip` terms on each trip.

    `shared` gathers what the loops read besides the kernel's operands, and is numbered after them:
    a table of offsets, and then the values that are the same at every cell.
    """

    def __init__(self, scalarizer: Scalarizer, kernel: Kernel, most_unrolled: int, per_trip: int):
        self.s, self.p, self.kernel = scalarizer.sharing(self._address), scalarizer.program, kernel
        self.most_unrolled, self.per_trip = most_unrolled, per_trip
        self.varied = axes_varied(kernel.body)
        self.shared: dict[Value, int] = {}
        self._tables: dict[bytes, int] = {}
        self._known: dict[Value, Any] = {}
        # The results of one step are unrolled together, or a loop would be made for each.
        self._siblings: dict[Step | None, list[Value]] = {}
        for value in self.varied:
            if value.step is not None and len(value.step.avals) > 1:
                self._siblings.setdefault(value.step, []).append(value)
        self._elements = elements.Elements(lambda value: bool(self.varied[value]))
        self._pulled: dict[tuple[Term, Counters], Nodes] = {}

    @property
    def table(self) -> np.ndarray:
        return np.frombuffer(b"".join(self._tables), np.int32)

    def writes(self) -> list[Node]:
        """A "write" of each element of each small result, and a loop of them for a large one."""
        for value in self.varied:
            if self._is_small(value) and value not in self._known:
                self._known[value] = self._noted(self._small(value), value)
        found = []
        for i, value in enumerate(self.kernel.body):
            try:
                if not self._is_small(value):
                    found.append(self._written_by_loops(i, value))
                    continue
            except _CannotLoop:
                pass
            nodes = enumerate(self._unrolled(value).flat)
            found += [self.p.write(node, i, Place(k)) for k, node in nodes]
        return found

    def _is_small(self, value: Value) -> bool:
        size = getattr(value.aval, "size", 0)
        is_table = size > MOST_UNROLLED and not self.varied[whole_of(value)]
        return size <= self.most_unrolled and not is_table

    def _noted(self, nodes: Nodes, value: Value) -> Nodes:
        assert self.s.shared is not None
        return nodes if self.varied[value] else self.s.shared.known_as(nodes, value)

    def _operand(self, value: Value) -> Tap:
        """For a value that is the same at every cell."""
        operand = len(self.kernel.extensions) + 1 + len(self.shared)
        return value.label or Tap((), self.shared.setdefault(value, operand))

    def _address(self, value: Value, element: int) -> Node:
        return self.p.input(Point(self._operand(value), element), value.aval.dtype)

    def _small(self, value: Value) -> Nodes:
        step = value.step
        if step is None or all(map(self._is_small, step.inputs)) or not value.aval.size:
            return self._unrolled(value)
        check_aval(value.aval)
        every = np.arange(value.aval.size)
        try:
            term = self._elements.follow(value, every)
            if isinstance(term, Picked) and term.value is value:
                nodes = self._computed(term, ())
            else:
                nodes = self._pull(term, ())
        except _CannotLoop:
            return self._unrolled(value)
        return nodes.reshape(value.aval.shape)

    def _unrolled(self, value: Value) -> Nodes:
        def leaf(value: Value) -> Any:
            if not value.label.spans and self.s.shared:
                return self.s.shared.array(value)
            check_aval(value.aval)
            every = np.arange(value.aval.size)
            return self._read(value.label, value.aval, every, ()).reshape(value.aval.shape)

        wanted = [value, *self._siblings.get(value.step, ())]
        return self.s.graph(wanted, leaf, self._known)[0]

    def _written_by_loops(self, result: int, value: Value) -> Node:
        numbers = elements.numbered(value.aval.shape)[None]
        counters = tuple(Counter(*each) for each in enumerate(value.aval.shape))
        (node,) = self._pull(self._elements.follow(value, numbers), counters)
        node = self.p.write(node, result, self._place(numbers[0], counters))
        for counter in reversed(counters):
            node = self.p.repeat(counter, node)
        return node

    def _pull(self, term: Term, counters: Counters) -> Nodes:
        if (term, counters) not in self._pulled:
            check_aval(jax.ShapeDtypeStruct((), term.value.aval.dtype))
            if isinstance(term, Applied):
                args = [self._pull(arg, counters) for arg in term.args]
                nodes = self.s.step(elements.reshaped(term.step, args[0].shape), args)[0]
            else:
                nodes = self._picked(term, counters)
            self._pulled[term, counters] = nodes
        return self._pulled[term, counters]

    def _picked(self, term: Picked, counters: Counters) -> Nodes:
        value, lines = term.value, term.elements.reshape(len(term.elements), -1)
        if value.label is not None:
            return self._read(value.label, value.aval, term.elements, counters)
        is_fixed = bool((lines == lines[:, :1]).all())
        if not (is_fixed and value in self._known):
            try:
                return self._computed(term, counters)
            except _CannotLoop:
                if not is_fixed:
                    raise
        return self._unrolled(value).ravel()[lines[:, 0]]

    def _computed(self, term: Picked, counters: Counters) -> Nodes:
        value, step = term.value, term.value.step
        if not self.varied[value]:
            return self._read(self._operand(value), value.aval, term.elements, counters)
        if step is None or not (step.name in _COMBINERS or step.name in _ARG_EXTREMES):
            raise _CannotLoop
        if not elements.reduced_count(step):
            raise _CannotLoop
        operands = elements.reduced(step, term.elements)
        shape = (*term.elements.shape, *self._as_box(operands[0], term.elements.ndim))
        arrays = [x.elements.reshape(shape) for x in operands]
        positions = np.broadcast_to(elements.numbered(shape[term.elements.ndim :]), shape)
        summaries = self._summarised(step, [*arrays, positions], counters)
        return from_list([summary[-1] for summary in summaries], [len(summaries)])

    def _as_box(self, operand: Picked, rank: int) -> tuple[int, ...]:
        """A window that was flattened gets its axes back, so that its offsets need no table."""
        shape = operand.elements.shape[rank:]
        if len(shape) == 1:
            for read in graph.inputs_of([operand.value]):
                if read.label.spans and read.aval.size == shape[0] and read.aval.shape:
                    return read.aval.shape
        return shape or (1,)

    def _summarised(self, step: Step, arrays: list[np.ndarray], counters: Counters) -> _Summaries:
        """`arrays` has the elements of each operand, then their positions in the reduction."""
        done, count = 1 + len(counters), len(arrays[0])
        outer, left = arrays[0].shape[:done], arrays[0].shape[done:]
        budget = max(1, self.per_trip // count)
        if math.prod(left) <= budget:
            flat = [
                np.moveaxis(x.reshape(*outer, -1), -1, 1).reshape(-1, *outer[1:]) for x in arrays
            ]
            return self._of_terms(step, flat, counters, count)
        merged = lambda a, b: [self._merged(step, pair) for pair in zip(a, b)]
        if len(left) == 1 and budget > 1:
            whole = left[0] // budget * budget
            trips = [x[..., :whole].reshape(*outer, -1, budget) for x in arrays]
            summaries = self._summarised(step, trips, counters)
            if whole == left[0]:
                return summaries
            rest = self._summarised(step, [x[..., whole:] for x in arrays], counters)
            return merged(summaries, rest)
        counter, empty = Counter(len(counters), left[0]), self._empty(step)
        parts = len(empty)
        grouped = lambda nodes: [tuple(nodes[i : i + parts]) for i in range(0, len(nodes), parts)]
        trip = self._summarised(step, arrays, (*counters, counter))
        following = lambda state: [x for summary in merged(grouped(state), trip) for x in summary]
        return grouped(self.p.fold(counter, empty * count, following))

    def _of_terms(
        self, step: Step, arrays: list[np.ndarray], counters: Counters, count: int
    ) -> _Summaries:
        p, dtype = self.p, step.avals[0].dtype
        follow = self._elements.follow
        nodes = [self._pull(follow(x, picks), counters) for x, picks in zip(step.inputs, arrays)]
        terms: _Summaries
        if step.name in _ARG_EXTREMES:
            places = [p.input(self._place(each, counters), np.int32) for each in arrays[-1]]
            terms = [(x, p.convert(place, dtype)) for x, place in zip(nodes[0], places)]
        else:
            factors = [[p.convert(x, dtype) for x in each] for each in zip(*nodes)]
            terms = [(array_ops.combine(p, "mul", each, dtype),) for each in factors]
        each = len(terms) // count
        return [self._merged(step, terms[i * each : (i + 1) * each]) for i in range(count)]

    def _empty(self, step: Step) -> list[Node]:
        dtype = step.avals[0].dtype
        if step.name in _COMBINERS:
            return [array_ops.combine(self.p, _COMBINERS[step.name], [], dtype)]
        op, compared = _ARG_EXTREMES[step.name][0], step.inputs[0].aval.dtype
        return [array_ops.combine(self.p, op, [], compared), self.p.constant(0, dtype)]

    def _merged(self, step: Step, summaries: Sequence[tuple[Node, ...]]) -> tuple[Node, ...]:
        if step.name in _COMBINERS:
            terms = [term for (term,) in summaries]
            return (array_ops.combine(self.p, _COMBINERS[step.name], terms, terms[0].dtype),)
        winner = functools.partial(array_ops.winner, self.p, _ARG_EXTREMES[step.name][1])
        return functools.reduce(winner, summaries)

    def _read(self, read: Read, aval: Any, picks: np.ndarray, counters: Counters) -> Nodes:
        offsets, trailing = elements.offsets_of(read, aval, picks)
        nodes = []
        for numbers in zip(*offsets, trailing):
            places = tuple(self._place(each, counters) for each in numbers)
            ends = [(int(each.min()), int(each.max())) for each in numbers]
            spans = [
                span._replace(start=low, size=None if low == high else high - low + 1, spacing=1)
                for span, (low, high) in zip(read.spans, ends)
            ]
            moving = places if any(place.counters for place in places) else ()
            point = Point(with_spans(read, spans), ends[-1][0], moving)
            nodes.append(self.p.input(point, aval.dtype))
        return from_list(nodes, [len(nodes)])

    def _place(self, numbers: np.ndarray, counters: Counters) -> Place:
        """The formula for `numbers`, which have an axis for each counter."""
        first, steps, looked_up = int(numbers.flat[0]), [], list[Counter]()
        for counter in counters:
            differences = np.diff(numbers, axis=len(looked_up))
            if differences.size and np.ptp(differences):
                looked_up.append(counter)
                continue
            if differences.any():
                steps.append((counter, int(differences.flat[0])))
            numbers = numbers.take(0, axis=len(looked_up))
        if not looked_up:
            return Place(first, tuple(steps))
        size = sum(map(len, self._tables)) // 4
        start = self._tables.setdefault((numbers - first).astype(np.int32).tobytes(), size)
        strides = (math.prod(numbers.shape[k + 1 :]) for k in range(len(looked_up)))
        return Place(first, tuple(steps), Place(start, tuple(zip(looked_up, strides))))
