"""Traces a user's function at one cell."""

from __future__ import annotations

import dataclasses
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.arrays import holds_keys
from jaxstencil._api.masking import rewrite_graph
from jaxstencil._api.python import explained, traced_either_way
from jaxstencil._api.python.wrapping import warn_of_wrapped_entries
from jaxstencil._api.stencils import counting
from jaxstencil._api.stencils.fields import Field
from jaxstencil._api.stencils.hoist import Halo, hoist_reads
from jaxstencil._api.stencils.options import Options
from jaxstencil._api.stencils.reads import WindowRead
from jaxstencil._api.stencils.window import OtherRank, Window
from jaxstencil._base import meshes
from jaxstencil._ir import graph

# `call(fun, windows)` calls the kernel, with windows in the places of its fields.
Call = Callable[[Callable[..., Any], Sequence[Window]], Any]

_SCALAR = "This indexes a scalar, such as one cell of a window."
_CHANNELS = (
    f"{_SCALAR} An axis that `axes=` leaves out is a batch axis, of which a kernel sees one entry. "
    "To read a cell's channels, give the stencil `channels='first'` or `'last'` in its place."
)


@dataclasses.dataclass(frozen=True)
class Captured:
    """A function of one cell, before any boundary rule. Channels are last in `fields`."""

    fields: list[Field]
    windows: list[Window]
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    body: list[graph.Value]
    result_tree: Any
    reaches: list[Halo]
    halo: Halo


def capture(fun: Callable[..., Any], call: Call, fields: list[Field], options: Options) -> Captured:
    if not fields:
        raise TypeError(
            "A stencil needs an array with at least one axis among its positional arguments. "
            "Scalars, keyword arguments and those in `standard_indexing` arrive whole."
        )
    if options.channels is None:
        return _on_grid(fun, call, fields, options, fields[0].array.ndim)
    least = min(fields, key=lambda field: field.array.ndim)
    # A kernel may unpack `a.position` before its first index, and so fail for any other rank.
    untried, errors = list(range(least.array.ndim, 0, -1)), list[Exception]()
    counts: list[int] = []
    while untried:
        try:
            return _on_grid(fun, call, fields, options, untried.pop(0))
        except OtherRank as other:
            counts.append(other.indices)
            if other.indices not in untried and (len(counts) > 1 or not errors):
                raise TypeError(
                    f"Window `{other.window.name}` got {other.indices} indices. With channels, "
                    "give every window one offset for each axis of the grid, of which there are "
                    f"at most {least.array.ndim}, since `{least.name}` has shape "
                    f"{least.array.shape}. Then pick a channel, as in `a[0, 1][2]`."
                ).with_traceback(other.__traceback__) from None
            untried, errors = ([other.indices], []) if other.indices in untried else ([], errors)
        except (IndexError, TypeError, ValueError) as error:
            errors.append(error)
    raise errors[0]


def _on_grid(
    fun: Callable[..., Any], call: Call, fields: list[Field], options: Options, ndim: int
) -> Captured:
    """The grid has `ndim` axes, of which some may be batch axes."""
    axes = options.stencil_axes(ndim)
    windows = [
        Window(f.name, f.array.shape, read_dtype(f.array.dtype), len(axes), options.channels)
        for f in fields
    ]
    if options.channels == "first":
        fields = [dataclasses.replace(f, array=to_front(f.array, ndim)) for f in fields]
    if options.channels is None:
        _check_shapes(fields, windows, options, axes, None)
    with meshes.off_mesh():
        (jaxpr, shapes), is_python = _trace_with_clear_errors(fun, call, windows)
    if options.channels is not None:
        _check_shapes(fields, windows, options, axes, ndim)
    if not is_python:
        warn_of_wrapped_entries(jaxpr)
    neighborhood = options.neighborhood
    if jaxpr.effects:
        effects = ", ".join(map(str, jaxpr.effects))
        raise TypeError(
            f"A kernel must be pure, but this one has effects ({effects}). Print, store and use "
            "named axes outside the stencil, and pass values in or out."
        )
    with meshes.off_mesh():
        body, reads = hoist_reads(jaxpr, neighborhood)
        body = rewrite_graph(body) if is_python else body
    for value in graph.inputs_of(body):
        if not any(value.label.window is window for window in windows):
            raise TypeError(
                f"This kernel reads window `{value.label.window.name}` of another stencil. Index "
                "it in its own kernel, and pass the value on."
            )
    halo = _reach(reads, len(axes))
    if neighborhood is not None:
        declared = tuple((min(low, 0), max(high, 0)) for low, high in neighborhood)
        if any(low < least or high > most for (low, high), (least, most) in zip(halo, declared)):
            raise ValueError(
                f"neighborhood={neighborhood} is narrower than the kernel's reads, which span "
                f"{halo}. Widen it, or leave it out to have it inferred."
            )
        halo = declared
    reaches = [_reach([r for r in reads if r.window is w], len(axes)) for w in windows]
    shape, tree = fields[0].array.shape[:ndim], jax.tree.structure(shapes)
    return Captured(fields, windows, shape, axes, body, tree, reaches, halo)


