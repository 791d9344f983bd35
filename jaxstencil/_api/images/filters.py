"""The stencil of each kind of filter, and the types that it computes in.

SciPy computes in double precision and then casts as C does. Here integers are computed exactly
wherever that is possible, and anything else in the precision of the input and the output.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._api.arguments.compiled import jit_per_function
from jaxstencil._api.arguments.static import Static, unwrap_static
from jaxstencil._api.images.arguments import Frame, checked_cval
from jaxstencil._api.python import traced_either_way
from jaxstencil._api.stencils.capture import read_dtype
from jaxstencil._compiler.windows.weighing import outer_factors

# A filter is one stencil while its window is this small, and otherwise one for each axis.
_LARGEST_AT_ONCE = 1 << 17
# A result this few roundings from a whole number is taken for it, so that flat areas stay so.
_ROUNDINGS = 4


def _compiled(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`fun(x, cval, *arrays, **static)`, where a `cval` that is known is static too."""

    def call(x: Any, cval: Any, *arrays: Any, static: Any) -> Any:
        cval = cval.value if isinstance(cval, Static) else cval
        return fun(jnp.asarray(x), cval, *arrays, **dict(static))

    call.__name__ = fun.__name__
    jitted = jax.jit(call, static_argnames="static")
    return lambda x, cval, *arrays, **static: jitted(
        x, _wrapped(cval), *arrays, static=tuple(static.items())
    )


def _wrapped(cval: Any) -> Any:
    cval = checked_cval(cval)
    if isinstance(cval, jax.core.Tracer):
        return cval
    return Static(math.nan if cval != cval else cval, type(cval))


def correlated(x: Any, cval: Any, weights: Any, frame: Frame, dtype: np.dtype) -> Any:
    """As in SciPy, a cell whose weight is zero is not read."""
    if isinstance(weights, np.ndarray):
        mask = weights != 0
        if mask.any() and weights.size > 1 and (weights[mask] == weights[mask][0]).all():
            scale = _exact_if_whole(weights[mask][0])
            return _weighted(x, cval, scale, frame=frame.only(mask), dtype=dtype)
        if (
            dtype.kind == "f"
            and weights.ndim > 1
            and mask.all()
            and (lines := outer_factors(weights))
        ):
            return _weighted(x, cval, *lines, frame=frame, dtype=dtype)
        frame, weights = frame.only(mask), _exact_if_whole(weights)
    return _weighted(x, cval, weights, frame=frame, dtype=dtype)


def separable(x: Any, cval: Any, lines: Sequence[Any], frame: Frame, dtype: np.dtype) -> Any:
    """A line of weights along each axis in turn, with the result cast to `dtype` after each."""
    return _separable(x, cval, *map(_exact_if_whole, lines), frame=frame, dtype=dtype)


def _exact_if_whole(weights: Any) -> Any:
    if isinstance(weights, jax.core.Tracer) or weights.dtype.kind == "c":
        return weights
    is_whole = np.all(np.abs(weights) < 2**31) and np.all(weights == np.trunc(weights + 0.0))
    return np.asarray(weights, np.int32 if is_whole else np.float64)


def _weighted_pass(x: Any, cval: Any, *weights: Any, frame: Frame, dtype: np.dtype) -> Any:
    """There is one weight, or one for each cell, or a line of them for each axis."""
    working = _working_type(x, cval, weights, frame, dtype)
    weights = tuple(jnp.asarray(each).astype(working) for each in weights)

    def total(window: Any) -> Any:
        window = window.astype(working)
        if len(weights) > 1:
            window *= functools.reduce(lambda a, b: a[..., None] * b[(None,) * a.ndim], weights)
        elif weights and weights[0].ndim:
            window *= weights[0]
        is_scaled = len(weights) == 1 and not weights[0].ndim
        total = window.sum(where=frame.mask, dtype=working)
        total = total * weights[0] if is_scaled else total
        if working.kind == "f" and dtype.kind in "biu":
            whole, slack = jnp.rint(total), _ROUNDINGS * np.finfo(working).eps
            total = jnp.where(abs(total - whole) <= slack * abs(total), whole, total)
        return cast(total, dtype)

    return frame.apply(total, _able_to_hold(x, cval, frame, working), cval)


_weighted = _compiled(_weighted_pass)


