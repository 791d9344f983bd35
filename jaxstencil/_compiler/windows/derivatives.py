"""A kernel with large reductions, as passes whose derivatives cost about what they do.

The derivative of the kernel as it was written would visit every cell of every window.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._compiler.windows import nodes, summaries, weighing
from jaxstencil._compiler.windows.footprint import Footprint
from jaxstencil._compiler.windows.keys import key_of, value_of
from jaxstencil._compiler.windows.passes import Passes, Run, one_by_one, shifted
from jaxstencil._compiler.windows.recognise import Recogniser
from jaxstencil._compiler.windows.split import Cell, Splitter, key, window_starts
from jaxstencil._ir import graph
from jaxstencil._ir.elements import Applied, Term
from jaxstencil._ir.graph import Value
from jaxstencil._ir.kernel import Kernel, Reader, Within
from jaxstencil._transforms import derive

# Up to these sizes, the derivative of the kernel as it stands is quicker than more passes.
_MOST_MERGED_WHOLE = 64
_MOST_SORTED_WHOLE = 9
# The derivatives of the passes for a footprint of more runs take many seconds to compile.
_MOST_PIECES = 4
_LINEAR = {"and", "convert_element_type", "neg", "not", "select_n"}


def differentiable(
    kernel: Kernel,
    perturbed: Sequence[int],
    apply: Callable[[Kernel, Sequence[Any]], Sequence[Any]],
) -> Callable[[Sequence[Any]], list[Any]] | None:
    """The kernel as a function of its operands, or None if it is best derived as it stands."""
    recogniser = Recogniser(kernel)
    recogniser.found = {
        value: node
        for value, node in recogniser.found.items()
        if node.footprint.pieces <= _MOST_PIECES
        or not isinstance(node, nodes.Spread | nodes.Extremum)
    }
    moving = derive.depending_on(list(recogniser.found), set(perturbed))
    if not any(_is_dear(value, node, moving) for value, node in recogniser.found.items()):
        return None
    run = one_by_one(apply)
    select = lambda keys, footprint, ranks, _: _indices(run, keys, footprint, ranks)

    def results(arrays: Sequence[Any]) -> list[Any]:
        passes = Passes(arrays, kernel.extensions, run)
        return _Differentiable(recogniser, passes, select, lambda _: None).results()

    return results


def _is_dear(value: Value, node: nodes.Reduction, moving: set[Value]) -> bool:
    if value not in moving or not jnp.issubdtype(value.aval.dtype, jnp.inexact):
        return False
    if isinstance(node, nodes.Ranks):
        return node.footprint.count > _MOST_SORTED_WHOLE
    if node.footprint.count <= _MOST_MERGED_WHOLE:
        return False
    if not isinstance(node, nodes.Total):
        return True
    # The adjoint of a plain sum is a plain sum, which is found again.
    is_gathered = any(
        step.name == "gather" and any(x.label.spans for x in graph.inputs_of(step.inputs[:1]))
        for step in graph.steps_behind([value])
    )
    is_plain = len(node.fields) == 1 and _is_linear(node.fields[0]) and not is_gathered
    has_moving_weights = any(term.value in moving for term in node.factors)
    return not is_plain or (has_moving_weights and bool(weighing.by_axis(node)))


def _is_linear(term: Term) -> bool:
    if not isinstance(term, Applied):
        return True
    return term.step.name in _LINEAR and all(map(_is_linear, term.args))


class _Differentiable(Splitter):
    def live_of(self, value: Value) -> Value | None:
        guards = [x for x in graph.steps_behind([value]) if x.name == "jaxstencil_guard"]
        lives = {step.inputs[0] for step in guards}
        if len(lives) != 1 or (live := lives.pop()).aval.shape:
            return None
        is_box = all(x.name == "and" for x in graph.steps_behind([live]))
        is_rim = is_box and all(isinstance(x.label, Within) for x in graph.inputs_of([live]))
        return live if is_rim else None

    def undivided(self, node: nodes.Total, dtype: np.dtype) -> Any:
        if node.factors and (lines := weighing.by_axis(node)):
            return self.axis_by_axis(node, lines)
        field = self.product(node)
        alone = lambda read: [self.weighted(node, field, Cell(self, read))]
        (total,) = self.passes.add(self.cells, alone)
        return lambda cell: cell.read(shifted(total, len(self.cells), {}))

    def extreme(self, node: nodes.Extremum) -> Any:
        """As in JAX, equal extremes share the derivative."""
        if not jnp.issubdtype(node.field.value.aval.dtype, jnp.floating):
            return super().extreme(node)

        def alone(term: Callable[[Term], Any]) -> list[Any]:
            return [key(node, term, nan_is_least=not node.is_max), np.int32(1), term(node.field)]

        merged = self.merged(node.footprint, summaries.Tied(node.is_max), self.fields(node, alone))

        def shared(cell: Any) -> Any:
            best, count, total = merged(cell)
            value = value_of(best, node.dtype).astype(total.dtype)
            return _with_derivative_of(total / count.astype(total.dtype), value)

        return shared

    def ranked(self, node: nodes.Ranks, ranks: Sequence[Any]) -> list[Any]:
        (field,) = self.passes.computed(self.fields(node, lambda term: [term(node.field)]))
        keys = key_of(lax.convert_element_type(field, node.dtype), ties_zeros=True)
        numbers = self.select(keys, node.footprint, self.rank_arrays(node, ranks), True)
        if node.is_numbers:
            return self.at_cells(numbers)
        terms = node.footprint.dilated()
        offsets = jnp.asarray(np.ravel_multi_index(np.nonzero(terms >= 0), field.shape))
        starts = window_starts(field.shape, self.cells, node.footprint)
        take = lambda array, indices: array.at[indices].get(mode="promise_in_bounds")
        return self.at_cells([take(field.ravel(), starts + take(offsets, x)) for x in numbers])


@jax.custom_jvp
def _with_derivative_of(other: Any, value: Any) -> Any:
    return value


_with_derivative_of.defjvp(lambda xs, tangents: (_with_derivative_of(*xs), tangents[0]))


def _indices(run: Run, keys: Any, footprint: Footprint, ranks: Sequence[Any]) -> list[Any]:
    """Which of a window's cells, counted in order, has each rank. The sort is found again."""
    passes = Passes([], [], run)
    tap = footprint.box(passes.given(keys), footprint.axes, is_strided=True)
    numbers = [rank if isinstance(rank, int) else [passes.given(rank)] for rank in ranks]

    def body(read: Reader) -> list[Any]:
        window = read(tap).ravel()
        window = window if footprint.is_box else window[np.flatnonzero(footprint.mask)]
        order = lax.sort([window, lax.iota(np.int32, len(window))], num_keys=1)[1]
        at = lambda x: x if isinstance(x, int) else read(shifted(x[0], keys.ndim, {}))
        return [order[at(x)] for x in numbers]

    return passes.computed(passes.add(footprint.cells(keys.shape), body))
