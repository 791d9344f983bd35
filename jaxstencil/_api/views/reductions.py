"""Finds where overlapping views are reduced, and maps those reductions over the windows.

A step that makes something smaller out of a view is a *root*. Some dimensions of its result are
chosen as cells, and every large array behind it is then computed only one cell at a time.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxstencil._api.views import cells, gathers
from jaxstencil._api.views.cells import Labels
from jaxstencil._api.views.lazy import View
from jaxstencil._api.views.program import Replacement, typed_like
from jaxstencil._api.views.regions import Region, has_labels
from jaxstencil._api.views.windows import map_windows
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Step, Value
from jaxstencil.primitives.as_strided import as_strided_p, strided_add_p

_WIDEST_UNSPLIT = 32
_LEAST_WARNED = 1 << 22
_LEAST_GROWTH_WARNED = 8


class _Origin(NamedTuple):
    """The size of the array behind a view, and of the largest value made from it so far."""

    base: int
    peak: int


class Reductions:
    """`expand` sees each equation in order, and `plan` is asked about steps after that."""

    def __init__(self) -> None:
        self._views: dict[Step | None, View] = {}
        self._origins: dict[Step | None, _Origin] = {}

    def expand(self, eqn: core.JaxprEqn, inputs: Sequence[Value]) -> list[Value]:
        """The equation's results, by way of steps that are easier to follow if there are any."""
        step = Step(eqn, tuple(inputs))
        if inputs and self._is_large(inputs[0]):
            if step.name == "gather" and (batched := gathers.as_batched(step)):
                return self._traced(*batched)
            if step.name in cells.REDUCTIONS and (later := self._cells_among_reduced(step)):
                # Reducing over the cells is left for a second step, so that the first has cells.
                now = tuple(axis for axis in eqn.params["axes"] if axis not in later)
                rest = tuple(sorted(axis - sum(other < axis for other in now) for axis in later))
                over = lambda x, axes: cells.rebound(step, [x], axes=axes)[0]
                return self._traced(lambda x: over(over(x, now), rest), inputs)
        return self._added(eqn, inputs)

    def plan(self, step: Step) -> Replacement | None:
        if step in self._views:
            view = self._views[step]
            _warn_if_huge(view.layout.shape, math.prod(view.base_shape))
            return Replacement(view.inputs, lambda *xs: [typed_like(view.built(*xs), *step.avals)])
        if step.eqn.primitive is strided_add_p:
            return self._plan_accumulation(step)
        best = self._best_plan(step)
        return None if best is None else Replacement(best.inputs, best.run)

    def view_of(self, value: Value) -> View | None:
        return self._views.get(value.step)

    def is_costly(self, value: Value, root: Step) -> bool:
        return value.step is not None and value.aval.size > self._origins[root].base

    def follows_view(self, value: Value) -> bool:
        return value.step in self._origins

    def _best_plan(self, step: Step) -> _Plan | None:
        if step.eqn.effects or not any(map(self._is_large, step.inputs)):
            return None
        shape = step.avals[0].shape
        if any(aval.shape != shape or aval.size >= self._origins[step].peak for aval in step.avals):
            return None
        best: _Plan | None = None
        longest_first = sorted(range(len(shape)), key=lambda dim: -shape[dim])
        singles = [_Plan(self, step, [dim]) for dim in longest_first if shape[dim] > 1]
        for single in sorted(singles, key=lambda plan: plan.built):
            plan = _Plan(self, step, sorted(best.dims + single.dims)) if best else single
            if plan.has_windows and (best is None or plan.built <= best.built):
                best = plan
        return best

    def _plan_accumulation(self, step: Step) -> Replacement | None:
        """Reverse mode ends by adding cotangents through the view.

        That is the gradient, with respect to a probe, of the sum of the probe's view times them.
        """
        (x, values, *offset), params = step.inputs, step.eqn.params
        if params["backend"] != "auto" or not jnp.issubdtype(x.aval.dtype, jnp.inexact):
            return None

        def products(probe: Any, *offset: Any) -> Any:
            view = as_strided_p.bind(probe, *offset, **params)
            return lax.reduce_sum(view * view, range(view.ndim))

        probe = Value(x.aval, label=step)
        read, multiply, add = jax.make_jaxpr(products)(x.aval, *(k.aval for k in offset)).eqns
        (view,) = self.expand(read, [probe, *offset])
        if view.aval.shape != values.aval.shape or not self._is_large(view):
            return None
        total: Any = self.expand(add, self.expand(multiply, [view, values]))[0]
        plan = self._best_plan(total.step.inputs[0].step)
        if plan is None or plan.built:
            _warn_if_huge(values.aval.shape, x.aval.size)
            return None
        inputs = [x, *(value for value in plan.inputs if value is not probe)]

        def run(*arrays: Any) -> list[Any]:
            known = dict(zip(inputs, arrays))
            sums = lambda at: plan.run(*(known.get(value, at) for value in plan.inputs))[0]
            totals, pull = jax.vjp(sums, jnp.zeros_like(arrays[0]))
            return [arrays[0] + pull(jnp.ones_like(totals))[0]]

        return Replacement(inputs, run)

    def _is_large(self, value: Value) -> bool:
        return value.step in self._origins and value.aval.size > self._origins[value.step].base

    def _traced(self, fun: Callable[..., Any], inputs: Sequence[Value]) -> list[Value]:
        jaxpr = jax.make_jaxpr(fun)(*(value.aval for value in inputs))
        add = lambda step, arguments: self._added(step.eqn, arguments)
        outputs = graph.from_jaxpr(jaxpr, inputs)
        known = {value: value for value in inputs}
        return graph.evaluate(outputs, known.get, known=known, constant=lambda v: v, apply=add)

    def _added(self, eqn: core.JaxprEqn, inputs: Sequence[Value]) -> list[Value]:
        step = Step(eqn, tuple(inputs))
        view = None
        is_free = eqn.primitive is not as_strided_p or eqn.params["backend"] == "auto"
        if is_free and inputs and eqn.outvars and (inner := self.view_of(inputs[0])):
            view = inner.after(step)
        if view is None and eqn.primitive is as_strided_p and is_free:
            view = View.of(step)
        origins = [self._origins[x.step] for x in inputs if x.step in self._origins]
        if view is not None:
            self._views[step] = view
            base = min(math.prod(view.base_shape), view.layout.span)
            self._origins[step] = _Origin(base, view.layout.size)
        elif origins:
            sizes = [getattr(aval, "size", 0) for aval in step.avals]
            bases, peaks = zip(*origins)
            self._origins[step] = _Origin(max(bases), max(*peaks, *sizes))
        return step.new_results()

    def _cells_among_reduced(self, step: Step) -> list[int]:
        (x,), count, later = step.inputs, step.avals[0].size, []
        for axis in sorted(step.eqn.params["axes"], key=lambda axis: -x.aval.shape[axis])[:-1]:
            is_wide = count == 1 or x.aval.size > count * _WIDEST_UNSPLIT
            if is_wide and count * x.aval.shape[axis] <= self._origins[x.step].base:
                later.append(axis)
                count *= x.aval.shape[axis]
        return later


