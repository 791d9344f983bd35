"""Maps a function over windows, with memory in proportion to the input, derivatives included.

It is a stencil, unless that would take too long to compile, or its adjoint would store a field for
each element of the window. Then the windows are built a tile at a time.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxstencil._api.views import tiles
from jaxstencil._api.views.derivatives import Run, differentiated_as
from jaxstencil._api.views.tiles import CellFunction, Windows
from jaxstencil._base import compat, meshes
from jaxstencil._compiler.windows.recognise import Recogniser
from jaxstencil._ir import graph, movement
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.jaxprs import of_some
from jaxstencil._ir.kernel import (
    MOST_WINDOW_CELLS,
    ZERO_FILL,
    Kernel,
    Reader,
    Tap,
    make_kernel,
    trace_body,
)
from jaxstencil.lowering.xla import rounding
from jaxstencil.primitives.stencil import apply_kernel, stencil_p

# A stencil unrolls what it has neither an algorithm nor a loop for, and its adjoint may too.
_ALWAYS_UNROLLED = 256
_MOST_UNROLLED = 4096
_SIMPLE = movement.ELEMENTWISE | set(
    """argmax argmin custom_jvp_call dot_general iota pvary reduce_and reduce_max
    reduce_min reduce_or reduce_prod reduce_sum""".split()
)
_MOST_STORED_FIELDS = 8


def map_windows(fun: CellFunction, shape: Sequence[int], sources: Sequence[Windows]) -> list[Any]:
    """`fun(*windows)` at every cell. Each result has the cells' axes, and then its own."""
    avals = [meshes.result_aval([jax.typeof(s.array)], s.shape, s.array.dtype) for s in sources]
    jaxpr = compat.make_jaxpr(fun, *avals)
    if 0 in shape:
        return [jnp.zeros((*shape, *aval.shape), aval.dtype) for aval in jaxpr.out_avals]
    if jaxpr.effects:
        sizes = [getattr(v.aval, "size", 1) for eqn in jaxpr.jaxpr.eqns for v in eqn.outvars]
        width = max(1, *sizes, *(aval.size for aval in avals))
        return tiles.by_tiles(core.jaxpr_as_fun(jaxpr), shape, sources, width)
    body, arrays = _as_graph(jaxpr, sources)
    used = sorted({value.label.operand for value in graph.inputs_of(body)})
    body = graph.relabel(body, lambda tap: Tap(tap.spans, used.index(tap.operand)))
    mapped = _Map(tuple(shape), body)
    return differentiated_as(mapped.differentiable, mapped.values, [arrays[i] for i in used])


def _as_graph(jaxpr: core.ClosedJaxpr, sources: Sequence[Windows]) -> tuple[list[Value], list[Any]]:
    """Closed-over arrays become operands, except for small constants, which a stencil can fold."""
    arrays = [source.array for source in sources]
    taps = [Tap(source.spans, i) for i, source in enumerate(sources)]
    inputs = [Value(aval, label=tap) for aval, tap in zip(jaxpr.in_avals, taps)]

    def hoisted(value: Value) -> Value:
        is_plain = not isinstance(value.constant, jax.Array) or value.aval.size == 0
        if is_plain and value.aval.size <= _MOST_UNROLLED:
            return value
        arrays.append(value.constant)
        return Value(value.aval, label=Tap((), len(arrays) - 1))

    return graph.with_constants(graph.from_jaxpr(jaxpr, inputs), hoisted), arrays


