"""Views of an array through strides, to read and to write."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxstencil._api.arguments.arrays import kind_of
from jaxstencil._api.arguments.checks import static_ints
from jaxstencil._api.arguments.convert import as_array, as_wide_array
from jaxstencil._api.views import arguments
from jaxstencil._base.sizes import any_symbolic, ceil_div, comparable
from jaxstencil._ir.layout import Layout
from jaxstencil.lowering import registry
from jaxstencil.primitives import as_strided as primitives
from jaxstencil.primitives.batch_axes import sharded_like, whole_after


def as_strided(
    x: Any,
    shape: Any,
    strides: Any,
    offset: Any = 0,
    *,
    unit: str = "element",
    backend: str = "auto",
) -> jax.Array:
    """The array whose element `i` is `x.ravel()[offset + sum(i[k] * strides[k])]`.

    Args:
        x: any array. Its elements are counted in row-major order, however they lie in memory.
        shape: the shape of the view.
        strides: a step for each axis of the view, which may be zero or negative.
        offset: where the view's first element is. A JAX array is clamped so that the view fits;
            otherwise a view that leaves `x` raises.
        unit: "element", or "byte" for bytes of the dtype that `x` has before JAX narrows it.
        backend: "auto", or the name of the back end that must run this and its derivatives.
    """
    x = _in_rows(x, unit)
    layout, traced = _checked_view(x, shape, strides, offset, unit, backend)
    return _read(x, *traced, layout=layout, backend=backend)


def strided_set(
    x: Any,
    values: Any,
    shape: Any,
    strides: Any,
    offset: Any = 0,
    *,
    unit: str = "element",
    backend: str = "auto",
) -> jax.Array:
    """A new `x` in which the view that `as_strided` gives holds `values`.

    `values` broadcasts to `shape`. A view that overlaps itself raises. Under `jit`, the write is in
    place if `x` is donated or not used again.
    """
    return _checked_write(
        primitives.strided_set_p, x, values, shape, strides, offset, unit, backend
    )


def strided_add(
    x: Any,
    values: Any,
    shape: Any,
    strides: Any,
    offset: Any = 0,
    *,
    unit: str = "element",
    backend: str = "auto",
) -> jax.Array:
    """A new `x` with `values` added through the view. Where it overlaps itself, they accumulate."""
    return _checked_write(
        primitives.strided_add_p, x, values, shape, strides, offset, unit, backend
    )


def sliding_window_view(
    x: Any,
    window_shape: Any,
    axis: Any = None,
    *,
    subok: bool = False,
    writeable: bool = False,
    step: Any = 1,
) -> jax.Array:
    """Every window of `x`, on new trailing axes, as NumPy's function of this name gives them.

    `step`, an int or one for each window axis, keeps every n-th window. The result is a real array,
    unless it is reduced inside `fuse`. It is always a JAX array, whatever `subok` says.
    """
    if writeable:
        raise ValueError(
            "writeable must be False, since JAX arrays are immutable. Write through a view with "
            "strided_set or strided_add."
        )
    x = as_array(x, "x")
    sizes = static_ints(window_shape, "window_shape", 0)
    given = range(x.ndim) if axis is None else static_ints(axis, "axis")
    axes = [arguments.checked_axis(each, x.ndim) for each in given]
    if len(sizes) != len(axes):
        raise ValueError(
            f"window_shape must have an entry for each of the axes {tuple(axes)}, got {sizes}. "
            "Name the axes to slide along with `axis`."
        )
    steps = static_ints(step, "step", 1)
    if len(steps) not in (1, len(sizes)):
        raise ValueError(f"step must be an int or have {len(sizes)} entries, got {steps}.")
    counts, skips = list(x.shape), [1] * x.ndim
    for k, (each, size) in enumerate(zip(axes, sizes)):
        if size > comparable(counts[each]):
            raise ValueError(
                f"window_shape {sizes} is larger than x, of shape {x.shape}, along axis {each}. "
                "Pad x, or use a smaller window."
            )
        counts[each] -= size - 1
        if len(steps) == 1:
            skips[each] = steps[0]
        else:
            skips[each] *= steps[k]
    if any_symbolic(x.shape):
        return _gathered_windows(x, axes, sizes, skips)
    strides = Layout.dense(x.shape).strides
    cells = [
        (ceil_div(count, skip), stride * skip)
        for count, skip, stride in zip(counts, skips, strides)
    ]
    window = [(size, strides[each]) for each, size in zip(axes, sizes)]
    return _read(x, layout=Layout.of(cells + window), backend="auto")


def _gathered_windows(
    x: Any, axes: Sequence[int], sizes: Sequence[int], skips: Sequence[int]
) -> jax.Array:
    """For `jax.export`, where sizes may be symbolic and a `Layout` needs numbers."""
    for axis, size in zip(axes, sizes):
        starts = jnp.arange(x.shape[axis] - size + 1)
        x = jnp.moveaxis(jnp.take(x, starts[:, None] + jnp.arange(size)[None], axis), axis + 1, -1)
    return x[tuple(slice(None, None, skip) for skip in skips)]


@functools.partial(jax.jit, static_argnames=("layout", "backend"))
def _read(x: Any, *offset: Any, layout: Layout, backend: str) -> Any:
    rank = 0 if offset else layout.batch_rank(x.shape)
    x = whole_after(jnp.asarray(x), rank)
    return primitives.read(x, *offset, layout=layout.after(rank), batch_rank=rank, backend=backend)


@functools.partial(jax.jit, static_argnames=("primitive", "layout", "backend"))
def _write(
    x: Any, values: Any, *offset: Any, primitive: core.Primitive, layout: Layout, backend: str
) -> Any:
    if primitive is primitives.strided_set_p and layout.overlaps():
        raise ValueError(
            f"The view with shape {layout.shape} and element strides {layout.strides} overlaps "
            "itself, so strided_set would write to an element twice. Use strided_add to accumulate."
        )
    x, rank = jnp.asarray(x), 0 if offset else layout.batch_rank(x.shape)
    values = jax.lax.broadcast_to_rank(jnp.asarray(values).astype(x.dtype), len(layout.shape))
    arrays = whole_after(x, rank), whole_after(values, rank), *offset
    written = primitives.write(
        primitive, *arrays, layout=layout.after(rank), batch_rank=rank, backend=backend
    )
    return sharded_like(written, jax.typeof(x))


def _checked_write(
    primitive: core.Primitive,
    x: Any,
    values: Any,
    shape: Any,
    strides: Any,
    offset: Any,
    unit: str,
    backend: str,
) -> Any:
    x = _in_rows(x, unit)
    layout, traced = _checked_view(x, shape, strides, offset, unit, backend)
    is_python_int, values = isinstance(values, int), as_wide_array(values, "values")
    if values.ndim > len(layout.shape) or any(
        size not in (1, wanted) for size, wanted in zip(values.shape[::-1], layout.shape[::-1])
    ):
        raise ValueError(
            f"values has shape {values.shape}, which does not broadcast to shape {layout.shape}."
        )
    dtype: Any = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    if kind_of(values.dtype) > kind_of(dtype):
        raise TypeError(
            f"values has dtype {values.dtype}, which x, of dtype {dtype}, cannot hold. Convert one "
            "of them with astype."
        )
    if isinstance(values, np.ndarray):
        # An integer may fit x, and yet not the 32 bits that JAX would narrow it to on the way.
        if values.dtype.kind in "iu":
            cast = values.astype(dtype)
            if not jnp.issubdtype(dtype, jnp.integer) or np.array_equal(cast, values):
                values = cast
            elif is_python_int:
                raise ValueError(f"values is {values}, which x, of dtype {dtype}, cannot hold.")
        values = as_array(values, "values")
    return _write(x, values, *traced, primitive=primitive, layout=layout, backend=backend)


def _in_rows(x: Any, unit: str) -> Any:
    if unit == "byte" and isinstance(x, np.ndarray) and not x.flags.c_contiguous:
        warnings.warn(
            f"x lies in memory with strides {x.strides}, but the bytes counted are those of a "
            "row-major copy. Take x and its strides from np.ascontiguousarray(x).",
            stacklevel=3,
        )
    return as_array(x, "x")


def _checked_view(
    x: Any, shape: Any, strides: Any, offset: Any, unit: str, backend: str
) -> tuple[Layout, list[Any]]:
    """The layout in elements, and the offset if that is known only at run time."""
    registry.check_backend_name(primitives.as_strided_p, backend)
    if any_symbolic(x.shape):
        raise TypeError(
            f"x has the symbolic shape {x.shape}, but strides need sizes. Write the view for one "
            "entry of the open axis, and apply jax.vmap."
        )
    if unit not in ("element", "byte"):
        raise ValueError(f"unit must be 'element' or 'byte', got {unit!r}.")
    traced = [offset] if isinstance(offset, jax.Array) else []
    if traced and (offset.ndim or not jnp.issubdtype(offset.dtype, jnp.integer)):
        raise TypeError(
            f"offset must be one integer, got an array of {offset.dtype} with shape "
            f"{offset.shape}. Use jax.vmap for many offsets."
        )
    given = arguments.checked_layout(shape, strides, 0 if traced else offset)
    layout, width = Layout.of(given.axes, given.offset), x.dtype.itemsize
    if unit == "byte":
        if (in_elements := _from_bytes(layout, width)) is None:
            raise ValueError(
                f"With unit='byte', strides {given.strides} and offset {given.offset} must be "
                f"multiples of {width}, the size of a {x.dtype}. For others, use from_buffer."
            )
        layout, traced = in_elements, [each // width for each in traced]
    fits = lambda view: view.span <= x.size if traced else view.fits(x.size)
    if layout.size == 0 or fits(layout):
        return layout, traced
    if unit == "byte":
        raise ValueError(arguments.out_of_bounds(given, x.size * width, unit, "x", width))
    message = arguments.out_of_bounds(given, x.size, unit, "x")
    # NumPy's strides may come from a 64-bit array that JAX has since narrowed.
    guesses = [_from_bytes(layout, each) for each in (width, 8)]
    if any(layout.strides) and any(guess is not None and fits(guess) for guess in guesses):
        message += (
            " These look like byte strides, as NumPy has them. Divide them by the item size, or "
            "pass unit='byte'."
        )
    elif layout.first < 0 and layout.backward_axes:
        message += (
            " A negative stride walks back from `offset`, so give an offset that leaves room."
        )
    raise ValueError(message)


def _from_bytes(layout: Layout, width: int) -> Layout | None:
    if any(count % width for count in (*layout.strides, layout.offset)):
        return None
    return Layout(layout.shape, tuple(s // width for s in layout.strides), layout.offset // width)