@_compiled
def _separable(x: Any, cval: Any, *lines: Any, frame: Frame, dtype: np.dtype) -> Any:
    is_rounded = dtype.kind in "biu" and _working_type(x, cval, lines, frame, dtype).kind == "f"
    is_padded = "constant" in frame.boundaries and not (isinstance(cval, int) and cval == 0)
    if not lines or not (is_rounded or is_padded or frame.count > _LARGEST_AT_ONCE):
        return _weighted_pass(x, cval, *lines, frame=frame, dtype=dtype)
    for k, line in enumerate(lines):
        x = _weighted_pass(x, cval, line, frame=frame.along(k), dtype=dtype)
    return x


def _mean_pass(x: Any, cval: Any, frame: Frame, dtype: np.dtype) -> Any:
    working = _working_type(x, cval, (), frame, dtype)
    if working.kind in "iu" and (x.dtype.itemsize > 2 or frame.count >= 1 << 15):
        working = jnp.result_type(float)
    count = np.asarray(frame.count, working)
    mean = lambda window: cast(lax.div(window.astype(working).sum(dtype=working), count), dtype)
    return frame.apply(mean, _able_to_hold(x, cval, frame, working), cval)


@_compiled
def mean(x: Any, cval: Any, *, frame: Frame, dtype: np.dtype) -> Any:
    if not frame.axes or (dtype.kind not in "biu" and frame.count <= _LARGEST_AT_ONCE):
        return _mean_pass(x, cval, frame, dtype)
    for k in [k for k, size in enumerate(frame.shape) if size > 1] or [0]:
        x = _mean_pass(x, cval, frame.along(k), dtype)
    return x


@_compiled
def laplacian(x: Any, cval: Any, *, frame: Frame, dtype: np.dtype) -> Any:
    working = _working_type(x, cval, (), frame, dtype)

    def total(window: Any) -> Any:
        at = lambda k, i: window[tuple(i if j == k else 1 for j in range(window.ndim))].astype(
            working
        )
        terms = [at(k, 0) + at(k, 2) - 2 * at(k, 1) for k in range(window.ndim)]
        return functools.reduce(jnp.add, (cast(term, dtype) for term in terms or [window]))

    return frame.apply(total, _able_to_hold(x, cval, frame, working), cval)


@_compiled
def ranked(x: Any, cval: Any, *, frame: Frame, rank: int, dtype: np.dtype) -> Any:
    _check_real(x)

    def pick(window: Any) -> Any:
        cells = frame.cells(window)
        if 0 < rank < frame.count - 1:
            return cast(jnp.sort(cells)[rank], dtype)
        return cast(cells.max() if rank else cells.min(), dtype)

    if frame.holes is not None or 0 < rank < frame.count - 1:
        return frame.apply(pick, x, _as_type_of(x, cval))
    # SciPy takes these an axis at a time, with `cval` as it is, and casts after each.
    is_large = frame.count > _LARGEST_AT_ONCE
    if len(frame.axes) > 1 and (is_large or not (np.can_cast(x.dtype, dtype) and _fits(x, cval))):
        for k, size in enumerate(frame.shape):
            if size > 1:
                x = ranked(x, cval, frame=frame.along(k), rank=min(rank, size - 1), dtype=dtype)
        return cast(x, dtype)
    if x.dtype.kind in "biu" and "constant" in frame.boundaries:
        x, cval = _for_an_extreme(x, cval, frame, dtype, is_max=rank > 0)
    elif dtype.kind == "f" and dtype.itemsize > x.dtype.itemsize:
        x = _able_to_hold(x, cval, frame, dtype)
    return frame.apply(pick, x, cval)


def _range_of(dtype: np.dtype) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _fits(x: Any, cval: Any) -> bool:
    if x.dtype.kind not in "biu":
        return True
    low, high = _range_of(x.dtype)
    return isinstance(cval, int) and low <= cval <= high


def _for_an_extreme(x: Any, cval: Any, frame: Frame, dtype: np.dtype, is_max: bool) -> Any:
    """A `cval` that can never win, as an infinity that hides the border, needs no wider type."""
    low, high = _range_of(x.dtype)
    if isinstance(cval, jax.core.Tracer):
        if dtype.kind != "f":
            return x, cval.astype(x.dtype) if cval.dtype == x.dtype else (1.0 * cval).astype(
                x.dtype
            )
    elif cval <= low if is_max else cval >= high:
        return x, np.asarray(low if is_max else high, x.dtype)
    return _able_to_hold(x, cval, frame, _float_type(x.dtype, dtype)), cval


