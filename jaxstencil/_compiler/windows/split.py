"""Splits a kernel into passes: those of each large reduction, and then one for the rest."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._base.sizes import ceil_div, steps_of
from jaxstencil._compiler.scalar.stencil import opened
from jaxstencil._compiler.windows import networks, nodes, summaries, weighing
from jaxstencil._compiler.windows.footprint import Footprint
from jaxstencil._compiler.windows.keys import key_of, value_of
from jaxstencil._compiler.windows.merging import Merger
from jaxstencil._compiler.windows.passes import Passes, Run, shifted
from jaxstencil._compiler.windows.recognise import Recogniser
from jaxstencil._ir import elements, graph
from jaxstencil._ir.elements import Picked, Term
from jaxstencil._ir.graph import Value
from jaxstencil._ir.guard import guard
from jaxstencil._ir.kernel import Kernel, Reader, Span, Within

# `select(keys, footprint, ranks, indices)` gives the key of each rank in each window, or its flat
# index in `keys`. A rank is an int, or an array with one for each window. Equal keys keep order.
Select = Callable[[Any, Footprint, Sequence[Any], bool], list[Any]]
# Traces the value of a reduction at one cell.
_Result = Callable[["Cell"], Any]
_MOST_SPREADS_TOGETHER = 3


def in_passes(
    kernel: Kernel,
    arrays: Sequence[Any],
    run: Run,
    select: Select,
    note: Callable[[str], None],
    *,
    has_loops: bool,
) -> list[Any]:
    passes = Passes(arrays, kernel.extensions, run, has_loops=has_loops)
    return Splitter(Recogniser(opened(kernel)), passes, select, note).results()


class Cell:
    """Traces the values of the kernel, taking each large reduction from its passes."""

    def __init__(self, splitter: Splitter, read: Reader):
        self.read, self._splitter = read, splitter
        self._known: dict[Value, Any] = {}

    def values(self, values: Sequence[Value]) -> list[Any]:
        results = self._splitter.traced
        for value in graph.ancestors(values, stop=results):
            if value in results and value not in self._known:
                result = lax.convert_element_type(results[value](self), value.aval.dtype)
                live = self._splitter.lives.get(self._splitter.plain.get(value, value))
                result = guard(live and self.values([live])[0], result)
                self._known[value] = lax.reshape(result, value.aval.shape)
        return graph.evaluate(values, lambda value: self.read(value.label), known=self._known)

    def element(self, pick: Term, elements: Any = None) -> Any:
        (whole,) = self.values([pick.value])
        flat = jnp.ravel(jnp.asarray(whole, pick.value.aval.dtype))
        return flat[int(pick.elements[0]) if elements is None else elements]


class Splitter:
    """For the values alone. Subclasses replace the algorithms that have no derivative."""

    def __init__(
        self, recogniser: Recogniser, passes: Passes, select: Select, note: Callable[[str], None]
    ):
        self.kernel, self.found, self.plain = recogniser.kernel, recogniser.found, recogniser.plain
        self.cells, self.select, self.note = self.kernel.shape, select, note
        self.passes = passes
        self._originals = {new: old for old, new in reversed(self.plain.items())}
        self.traced: dict[Value, _Result] = {}
        # For a reduction in a cell that may be discarded, whether it is not.
        self.lives: dict[Value, Value] = {}
        self._live: Value | None = None

    def results(self) -> list[Any]:
        if not self.found:
            return self.passes.only(self.kernel)
        rules: dict[type, Callable[..., _Result]] = {
            nodes.Total: self.total,
            nodes.Extremum: self._extremum,
            nodes.Location: self._location,
        }
        for value, node in self.found.items():
            self._live = self.live_of(self._originals[value])
            if self._live is not None:
                self.lives[value] = self._live
            if isinstance(node, nodes.Spread):
                if value not in self.traced:
                    group = self._merged_with(value)
                    spreads: list[Any] = [self.found[x] for x in group]
                    self.traced.update(zip(group, self._spreads(spreads, value.aval.dtype)))
            elif not isinstance(node, nodes.Ranks):
                self.traced[value] = rules[type(node)](node, value.aval.dtype)
            elif value is (picks := [x for x in node.picks if x in self.found])[-1]:
                self.traced.update(self._ranks(node, picks))
        self.traced.update({self._originals[value]: rule for value, rule in self.traced.items()})
        rest = lambda read: Cell(self, read).values(self.kernel.body)
        return self.passes.computed(self.passes.add(self.cells, rest, self.kernel.kept))

    def live_of(self, value: Value) -> Value | None:
        return None

    def fields(
        self, node: nodes.Reduction, fun: Callable[[Callable[[Term], Any]], Sequence[Any]]
    ) -> Sequence[int]:
        """A pass over every element that a window holds. `fun` gets what traces a term there."""

        def body(read: Reader) -> Sequence[Any]:
            cell, live = Cell(self, read), self._is_in_live_window(node.footprint, read)

            def leaf(pick: Picked) -> Any:
                if (point := node.reads.get(pick)) is None:
                    return guard(live, cell.element(pick))
                return guard(live, jnp.ravel(read(point.read))[point.element])

            return fun(functools.partial(elements.traced, pick=leaf))

        return self.passes.add(node.footprint.field_shape(self.cells), body)

    def _is_in_live_window(self, footprint: Footprint, read: Reader) -> Any:
        conditions, reach = [], footprint.field_shape([1] * len(self.cells))
        for value in graph.inputs_of([self._live] if self._live else []):
            (span,) = value.label.spans
            first, stop = (
                ceil_div(end - span.start, span.stride)
                for end in (value.label.low, value.label.high)
            )
            stride = footprint.strides[span.axis]
            bounds = first * stride, (stop - 1) * stride + reach[span.axis]
            conditions.append(read(Within((Span(span.axis),), *bounds)))
        return functools.reduce(lax.bitwise_and, conditions) if conditions else None

    def merged(
        self, footprint: Footprint, statistic: summaries.Statistic, fields: Sequence[int]
    ) -> Callable[[Cell], list[Any]]:
        arrays = Merger(self.passes, self.cells, footprint, statistic).summaries(fields)
        return lambda cell: [cell.read(footprint.start(array)) for array in arrays]

    def product(self, node: nodes.Total, scale: Any = None) -> int:
        def product(term: Callable[[Term], Any]) -> list[Any]:
            value = functools.reduce(lax.mul, map(term, node.fields))
            value = value if scale is None else value * scale
            return [_gated(node.gates, term, value)]

        return self.fields(node, product)[0]

    def total(self, node: nodes.Total, dtype: np.dtype) -> _Result:
        total = self.undivided(node, dtype)

        def divided(cell: Cell) -> Any:
            divisors = (elements.traced(term, cell.element) for term in node.divisors)
            return functools.reduce(lax.div, divisors, total(cell))

        return divided

    def undivided(self, node: nodes.Total, dtype: np.dtype) -> _Result:
        footprint = node.footprint
        if node.weights is None and not node.factors:
            self.note(f"sum of {footprint}, by merging")
            total = self.merged(footprint, summaries.Sum(), [self.product(node)])
            return lambda cell: total(cell)[0]
        if levels := weighing.levels(node):
            self.note(f"weighted sum of {footprint}, by merging equal weights")
            totals = []
            # A weight of zero still turns an infinity into NaN.
            for level in [x for x in levels if x or dtype.kind not in "iu"] or levels:
                cells = Footprint(
                    np.where(node.weights == level, footprint.terms, -1),
                    footprint.spacings,
                    footprint.strides,
                )
                totals.append(self.merged(cells, summaries.Sum(), [self.product(node, level)]))
            return lambda cell: functools.reduce(lax.add, (each(cell)[0] for each in totals))
        if lines := weighing.by_axis(node):
            self.note(f"weighted sum of {footprint}, an axis at a time")
            return self.axis_by_axis(node, lines)
        return functools.partial(self.weighted, node, self.product(node))

    def axis_by_axis(self, node: nodes.Total, lines: dict[int, Any]) -> _Result:
        footprint, array, done = node.footprint, self.product(node), [1] * len(self.cells)

        def along(array: int, axis: int, read: Reader) -> list[Any]:
            terms = np.moveaxis(footprint.terms, axis, 0).reshape(footprint.terms.shape[axis], -1)
            values = read(footprint.box(array, [axis]))
            return [_weighted(Cell(self, read), values, terms[:, 0], *lines[axis]).sum()]

        for axis in footprint.axes:
            done[axis] = footprint.terms.shape[axis]
            shape = footprint.field_shape(self.cells, done)
            (array,) = self.passes.add(shape, functools.partial(along, array, axis))
        return lambda cell: cell.read(footprint.start(array))

    def weighted(self, node: nodes.Total, field: int, cell: Cell) -> Any:
        """The sum as it was written, of terms that were each computed once."""
        footprint = node.footprint
        values = cell.read(footprint.box(field, footprint.axes, is_strided=True))
        weights = None if node.weights is None else footprint.squeezed(node.weights)
        values = _weighted(cell, values, footprint.squeezed(footprint.terms), weights, node.factors)
        if not footprint.is_box:
            values = lax.select(
                footprint.squeezed(footprint.mask), values, lax.full_like(values, 0)
            )
        return values.sum(dtype=values.dtype)

    def _spreads(self, group: Sequence[nodes.Spread], dtype: np.dtype) -> list[_Result]:
        reads = {pick: point for node in group for pick, point in node.reads.items()}
        first = dataclasses.replace(group[0], reads=reads)
        gates, footprint = list(dict.fromkeys(first.gates)), first.footprint
        fields = list(dict.fromkeys(field for node in group for field, _ in node.variables))
        pairs = [(fields.index(x.variables[0][0]), fields.index(x.variables[-1][0])) for x in group]

        def alone(term: Callable[[Term], Any]) -> list[Any]:
            summary = [np.zeros((), dtype)] * len(group)
            for field in fields:
                value = _gated(gates, term, term(field))
                summary += [pivot := lax.stop_gradient(value), value - pivot]
            return summary + [_gated(gates, term, np.ones((), dtype))] * bool(gates)

        self.note(f"spread of {footprint}, by merging")
        statistic = summaries.Comoment(pairs, bool(gates))
        merged = self.merged(footprint, statistic, self.fields(first, alone))

        def about_centres(k: int, cell: Cell) -> Any:
            summary, gaps = merged(cell), []
            count = summary[-1] if gates else np.asarray(footprint.count, dtype)
            for field, centre in group[k].variables:
                pivot, total, *_ = summary[len(group) + 2 * fields.index(field) :]
                gap = jnp.where(count > 0, pivot - cell.element(centre), 0)
                gaps.append(gap + total / jnp.maximum(count, 1))
            return summary[k] + count * gaps[0] * gaps[-1]

        return [functools.partial(about_centres, k) for k in range(len(group))]

    def _merged_with(self, value: Value) -> list[Value]:
        """The spreads that count the same cells, and so share their pivots and their counts."""

        def kind(value: Value) -> Any:
            if not isinstance(node := self.found[value], nodes.Spread):
                return None
            footprint, live = node.footprint, self.live_of(self._originals[value])
            cells = footprint.mask.shape, footprint.mask.tobytes(), footprint.spacings
            return value.aval.dtype, set(node.gates), cells, footprint.strides, live

        alike = [x for x in self.found if x not in self.traced and kind(x) == kind(value)]
        return alike[:_MOST_SPREADS_TOGETHER]

    def _extremum(self, node: nodes.Extremum, dtype: np.dtype) -> _Result:
        self.note(f"{'maximum' if node.is_max else 'minimum'} of {node.footprint}, by merging")
        extreme = self.extreme(node)

        def with_filler(cell: Cell) -> Any:
            value = extreme(cell).astype(dtype)
            if node.filler is None:
                return value
            return (lax.max if node.is_max else lax.min)(value, cell.element(node.filler))

        return with_filler

    def extreme(self, node: nodes.Extremum) -> _Result:
        keys = self.fields(node, lambda term: [key(node, term, nan_is_least=not node.is_max)])
        merged = self.merged(node.footprint, summaries.Extreme(node.is_max), keys)
        return lambda cell: value_of(merged(cell)[0], node.dtype)

    def _location(self, node: nodes.Location, dtype: np.dtype) -> _Result:
        self.note(f"place of an extreme of {node.footprint}, by merging")
        options = {"nan_is_least": not node.is_max, "ties_zeros": True}
        first = np.int32(node.footprint.terms.flat[0])
        fields = self.fields(node, lambda term: [key(node, term, **options), first])
        merged = self.merged(node.footprint, summaries.First(node.is_max, node.steps), fields)
        return lambda cell: merged(cell)[1]

    def _ranks(self, node: nodes.Ranks, values: Sequence[Value]) -> dict[Value, _Result]:
        picks = {value: node.picks[value] for value in values}
        wanted: dict[Value, list[Any]] = {
            value: [(x, k) for k in range(x.aval.size)] if isinstance(x, Value) else x.tolist()
            for value, x in picks.items()
        }
        ranks = list(dict.fromkeys(rank for each in wanted.values() for rank in each))
        found = dict(zip(ranks, self.ranked(node, ranks)))

        def picked(value: Value, cell: Cell) -> Any:
            results = [found[rank](cell).astype(value.aval.dtype) for rank in wanted[value]]
            if node.override is not None:
                condition, other = map(cell.element, node.override)
                results = [lax.select(condition, other, x) for x in results]
            return jnp.stack(results)

        return {value: functools.partial(picked, value) for value in values}

    def ranked(self, node: nodes.Ranks, ranks: Sequence[Any]) -> list[_Result]:
        """A rank is an int, or a value of the kernel with the number of one of its elements."""
        footprint = node.footprint
        (keys,) = self.fields(node, lambda term: [key(node, term, ties_zeros=node.is_numbers)])
        is_fixed = all(isinstance(rank, int) for rank in ranks)
        if is_fixed and not node.is_numbers and networks.suits(footprint):
            self.note(f"order statistics of {footprint}, by a network")
            arrays = networks.ranked(self.passes, self.cells, footprint, keys, ranks)
            return [functools.partial(_value, footprint.start(x), node.dtype) for x in arrays]
        (whole,) = self.passes.computed([keys])
        found = self.select(whole, footprint, self.rank_arrays(node, ranks), node.is_numbers)
        if node.is_numbers:
            return self.at_cells([_term_numbers(x, whole.shape, footprint) for x in found])
        taps = [shifted(self.passes.given(x), len(self.cells), {}) for x in found]
        return [functools.partial(_value, tap, node.dtype) for tap in taps]

    def rank_arrays(self, node: nodes.Ranks, ranks: Sequence[Any]) -> list[Any]:
        computed = [rank for rank in ranks if not isinstance(rank, int)]

        def body(read: Reader) -> list[Any]:
            cell = Cell(self, read)
            given = [jnp.ravel(cell.values([value])[0])[k] for value, k in computed]
            highest = lambda x: min(node.footprint.count - 1, jnp.iinfo(x.dtype).max)
            return [jnp.clip(x, 0, highest(x)).astype(np.int32) for x in given]

        arrays = self.passes.computed(self.passes.add(self.cells, body)) if computed else []
        return [rank if isinstance(rank, int) else arrays[computed.index(rank)] for rank in ranks]

    def at_cells(self, arrays: Sequence[Any]) -> list[_Result]:
        taps = [shifted(self.passes.given(x), len(self.cells), {}) for x in arrays]
        return [functools.partial(lambda tap, cell: cell.read(tap), tap) for tap in taps]


def key(node: nodes.Ordered, term: Callable[[Term], Any], **options: bool) -> Any:
    return key_of(lax.convert_element_type(term(node.field), node.dtype), **options)


def window_starts(shape: Sequence[int], cells: Sequence[int], footprint: Footprint) -> Any:
    """The flat index, in a field of this shape, at which each cell's window starts."""
    steps = np.multiply(steps_of(shape), footprint.strides)
    dtype = jax.dtypes.canonicalize_dtype(np.int64 if np.prod(shape) >= 2**31 else np.int32)
    return sum(lax.broadcasted_iota(dtype, tuple(cells), a) * int(n) for a, n in enumerate(steps))


def _term_numbers(indices: Any, shape: Sequence[int], footprint: Footprint) -> Any:
    offsets = jnp.unravel_index(indices - window_starts(shape, indices.shape, footprint), shape)
    return jnp.asarray(footprint.dilated(), np.int32)[offsets]


def _value(tap: Any, dtype: np.dtype, cell: Cell) -> Any:
    return value_of(cell.read(tap), dtype)


def _gated(gates: Sequence[nodes.Gate], term: Callable[[Term], Any], value: Any) -> Any:
    for condition, counts in gates:
        cases = value, lax.full_like(value, 0)
        value = lax.select(term(condition), *(cases if counts else cases[::-1]))
    return value


def _weighted(
    cell: Cell, values: Any, terms: np.ndarray, weights: Any, factors: Sequence[Term]
) -> Any:
    for factor in factors:
        values *= elements.traced(factor, lambda pick: cell.element(pick, pick.elements[terms]))
    return values if weights is None else values * weights