def to_front(array: Any, count: int) -> Any:
    """With its last `count` axes first."""
    return (
        array if count in (0, array.ndim) else jnp.moveaxis(array, range(-count, 0), range(count))
    )


def read_dtype(dtype: Any) -> np.dtype:
    """Narrow integers are widened, so that a sum of pixels does not wrap."""
    is_narrow = jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < 4
    return np.dtype(np.int32) if is_narrow else dtype


def _check_shapes(
    fields: Sequence[Field],
    windows: Sequence[Window],
    options: Options,
    axes: Sequence[int],
    ndim: int | None,
) -> None:
    needed = fields[0].array.shape[:ndim]
    for field, window in zip(fields[1:], windows[1:]):
        shape = field.array.shape[:ndim]
        if len(shape) != len(needed) or any(have < need for have, need in zip(shape, needed)):
            raise ValueError(
                f"Window `{field.name}` has shape {window.shape}, which does not cover the shape "
                f"{needed} of `{fields[0].name}`. To get it whole, pass it by keyword or add "
                f"`standard_indexing=({field.argument!r},)`."
                + " To read vectors at its cells, use a stencil's `channels=`."
                * (ndim is None)
            )
    if not all(isinstance(field.array.shape[axis], int) for field in fields for axis in axes):
        raise TypeError(
            f"The stencil axes need fixed sizes, but `{fields[0].name}` has shape "
            f"{windows[0].shape}. Only batch axes, those left out of `axes=`, may be symbolic."
        )
    if options.neighborhood is not None and len(options.neighborhood) != len(axes):
        raise ValueError(
            f"neighborhood has {len(options.neighborhood)} pairs, but the stencil has {len(axes)} "
            "axes. Give a (low, high) pair for each."
        )


def _checked_result(result: Any) -> Any:
    is_window = lambda node: isinstance(node, Window)
    leaves = jax.tree.leaves(result, is_leaf=is_window)
    if not leaves:
        raise TypeError(f"A kernel must return the cell's value, but this one returned {result!r}.")
    for leaf in leaves:
        if is_window(leaf):
            leaf.refuse()
        is_number = isinstance(leaf, (jax.Array, np.ndarray, np.generic, numbers.Number))
        if not is_number or holds_keys(leaf):
            raise TypeError(f"A kernel must return numbers or arrays of numbers, got {leaf!r}.")
    return result


def _trace_with_clear_errors(fun: Callable[..., Any], call: Call, windows: Sequence[Window]) -> Any:
    trace = lambda wrap: counting.trace(lambda: _checked_result(call(wrap(fun), windows)))
    try:
        return traced_either_way(trace)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        fix = None
        # JAX's own complaints about an unindexed window name its type or show its repr.
        if re.search(r"Window[('>]", str(error)):
            fix = _unindexed_message([w for w in windows if repr(w) in str(error)] or windows)
        if counting.is_refusal(error):
            fix = f"JAX cannot subtract bools here. {counting.FIX}."
        if isinstance(error, IndexError) and "0-dimensional" in str(error):
            has_batch = windows[0].ndim > windows[0]._rank and not windows[0]._channels
            fix = _CHANNELS if has_batch else _SCALAR
        if fix is None:
            raise
        raise explained(error, fix) from None


def _unindexed_message(suspects: Sequence[Window]) -> str:
    if len(suspects) == 1:
        return suspects[0].unindexed_message()
    names = ", ".join(f"`{window.name}`" for window in suspects)
    return (
        f"One of {names} is used without an index. For example, {suspects[-1].unindexed_message()}"
    )


def _reach(reads: Sequence[WindowRead], rank: int) -> Halo:
    ends: list[list[int]] = [[0] for _ in range(rank)]
    for read in reads:
        for axis, entry in enumerate(read.offsets):
            ends[axis] += [entry] if isinstance(entry, int) else [entry[0], entry[-1]]
    return tuple((min(offsets), max(offsets)) for offsets in ends)