def shaped_extreme(x: Any, cval: Any, heights: Any, frame: Frame, is_max: bool, dtype: Any) -> Any:
    return _shaped(x, cval, _exact_if_whole(heights), frame=frame, is_max=is_max, dtype=dtype)


@_compiled
def _shaped(x: Any, cval: Any, heights: Any, *, frame: Frame, is_max: bool, dtype: np.dtype) -> Any:
    _check_real(x)
    working = _working_type(x, 0, [heights], frame, dtype)

    def extreme(window: Any) -> Any:
        window, offsets = window.astype(working), heights.astype(working)
        cells = frame.cells(window + offsets if is_max else window - offsets)
        return cast(cells.max() if is_max else cells.min(), dtype)

    return frame.apply(extreme, x, _as_type_of(x, cval))


def generic(x: Any, cval: Any, function: Any, extras: Any, frame: Frame, dtype: np.dtype) -> Any:
    return _generic_of(function)(x, _wrapped(cval), extras, frame=frame, dtype=dtype)


def _generic(function: Any, x: Any, cval: Any, extras: Any, *, frame: Frame, dtype: Any) -> Any:
    x, cval = jnp.asarray(x), cval.value if isinstance(cval, Static) else cval
    (args, kwargs), working = unwrap_static(extras), _float_type(x.dtype, dtype)

    def value(function: Any, window: Any) -> Any:
        result = jnp.asarray(function(frame.cells(window).astype(working), *args, **kwargs))
        if result.size != 1:
            raise ValueError(f"function must return one number, got shape {result.shape}.")
        return cast(result.reshape(()), dtype)

    x = _able_to_hold(x, cval, frame, working)
    run = lambda wrap: frame.apply(functools.partial(value, wrap(function)), x, cval)
    return traced_either_way(run)[0]


_generic_of = jit_per_function(_generic, "generic_filter", ("frame", "dtype"))


def cast(x: Any, dtype: np.dtype) -> Any:
    """As C does: a float loses its fraction, and an integer that does not fit wraps round."""
    if dtype.kind not in "biu" or not jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(dtype)
    if dtype == np.uint32 and x.dtype == np.float64:
        return x.astype(np.int64).astype(dtype)
    if dtype.kind == "u" and dtype.itemsize >= 4:
        return jnp.where(x < 0, -(-x).astype(dtype), x.astype(dtype))
    return x.astype(dtype if dtype.itemsize >= 4 else np.int32).astype(dtype)


def _working_type(x: Any, cval: Any, weights: Sequence[Any], frame: Frame, dtype: Any) -> np.dtype:
    given = [x.dtype, dtype, *(each.dtype for each in weights)]
    if all(each.kind in "biu" for each in given) and _holds(x, cval, frame):
        return np.dtype(f"i{max(4, x.dtype.itemsize, dtype.itemsize)}")
    return _float_type(x.dtype, dtype)


def _float_type(*dtypes: np.dtype) -> np.dtype:
    """Integers are taken in the widest precision that JAX has."""
    types = [np.float64 if x.kind in "biu" else np.float32 if x.itemsize < 4 else x for x in dtypes]
    return jax.dtypes.canonicalize_dtype(np.result_type(*types))


def _holds(x: Any, cval: Any, frame: Frame) -> bool:
    """Whether a kernel can read `cval` in the type that it reads `x` in."""
    dtype = read_dtype(x.dtype)
    if "constant" not in frame.boundaries or dtype.kind == "c":
        return True
    if isinstance(cval, jax.core.Tracer):
        return np.can_cast(cval.dtype, dtype)
    if dtype.kind not in "biu":
        with np.errstate(over="ignore"):
            return not isinstance(cval, complex) and float(x.dtype.type(cval)) == cval
    low, high = _range_of(dtype)
    return isinstance(cval, int) and low <= cval <= high


def _able_to_hold(x: Any, cval: Any, frame: Frame, working: np.dtype) -> Any:
    return x if _holds(x, cval, frame) else x.astype(working)


def _as_type_of(x: Any, cval: Any) -> Any:
    if x.dtype.kind not in "biu":
        return cval
    if isinstance(cval, jax.core.Tracer):
        return cast(cval, x.dtype)
    with np.errstate(invalid="ignore"):
        return np.asarray(cval).astype(np.int64).astype(x.dtype)


def _check_real(x: Any) -> None:
    if jnp.iscomplexobj(x):
        raise TypeError(f"input must be real for its values to have an order, got {x.dtype}.")