class _Plan:
    """A root, with `dims` of its results as the cells. `built` counts the large values it needs."""

    def __init__(self, reductions: Reductions, root: Step, dims: list[int]):
        self.dims, self._root = dims, root
        labels = tuple(dims.index(d) if d in dims else None for d in range(root.avals[0].ndim))

        def enters(value: Value, labels: Labels) -> bool:
            if reductions.view_of(value) or not has_labels(labels):
                return False
            # A smaller value, such as each window's mean, is worth computing in the same kernel.
            per_cell = reductions.follows_view(value) and len(set(labels) - {None}) == len(dims)
            is_spread = value.step is not None and value.step.name in ("broadcast_in_dim", "iota")
            return per_cell or is_spread or reductions.is_costly(value, root)

        outputs = [(Value(aval, root, index), labels) for index, aval in enumerate(root.avals)]
        self._region = Region(outputs, enters)
        self._sources: dict[int, tuple[View, Any]] = {}
        self.built, self.has_windows = 0, False
        for k, (value, labels) in enumerate(self._region.leaves):
            view = reductions.view_of(value) if has_labels(labels) else None
            if view is not None and (parts := view.by_cells(labels)) is not None:
                self._sources[k], self.has_windows = (view, parts), True
            elif value.constant is None or value.aval.shape:
                self._sources[k] = (view := View.whole(value)), view.by_cells(labels)
                self.built += value.aval.size * reductions.is_costly(value, root)
        self.has_windows &= all(value.aval.size for value, _ in self._region.leaves)
        self.inputs = [value for view, _ in self._sources.values() for value in view.inputs]

    def run(self, *arrays: Any) -> list[Any]:
        remaining = iter(arrays)
        sources = [
            parts.windows(*(next(remaining) for _ in view.inputs))
            for view, parts in self._sources.values()
        ]

        def cell(*boxes: Any) -> list[Any]:
            leaves = [value.constant for value, _ in self._region.leaves]
            for (k, (_, parts)), box in zip(self._sources.items(), boxes):
                leaves[k] = parts.arranged(box)
            return self._region.at_cell(leaves)

        shape = [self._root.avals[0].shape[dim] for dim in self.dims]
        results = map_windows(cell, shape, sources)
        placed = [jnp.moveaxis(x, range(len(shape)), self.dims) for x in results]
        return list(map(typed_like, placed, self._root.avals))


def _warn_if_huge(shape: tuple[int, ...], base: int) -> None:
    if math.prod(shape) >= max(_LEAST_WARNED, _LEAST_GROWTH_WARNED * base):
        warnings.warn(
            f"jaxstencil.fuse has to build windows of shape {shape}, because they are returned, or "
            "used in a way that fuse cannot follow to a reduction. Use moving_window, which takes "
            "any function of a window, or take derivatives outside fuse.",
            stacklevel=2,
        )
