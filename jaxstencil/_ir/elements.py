"""Follows chosen elements of an array back through the operations that made it.

Elements are named by their flat indices, in a NumPy array of any shape. So the work is a few NumPy
calls for each operation, however large a window is.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxstencil._base import meshes
from jaxstencil._ir import graph, movement
from jaxstencil._ir.constants import Constants
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.kernel import Read

_DEEPEST = 100


@dataclasses.dataclass(frozen=True, eq=False)
class Picked:
    """Elements of a value that is followed no further."""

    value: Value
    elements: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Applied:
    """Elements of a value that an elementwise `step` made of other terms."""

    value: Value
    elements: np.ndarray
    step: Step
    args: tuple[Term, ...]


Term = Picked | Applied


class Elements:
    """`enters(value)` says whether to look behind an operation that does more than move."""

    def __init__(self, enters: Callable[[Value], bool] = lambda value: True):
        self._enters, self._integers = enters, Constants()
        self._followed: dict[Any, Term] = {}
        self._constants: dict[Value, np.ndarray | None] = {}

    def follow(self, value: Value, elements: np.ndarray, depth: int = 0) -> Term:
        key = value, elements.shape, elements.tobytes()
        if key not in self._followed:
            self._followed[key] = self._term(value, elements, depth)
        return self._followed[key]

    def _term(self, value: Value, elements: np.ndarray, depth: int) -> Term:
        step = value.step
        if step is None or depth > _DEEPEST:
            return Picked(value, elements)
        if (source := self.moved(value, elements)) is not None:
            return self.follow(source.value, source.elements, depth + 1)
        if value.aval.size == 1 or not (is_elementwise(step) and self._enters(value)):
            return Picked(value, elements)
        args = [self.follow(x, spread(x, value, elements), depth + 1) for x in step.inputs]
        return Applied(value, elements, step, tuple(args))

    def moved(self, value: Value, elements: np.ndarray) -> Picked | None:
        """Where the elements were, if the step only moved them, and all from one operand."""
        assert value.step is not None
        name, inputs, params = value.step.name, value.step.inputs, value.step.eqn.params
        # Derivatives may yet be taken of what is traced from a term.
        if name in movement.UNCHANGED and name != "stop_gradient":
            return Picked(inputs[value.index], elements)
        if movement.is_move(name):
            starts = np.cumsum([0, *(x.aval.size for x in inputs)])
            numbers = [numbered(x.aval.shape, start) for x, start in zip(inputs, starts)]
            picked = movement.move(name, numbers, params)[value.index].ravel()[elements]
            first, last = np.searchsorted(starts, [picked.min(), picked.max()], "right") - 1
            return Picked(inputs[first], picked - starts[first]) if first == last else None
        if name not in ("gather", "dynamic_slice"):
            return None
        indices: list[Any] = [self.constant(x) for x in inputs[1:]]
        if any(index is None for index in indices):
            return None
        shape = inputs[0].aval.shape
        if name == "gather":
            found = indexed(shape, indices[0], value.aval.shape, **params)
        else:
            ends = zip(indices, shape, value.aval.shape)
            box = [np.clip(int(start), 0, n - size) + np.arange(size) for start, n, size in ends]
            found = numbered(shape)[np.ix_(*box)]
        return None if found is None else Picked(inputs[0], np.ravel(found)[elements])

    def constant(self, value: Value) -> np.ndarray | None:
        """The array, if it needs no input."""
        if value not in self._constants:
            self._constants[value] = self._evaluated(value)
        return self._constants[value]

    def _evaluated(self, value: Value) -> np.ndarray | None:
        if not isinstance(value.aval.dtype, np.dtype):
            return None
        if value.is_concrete:
            return np.asarray(value.constant).astype(value.aval.dtype)
        if not all(x.step or x.is_concrete for x in graph.ancestors([value])):
            return None
        if (integers := self._integers.of(value)) is not None:
            return integers
        with jax.core.eval_context(), meshes.without_mesh(), jax.disable_jit(False):
            array = jax.jit(lambda: graph.evaluate([value], lambda _: None)[0])()
        return np.asarray(array).astype(value.aval.dtype)


def numbered(shape: Sequence[int], start: int = 0) -> np.ndarray:
    return np.arange(start, start + math.prod(shape)).reshape(shape)


def spread(operand: Value, result: Value, elements: np.ndarray) -> np.ndarray:
    """The elements of an operand that an elementwise operation reads for those of its result."""
    if operand.aval.shape == result.aval.shape:
        return elements
    return np.broadcast_to(numbered(operand.aval.shape), result.aval.shape).ravel()[elements]


def is_elementwise(step: Step) -> bool:
    is_cast = step.name == "bitcast_convert_type"
    return step.name in movement.ELEMENTWISE or (
        is_cast and step.inputs[0].aval.shape == step.avals[0].shape
    )


def indexed(
    shape: Sequence[int],
    indices: np.ndarray,
    result: Sequence[int],
    *,
    dimension_numbers: Any,
    slice_sizes: Sequence[int],
    mode: Any,
    **_: Any,
) -> np.ndarray | None:
    """The element of an array that each element of a gather reads, unless some are filled in."""
    window_dims, collapsed, index_map, batch_dims, index_batch_dims = dimension_numbers
    grids = np.indices(result, sparse=True)
    batch = tuple(grid for dim, grid in enumerate(grids) if dim not in window_dims)
    places: list[Any] = [0] * len(shape)
    for k, axis in enumerate(index_map):
        starts = indices[(*batch, k)].astype(np.int64)
        places[axis] = np.clip(starts, 0, shape[axis] - slice_sizes[axis])
        if mode == lax.GatherScatterMode.FILL_OR_DROP and np.any(places[axis] != starts):
            return None
    for axis, dim in zip(batch_dims, index_batch_dims):
        places[axis] = batch[dim]
    window_axes = [axis for axis in range(len(shape)) if axis not in (*collapsed, *batch_dims)]
    for axis, dim in zip(window_axes, window_dims):
        places[axis] = places[axis] + grids[dim]
    return np.broadcast_to(np.ravel_multi_index(places, tuple(shape)) if shape else 0, result)


def reduced(step: Step, elements: np.ndarray) -> list[Picked]:
    """What a reduction or a product reads for each element. The axes that it sums come last."""
    params, shape = step.eqn.params, step.avals[0].shape
    if step.name != "dot_general":
        (x,), axes = step.inputs, sorted(params["axes"])
        lines = np.moveaxis(numbered(x.aval.shape), axes, range(len(shape), x.aval.ndim))
        return [Picked(x, lines.reshape(-1, *lines.shape[len(shape) :])[elements])]
    place, found = list(np.unravel_index(elements, shape) if shape else []), []
    shared = [place.pop(0) for _ in params["dimension_numbers"][1][0]]
    for x, summed, batch in zip(step.inputs, *params["dimension_numbers"]):
        free = [axis for axis in range(x.aval.ndim) if axis not in (*summed, *batch)]
        lines = numbered(x.aval.shape).transpose([*batch, *free, *summed])
        index = (np.zeros_like(elements), *shared, *(place.pop(0) for _ in free))
        found.append(Picked(x, lines[None][index]))
    return found


def reduced_count(step: Step) -> int:
    """How many terms a reduction or a product combines for each element."""
    params = step.eqn.params
    axes = params["dimension_numbers"][0][0] if step.name == "dot_general" else params["axes"]
    return math.prod(step.inputs[0].aval.shape[axis] for axis in axes)


def reshaped(step: Step, shape: tuple[int, ...]) -> Step:
    """An elementwise step, for operands that all have another shape."""
    like = lambda aval: jax.core.ShapedArray(shape, aval.dtype, aval.weak_type)
    inputs = tuple(Value(like(x.aval)) for x in step.inputs)
    eqn = step.eqn.replace(
        invars=[core.Var(x.aval) for x in inputs],
        outvars=[core.Var(like(aval)) for aval in step.avals],
    )
    return Step(eqn, inputs)


def picks_of(terms: Sequence[Term]) -> list[Picked]:
    seen, pending = dict[Term, None](), list(terms)
    while pending:
        if (term := pending.pop()) not in seen:
            seen[term] = None
            pending += term.args if isinstance(term, Applied) else ()
    return [term for term in seen if isinstance(term, Picked)]


def traced(term: Term, pick: Callable[[Picked], Any]) -> Any:
    """The value of a term, where `pick` gives its leaves, all in one shape."""

    @functools.cache
    def value(term: Term) -> Any:
        if isinstance(term, Picked):
            return pick(term)
        return graph.bind_step(term.step, list(map(value, term.args)))[0]

    return value(term)


def offsets_of(read: Read, aval: Any, picks: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """For elements of a read: the offset along each span, and the index into the trailing axes."""
    box = [len(span.offsets) for span in read.spans]
    *indices, trailing = np.unravel_index(picks, (*box, max(1, aval.size // math.prod(box))))
    return [span.start + span.spacing * k for span, k in zip(read.spans, indices)], trailing
