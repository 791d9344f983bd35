"""What an operation on whole arrays does at one cell: the inverse of batching.

*Labels* say which dimensions of an array follow the cells, and which axis of the cells each one
follows. At a cell, the array has lost those dimensions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxstencil._ir import graph, movement
from jaxstencil._ir.graph import Step

Labels = tuple[int | None, ...]
# For each dimension of the result along which an operation is a map, that dimension in each
# operand, or None if the operand is the same all along it.
_Sources = dict[int, Sequence[int | None]]

REDUCTIONS = frozenset(f"reduce_{name}" for name in "and max min or prod sum xor".split())
_ELEMENTWISE = movement.ELEMENTWISE | set(
    """bessel_i0e bessel_i1e clz copy digamma eq_to erf_inv igamma igammac le_to lgamma
    lt_to name nextafter polygamma population_count pvary reduce_precision
    regularized_incomplete_beta zeta""".split()
)


def operand_labels(step: Step, labels: Labels) -> list[Labels] | None:
    """The operands' labels, given the result's, or None if a cell needs other cells' values."""
    sources = _sources(step)
    result: list[list[int | None]] = [[None] * x.aval.ndim for x in step.inputs]
    for dim, label in enumerate(labels):
        if label is None:
            continue
        if dim not in sources:
            return None
        for operand, source in zip(result, sources[dim]):
            if source is not None:
                operand[source] = label
    return list(map(tuple, result))


def at_cell(step: Step, labels: Labels, arrays: Sequence[Any]) -> list[Any]:
    """The step's results at one cell, from its operands there."""
    name, params, inner = step.name, step.eqn.params, operand_labels(step, labels)
    assert inner is not None
    shape = _kept(step.avals[0].shape, labels)
    if name in _ELEMENTWISE:
        # An operand of size 1 along a dimension has no label there, and has yet to lose it.
        shapes = [_kept(x.aval.shape, labels) for x in step.inputs]
        return rebound(
            step, [x if jnp.shape(x) == s else x.reshape(s) for x, s in zip(arrays, shapes)]
        )
    if name in REDUCTIONS or name in ("argmax", "argmin"):
        return rebound(step, arrays, axes=_renumbered(params["axes"], inner[0]))
    if name == "dot_general":
        numbers = [tuple(map(_renumbered, pair, inner)) for pair in params["dimension_numbers"]]
        return rebound(step, arrays, dimension_numbers=tuple(numbers))
    if name == "broadcast_in_dim":
        given = params["broadcast_dimensions"]
        sizes = [n for n, dim in zip(step.inputs[0].aval.shape, given) if labels[dim] is None]
        x, dims = jnp.reshape(arrays[0], sizes), _renumbered(given, labels)
        return [x if tuple(sizes) == shape else lax.broadcast_in_dim(x, shape, dims)]
    if name == "transpose":
        return [jnp.transpose(arrays[0], _renumbered(params["permutation"], inner[0]))]
    if name in ("reshape", "squeeze"):
        return [jnp.reshape(arrays[0], shape)]
    # The rest keep their parameters' numbering, by seeing a batch of one cell.
    ones = lambda sizes, marks: tuple(n if m is None else 1 for n, m in zip(sizes, marks))
    sized = {"limit_indices": inner, "slice_sizes": inner, "shape": [labels]}
    changes = {key: ones(params[key], marks[0]) for key, marks in sized.items() if key in params}
    results = rebound(step, list(map(lax.expand_dims, arrays, map(_dims, inner))), **changes)
    return [lax.squeeze(result, _dims(labels)) for result in results]


def rebound(step: Step, arrays: Sequence[Any], **changes: Any) -> list[Any]:
    changes |= {name: None for name in ("sharding", "out_sharding") if name in step.eqn.params}
    eqn = step.eqn.replace(params=step.eqn.params | changes)
    return list(graph.bind_step(Step(eqn, step.inputs), arrays))


def _dims(labels: Labels) -> list[int]:
    return [dim for dim, label in enumerate(labels) if label is not None]


def _kept(shape: Sequence[int], labels: Labels) -> tuple[int, ...]:
    return tuple(size for size, label in zip(shape, labels) if label is None)


def _renumbered(dims: Sequence[int], labels: Labels) -> tuple[int, ...]:
    return tuple(labels[:dim].count(None) for dim in dims if labels[dim] is None)


