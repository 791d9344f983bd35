"""Finds the reductions in a kernel's body that are worth an algorithm of their own."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._base.sizes import any_symbolic
from jaxstencil._compiler.windows import nodes, weighing
from jaxstencil._compiler.windows.footprint import Footprint
from jaxstencil._compiler.windows.terms import NoAlgorithm, Product, Window, is_bare, is_scalar
from jaxstencil._ir import elements, graph, movement
from jaxstencil._ir.elements import Applied, Picked, Term
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.kernel import Kernel, axes_varied

# Unless each element is in this many windows, reading them all is quicker.
_LEAST_OVERLAP = 25
# Comparing floats, with their NaNs and signed zeros, takes several instructions. Keys take one.
_LEAST_FLOAT_EXTREMES = 13
_LEAST_SORTED = 9
# A network sorts this many values at each cell about as fast as ranks can be kept up to date.
_MOST_SORTED_WHOLE = 32
_MOST_PICKS = 8
_MOST_RUNS = 4096
# Its merges are unrolled, and take seconds to compile for more.
_MOST_RUNS_OF_SPREAD = 32
_MOST_REDUCTIONS = 48

_SUMS = ("reduce_sum", "dot_general")
_IS_MAX = {"reduce_max": True, "reduce_min": False, "reduce_or": True, "reduce_and": False}
_REDUCERS = {*_SUMS, *_IS_MAX, "argmax", "argmin", "sort"}


class Recogniser:
    """`found` is in terms of a body without guards, to which `plain` maps each value."""

    def __init__(self, kernel: Kernel):
        self.kernel = kernel
        self.found: dict[Value, nodes.Reduction] = {}
        self.plain: dict[Value, Value] = {}
        steps = (step for step in graph.steps_behind(kernel.body) if step.name in _REDUCERS)
        if any_symbolic(kernel.shape) or all(x.largest_size < _LEAST_SORTED for x in steps):
            return
        same = lambda value: value
        body = graph.evaluate(kernel.body, same, known=self.plain, constant=same, apply=_unguarded)
        self.varied = axes_varied(body)
        traced = graph.depending_on(body, lambda label: label is not None)
        self._elements = elements.Elements(traced.__contains__)
        self._sorts: dict[Value, nodes.Ranks] = {}
        for value, axes in self.varied.items():
            if axes and value.step and 0 < getattr(value.aval, "size", 0) <= _MOST_PICKS:
                with contextlib.suppress(NoAlgorithm):
                    self.found[value] = self._reduction(value, value.step)
        self._keep_those_needed(body)

    def left(self) -> set[Value]:
        """The values that are still computed at each cell."""
        return self._needed([self.plain.get(x, x) for x in self.kernel.body]) - set(self.found)

    def _keep_those_needed(self, body: Sequence[Value]) -> None:
        """A sort that is used in another way too has to be done anyway."""
        needed = self._needed(body)
        while wasted := [self._sorts.pop(sort) for sort in needed.intersection(self._sorts)]:
            self.found = {x: node for x, node in self.found.items() if node not in wasted}
            needed = self._needed(body)
        self.found = {value: node for value, node in self.found.items() if value in needed}
        if len(self.found) > _MOST_REDUCTIONS:
            self.found = {}

    def _needed(self, body: Sequence[Value]) -> set[Value]:
        needed, pending = set[Value](), list(body)
        while pending:
            if (value := pending.pop()) not in needed:
                needed.add(value)
                inputs = value.step.inputs if value.step else ()
                pending += self.found[value].scalars if value in self.found else inputs
        return needed

    def _reduction(self, value: Value, step: Step) -> nodes.Reduction:
        if not step.inputs or step.largest_size < _LEAST_SORTED:
            raise NoAlgorithm
        if movement.is_move(step.name) or step.name in ("gather", "dynamic_slice"):
            return self._ranks(value, step)
        if step.name not in _REDUCERS or step.name == "sort" or value.aval.size != 1:
            raise NoAlgorithm
        terms, is_of_sorted = self._terms(step)
        window = self._window(terms)
        if step.name in _SUMS:
            node = self._sum(value, terms, window)
        elif step.name in _IS_MAX:
            node = self._extremum(step, terms[0], window)
        else:
            node = self._location(step, terms[0], window)
        is_dear = isinstance(node, nodes.Extremum) and node.dtype.kind == "f"
        least = _LEAST_FLOAT_EXTREMES if is_dear else _LEAST_OVERLAP
        if not (self._repays(window.footprint, least) or (is_of_sorted and window.footprint.count)):
            raise NoAlgorithm
        return node

    def _window(self, terms: Sequence[Term]) -> Window:
        return Window(terms, len(self.kernel.shape), self.varied, self._elements)

    def _repays(self, footprint: Footprint, least_overlap: int) -> bool:
        shape, count = self.kernel.shape, footprint.count
        if count < least_overlap * math.prod(footprint.strides):
            return False
        if footprint.pieces > min(_MOST_RUNS, count // 4):
            return False
        return count * math.prod(shape) >= 2 * math.prod(footprint.field_shape(shape))

    def _terms(self, step: Step) -> tuple[list[Term], bool]:
        """The factors of each term, and whether they were taken from before a sort."""
        if not elements.reduced_count(step):
            raise NoAlgorithm
        factors = self._factors(step, np.zeros((), int))
        shape = max((x.elements.shape for x in factors), key=len)
        widened = lambda x: np.broadcast_to(
            x.reshape(x.shape + (1,) * (len(shape) - x.ndim)), shape
        )
        follow = self._elements.follow
        terms = [follow(x.value, widened(x.elements).ravel()) for x in factors]
        moving = [x for x in elements.picks_of(terms) if not is_scalar(x)]
        # `jnp.nanmedian` counts the values after it has sorted them.
        if len(moving) == 1 and not step.name.startswith("arg") and self._is_sorted(moving[0]):
            sort, picks = moving[0].value, moving[0].elements
            if sort.step and not sort.index and np.array_equal(picks, np.arange(sort.aval.size)):
                unsorted = follow(sort.step.inputs[0], picks)
                return [_replaced(term, moving[0], unsorted) for term in terms], True
        return terms, False

    def _factors(self, step: Step, picks: np.ndarray) -> list[Picked]:
        """A reduction of reductions is one reduction, whose elements have more axes."""
        kinds = _SUMS if step.name in _SUMS else (step.name,) * (step.name in _IS_MAX)
        dtype, found = step.avals[0].dtype, []
        pending = elements.reduced(step, picks)
        if not step.name.startswith("arg") and any(x.value.aval.dtype != dtype for x in pending):
            raise NoAlgorithm
        has_nested = False
        while pending:
            pick = pending.pop()
            term = self._elements.follow(pick.value, pick.elements)
            inner = term.value.step if term.value.aval.size > 1 else None
            if isinstance(term, Applied) and term.step.name == "mul" and step.name in _SUMS:
                if all(x.aval.dtype == dtype for x in term.step.inputs):
                    at = term.elements
                    pending += [
                        Picked(x, elements.spread(x, term.value, at)) for x in term.step.inputs
                    ]
                    continue
            elif isinstance(term, Picked) and inner and inner.name in kinds and not is_scalar(term):
                count = elements.reduced_count(inner)
                if count == 1 and all(x.aval.dtype == dtype for x in inner.inputs):
                    parts = elements.reduced(inner, term.elements)
                    pending += [
                        Picked(x.value, x.elements.reshape(term.elements.shape)) for x in parts
                    ]
                    continue
                if count > 1 and self.varied[term.value] and not has_nested:
                    found += self._factors(inner, term.elements)
                    has_nested = True
                    continue
            found.append(pick)
        return found

    def _sum(self, value: Value, terms: Sequence[Term], window: Window) -> nodes.Reduction:
        product = Product(window)
        for term in terms:
            product.take(term)
        if product.centred:
            return self._spread(product)
        weights, factors = product.constant_weights()
        is_read = any(x in window.reads for x in elements.picks_of(product.fields))
        if value.aval.dtype == np.bool_ or not is_read:
            raise NoAlgorithm
        total = nodes.Total(
            window.footprint,
            window.reads,
            product.fields,
            product.gates,
            weights,
            factors,
            product.divisors,
        )
        is_direct = not product.gates and all(map(is_bare, product.fields))
        if product.weights and is_direct and not weighing.has_shortcut(total):
            raise NoAlgorithm
        return total

    def _spread(self, product: Product) -> nodes.Spread:
        if len(product.centred) != 2 or product.fields or product.weights or product.divisors:
            raise NoAlgorithm
        if product.window.footprint.pieces > _MOST_RUNS_OF_SPREAD:
            raise NoAlgorithm
        # About a mean, an infinity gives NaN, as it does here. About another centre it may not.
        for _, centre in product.centred:
            behind = (self.found.get(x) for x in graph.ancestors([centre.value]))
            if not any(isinstance(node, nodes.Total) for node in behind):
                raise NoAlgorithm
        window, variables = product.window, list(dict.fromkeys(product.centred))
        return nodes.Spread(window.footprint, window.reads, variables, product.gates)

    def _extremum(self, step: Step, term: Term, window: Window) -> nodes.Extremum:
        if step.name in ("reduce_or", "reduce_and") and step.avals[0].dtype != np.bool_:
            raise NoAlgorithm
        filler = None
        if (choice := _choice(term)) and (mask := window.constant(choice[0])) is not None:
            is_kept = is_scalar(choice[1])
            filler, term = choice[1:] if is_kept else choice[:0:-1]
            if not is_scalar(filler):
                raise NoAlgorithm
            window.keep(mask == is_kept)
            filler = None if np.all(mask == is_kept) else filler
        field, dtype = _ordered(window, term)
        is_max = _IS_MAX[step.name]
        return nodes.Extremum(window.footprint, window.reads, field, dtype, is_max, filler)

    def _location(self, step: Step, term: Term, window: Window) -> nodes.Location:
        numbers = window.footprint.terms
        steps = [
            int(np.diff(numbers, axis=a).flat[0]) if n > 1 else 0
            for a, n in enumerate(numbers.shape)
        ]
        grids = np.ix_(*map(np.arange, numbers.shape))
        expected = numbers.flat[0] + sum(grid * step for grid, step in zip(grids, steps))
        if not (window.footprint.is_box and np.array_equal(numbers, expected)):
            raise NoAlgorithm
        field, dtype = _ordered(window, term)
        is_max = step.name == "argmax"
        return nodes.Location(window.footprint, window.reads, field, dtype, is_max, tuple(steps))

    def _is_sorted(self, term: Term) -> bool:
        """Whether it is taken from one line that was sorted by one key."""
        step, aval = term.value.step, term.value.aval
        if not (step and step.name == "sort" and step.eqn.params["num_keys"] == 1):
            return False
        return aval.size == aval.shape[step.eqn.params["dimension"]]

    def _ranks(self, value: Value, step: Step) -> nodes.Ranks:
        term = self._elements.follow(value, np.arange(value.aval.size))
        ranks: np.ndarray | Value = term.elements
        if term.value is value and step.name in ("gather", "dynamic_slice"):
            source = step.inputs[0]
            term = self._elements.follow(source, every := np.arange(source.aval.size))
            if not np.array_equal(term.elements, every) or term.value.aval.size != len(every):
                raise NoAlgorithm
            ranks = _computed_ranks(step)
        if not self._is_sorted(term):
            raise NoAlgorithm
        if term.value not in self._sorts:
            self._sorts[term.value] = self._sort(term.value)
        node = self._sorts[term.value]
        is_small = node.footprint.count <= _MOST_SORTED_WHOLE and not node.is_numbers
        if is_small and (isinstance(ranks, Value) or max(node.footprint.strides) > 1):
            raise NoAlgorithm
        node.picks[value] = ranks
        return node

    def _sort(self, value: Value) -> nodes.Ranks:
        assert value.step is not None
        every, inputs = np.arange(value.aval.size), value.step.inputs
        term, override = self._elements.follow(inputs[0], every), None
        if value.index:
            numbers = self._elements.constant(inputs[value.index])
            if numbers is None or not np.array_equal(numbers.ravel(), every):
                raise NoAlgorithm
        # `jnp.median` turns all of a window into NaN if it holds one.
        elif (choice := _choice(term)) and is_scalar(choice[0]) and is_scalar(choice[2]):
            override, term = (choice[0], choice[2]), choice[1]
        window = self._window([term])
        footprint, shape = window.footprint, self.kernel.shape
        is_stable = np.array_equal(footprint.terms[footprint.mask], every)
        is_sparse = math.prod(footprint.field_shape(shape)) > 16 * len(every) * math.prod(shape)
        if is_sparse or (value.index and not (is_stable and len(every) > _LEAST_SORTED)):
            raise NoAlgorithm
        field, dtype = _ordered(window, term)
        return nodes.Ranks(footprint, window.reads, field, dtype, value.index > 0, override, {})


def _unguarded(step: Step, inputs: Sequence[Value]) -> Sequence[Value]:
    return inputs[1:] if step.name == "jaxstencil_guard" else graph.copy_step(step, inputs)


def _choice(term: Term) -> tuple[Term, ...]:
    """The condition of a `where`, and the terms for false and for true."""
    if not (isinstance(term, Applied) and term.step.name == "select_n"):
        return ()
    return term.args if term.args[0].value.aval.dtype == np.bool_ else ()


def _ordered(window: Window, term: Term) -> tuple[Term, np.dtype]:
    dtype = term.value.aval.dtype
    if not (dtype.kind in "biu" or (jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1)):
        raise NoAlgorithm
    return window.narrowest(term)


def _replaced(term: Term, old: Term, new: Term) -> Term:
    if isinstance(term, Picked):
        return new if term is old else term
    args = tuple(_replaced(arg, old, new) for arg in term.args)
    return Applied(term.value, term.elements, term.step, args)


def _computed_ranks(step: Step) -> Value:
    """The index of each element that is taken from a line, where one out of range is clamped."""
    params, shape = step.eqn.params, step.inputs[0].aval.shape
    axis = int(np.argmax(shape))
    if math.prod(params["slice_sizes"]) != 1:
        raise NoAlgorithm
    if step.name == "dynamic_slice":
        return step.inputs[1 + axis]
    is_filled = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if is_filled or tuple(params["dimension_numbers"].start_index_map) != (axis,):
        raise NoAlgorithm
    return step.inputs[1]
