"""Maps any JAX function over windows, building only a tile of them at a time.

Reverse mode builds each tile again, so it too needs memory in proportion to the input.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxstencil._base import compat
from jaxstencil._ir.kernel import Span
from jaxstencil._ir.layout import Layout
from jaxstencil.lowering.offsets import index_dtype
from jaxstencil.primitives import as_strided
from jaxstencil.primitives.batch_axes import whole_along

# Each trip of a gradient's loop adds to the whole input's cotangent, so tiles cannot be much less.
_TILES_PER_INPUT = 8
_LEAST_TILE = 8192

CellFunction = Callable[..., Sequence[Any]]


class Windows(NamedTuple):
    """What each cell reads of an array: a span for each leading axis, and the other axes whole.

    Spans stay inside the array, and follow the cells' axes in order.
    """

    array: Any
    spans: tuple[Span, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        box = tuple(span.size for span in self.spans if span.size is not None)
        return box + self.array.shape[len(self.spans) :]


def by_tiles(
    fun: CellFunction, shape: Sequence[int], sources: Sequence[Windows], width: int
) -> list[Any]:
    """`width` is the most elements that `fun` holds in one array."""
    sliding = {span.axis for each in sources for span in each.spans if span != Span(span.axis)}
    whole = lambda spans: [k for k, span in enumerate(spans) if span.axis in sliding]
    sources = [Windows(whole_along(array, whole(spans)), spans) for array, spans in sources]
    elements = max(source.array.size for source in sources)
    budget = max(_LEAST_TILE, elements // _TILES_PER_INPUT)
    # Batch axes may be split between devices, so they are cut only if that cannot be avoided.
    limits = [(axis, budget) for axis in sorted(sliding)]
    limits += [(axis, max(budget, elements)) for axis in range(len(shape)) if axis not in sliding]
    return _looped(fun, list(shape), sources, [(axis, n // width) for axis, n in limits])


def _all_at_once(fun: CellFunction, shape: Sequence[int], sources: Sequence[Windows]) -> list[Any]:
    for axis in reversed(range(len(shape))):
        in_axes = [0 if any(s.axis == axis for s in each.spans) else None for each in sources]
        fun = jax.vmap(fun, in_axes, axis_size=shape[axis])
    return list(fun(*(_built(source, shape) for source in sources)))


def _looped(
    fun: CellFunction, shape: list[int], sources: Sequence[Windows], limits: list[tuple[int, int]]
) -> list[Any]:
    """`limits` has the axes to cut, each with the number of cells above which it is cut."""
    if not limits:
        return _all_at_once(fun, shape, sources)
    (axis, most_cells), *later = limits
    extent = max(1, most_cells * shape[axis] // math.prod(shape))
    if extent >= shape[axis]:
        return _looped(fun, shape, sources, later)

    def tile(count: int, first: Any) -> list[Any]:
        parts = [_part(source, axis, first, count) for source in sources]
        return _looped(fun, [*shape[:axis], count, *shape[axis + 1 :]], parts, later)

    trips, rest = divmod(shape[axis], extent)
    dtype = index_dtype(max(n for source in sources for n in (shape[axis], *source.array.shape)))
    body = jax.checkpoint(functools.partial(tile, extent), prevent_cse=False)
    with compat.plain_control_flow():
        stacked = lax.map(body, lax.iota(dtype, trips) * extent)
    results = [lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2) for x in stacked]
    if rest:
        ends = jax.checkpoint(functools.partial(tile, rest, trips * extent))()
        results = [lax.concatenate(pair, axis) for pair in zip(results, ends)]
    return results


def _part(source: Windows, axis: int, first: Any, count: int) -> Windows:
    """What `count` cells along `axis` read."""
    array, spans = source.array, list(source.spans)
    for k, span in enumerate(spans):
        if span.axis == axis:
            low, high = span.reach
            start, length = first * span.stride + low, span.stride * (count - 1) + high - low + 1
            array = lax.dynamic_slice_in_dim(array, start, length, k, allow_negative_indices=False)
            spans[k] = span._replace(start=span.start - low)
    return Windows(array, tuple(spans))


def _built(source: Windows, shape: Sequence[int]) -> Any:
    """Every window, after an axis for each span."""
    array, spans = source
    is_batch = lambda k: spans[k] == Span(spans[k].axis) and array.shape[k] == shape[spans[k].axis]
    batch = [k for k in range(len(spans)) if is_batch(k)]
    sliding = [k for k in range(len(spans)) if k not in batch]
    if not sliding:
        return array
    array = array.transpose([*batch, *sliding, *range(len(spans), array.ndim)])
    array = whole_along(array, range(len(batch), array.ndim))
    axes = Layout.dense(array.shape[len(batch) :]).axes
    steps = [(spans[k], step) for k, (_, step) in zip(sliding, axes)]
    cells = [(shape[span.axis], span.stride * step) for span, step in steps]
    box = [(span.size, span.spacing * step) for span, step in steps if span.size is not None]
    offset = sum(span.start * step for span, step in steps)
    layout = Layout.of([*cells, *box, *axes[len(sliding) :]], offset)
    view = as_strided.read(array, layout=layout, batch_rank=len(batch), backend="auto")
    return jnp.moveaxis(view, range(len(spans)), [*batch, *sliding])