def _sources(step: Step) -> _Sources:
    shapes, params = [x.aval.shape for x in step.inputs], step.eqn.params
    result = step.avals[0].shape
    if step.name in _RULES:
        return _RULES[step.name](result, *shapes, **params)
    if step.name in REDUCTIONS:
        return _without(shapes[0], params["axes"])
    if step.name in _ELEMENTWISE:
        touched: Any = ()
    elif step.name in _TOUCHED:
        touched = _TOUCHED[step.name](result, *shapes[:1], **params)
    else:
        return {}
    return {
        dim: [dim if shape and shape[dim] == size else None for shape in shapes]
        for dim, size in enumerate(result)
        if dim not in touched
    }


def _without(shape: Sequence[int], dropped: Sequence[int]) -> _Sources:
    return dict(enumerate([dim] for dim in range(len(shape)) if dim not in dropped))


def _broadcast(result: Any, shape: Any, /, *, broadcast_dimensions: Any, **_: Any) -> _Sources:
    given = {dim: k for k, dim in enumerate(broadcast_dimensions) if shape[k] == result[dim]}
    return {dim: [given.get(dim)] for dim in range(len(result))}


def _reshape(result: Any, shape: Any, /, *, dimensions: Any, **_: Any) -> _Sources:
    """A dimension survives if it has the same size, and as many elements before it."""
    places = {(math.prod(shape[:k]), size): k for k, size in enumerate(shape) if size > 1}
    found = {dim: places.get((math.prod(result[:dim]), size)) for dim, size in enumerate(result)}
    return {dim: [k] for dim, k in found.items() if k is not None and dimensions is None}


def _stack(result: Any, /, *shapes: Any, axis: int, **_: Any) -> _Sources:
    return {k + (k >= axis): [k] * len(shapes) for k in range(len(result) - 1)}


def _dot(result: Any, left: Any, right: Any, /, *, dimension_numbers: Any, **_: Any) -> _Sources:
    summed, batch = dimension_numbers
    free = [
        [k for k in range(len(shape)) if k not in (*summed[side], *batch[side])]
        for side, shape in enumerate([left, right])
    ]
    pairs = [*zip(*batch), *((k, None) for k in free[0]), *((None, k) for k in free[1])]
    return dict(enumerate(pairs))


def _gather(
    result: Any, shape: Any, indices: Any, /, *, dimension_numbers: Any, slice_sizes: Any, **_: Any
) -> _Sources:
    window_dims, collapsed, indexed, batch, index_batch = dimension_numbers
    window_axes = [k for k in range(len(shape)) if k not in (*collapsed, *batch)]
    sources: _Sources = {
        dim: [k, None]
        for dim, k in zip(window_dims, window_axes)
        if slice_sizes[k] == shape[k] and k not in indexed
    }
    for k, dim in enumerate(dim for dim in range(len(result)) if dim not in window_dims):
        sources[dim] = [dict(zip(index_batch, batch)).get(k), k]
    return sources


def _resized(result: Any, shape: Any, /, **_: Any) -> list[int]:
    return [dim for dim, size in enumerate(result) if size != shape[dim]]


def _named(*names: str) -> Callable[..., list[Any]]:
    return lambda *shapes, **params: [params[name] for name in names if name in params]


_RULES: dict[str, Callable[..., _Sources]] = {
    "argmax": lambda result, shape, /, *, axes, **_: _without(shape, axes),
    "argmin": lambda result, shape, /, *, axes, **_: _without(shape, axes),
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "gather": _gather,
    "reshape": _reshape,
    "squeeze": lambda result, shape, /, *, dimensions: _without(shape, dimensions),
    "stack": _stack,
    "transpose": lambda *shapes, permutation: dict(enumerate([k] for k in permutation)),
    "unstack": lambda result, shape, /, *, axis, **_: _without(shape, [axis]),
}

# Operations that keep their rank, and the dimensions along which they are not maps.
_TOUCHED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        "concatenate cumlogsumexp cummax cummin cumprod cumsum iota sort split".split(),
        _named("axis", "dimension"),
    ),
    "dynamic_slice": _resized,
    "fft": lambda result, shape, *, fft_lengths, **_: range(len(shape))[-len(fft_lengths) :],
    "pad": lambda *shapes, padding_config: [k for k, c in enumerate(padding_config) if any(c)],
    "rev": lambda *shapes, dimensions: dimensions,
    "slice": _resized,
    "top_k": lambda result, shape, *, axis, **_: [axis % len(shape)],
}