@dataclasses.dataclass(frozen=True)
class _Map:
    """`body` is one cell's results, computed from taps."""

    shape: tuple[int, ...]
    body: Sequence[Value]

    def values(self, arrays: Sequence[Any]) -> list[Any]:
        is_stencil = self.suits_stencil(arrays, MOST_WINDOW_CELLS)
        return self.as_stencil(arrays) if is_stencil else self.by_tiles(arrays)

    def differentiable(self, arrays: Sequence[Any], moving: Sequence[int]) -> Run:
        fun, points = of_some(self.as_stencil, arrays, moving), [arrays[i] for i in moving]
        if not self.suits_stencil(arrays, _MOST_UNROLLED) or self._adjoint_stores_much(fun, points):
            return self.by_tiles
        return self.as_stencil

    @functools.cached_property
    def width(self) -> int:
        return max([1, *(value.aval.size for value in graph.ancestors(self.body))])

    def suits_stencil(self, arrays: Sequence[Any], most_looped: int) -> bool:
        if self.width > MOST_WINDOW_CELLS or not all(map(_fits_kernel, graph.ancestors(self.body))):
            return False
        if self.width <= _ALWAYS_UNROLLED:
            return True
        left = Recogniser(self._kernel(arrays)[0]).left()
        large = [x.step for x in left if x.step and x.step.largest_size > _ALWAYS_UNROLLED]
        is_simple = all(x.name in _SIMPLE or movement.is_move(x.name) for x in large)
        return is_simple and all(step.largest_size <= most_looped for step in large)

    def as_stencil(self, arrays: Sequence[Any]) -> list[Any]:
        kernel, used = self._kernel(arrays)
        return apply_kernel(kernel, [arrays[i] for i in used], backend="auto")

    def _kernel(self, arrays: Sequence[Any]) -> tuple[Kernel, list[int]]:
        def apply(step: Step, arguments: Sequence[Any]) -> Sequence[Any]:
            return arguments if step.name == "pvary" else graph.bind_step(step, arguments)

        def body(read: Reader) -> list[Any]:
            return graph.evaluate(self.body, lambda value: read(value.label), apply=apply)

        ranks = {tap.operand: len(tap.spans) for tap in self._taps()}
        extensions = [(ZERO_FILL,) * ranks.get(i, 0) for i in range(len(arrays))]
        with compat.ignoring_varying_axes():
            return make_kernel(self.shape, extensions, trace_body(arrays, body))

    def by_tiles(self, arrays: Sequence[Any]) -> list[Any]:
        taps = self._taps()
        sources = [Windows(jnp.asarray(arrays[tap.operand]), tap.spans) for tap in taps]

        def cell(*windows: Any) -> list[Any]:
            read = lambda value: windows[taps.index(value.label)]
            return graph.evaluate(self.body, read, apply=rounding.steadied(self.body))

        if not any(tap.spans for tap in taps):
            results = cell(*(source.array for source in sources))
            return [jax.lax.broadcast(result, self.shape) for result in results]
        return tiles.by_tiles(cell, self.shape, sources, self.width)

    def _taps(self) -> list[Tap]:
        return [value.label for value in graph.inputs_of(self.body)]

    def _adjoint_stores_much(self, fun: Any, points: Sequence[Any]) -> bool:
        def pullback(*points: Any) -> Any:
            inexact = lambda *xs: [y for y in fun(*xs) if jnp.issubdtype(y.dtype, jnp.inexact)]
            results, pull = jax.vjp(inexact, *points)
            return pull(results)

        try:
            eqns = jax.make_jaxpr(pullback)(*points).jaxpr.eqns
        except (ValueError, NotImplementedError):
            # Forward mode may work all the same, as it does for a while loop.
            return True
        counts = [len(eqn.outvars) for eqn in eqns if eqn.primitive is stencil_p]
        return max(counts, default=0) > max(_MOST_STORED_FIELDS, len(points), len(self.body))


def _fits_kernel(value: Value) -> bool:
    """A kernel's values do not vary between devices, and a nested jaxpr keeps its own types."""
    aval, params = value.aval, value.step.eqn.params if value.step else {}
    is_varying_call = meshes.varying_axes(aval) and any(True for _ in core.jaxprs_in_params(params))
    return isinstance(aval.dtype, np.dtype) and aval.size > 0 and not is_varying_call
