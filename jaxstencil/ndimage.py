"""The filters of `scipy.ndimage`, as stencils: for `jit`, `vmap` and `grad`, at any window size.

They have SciPy's arguments, modes, values and dtypes. `output` can only be a dtype. Weights and
`cval` may be traced, and so may `sigma` if `radius` is given. A NaN affects just the windows that
hold it: it is the extreme of each, and ranks above every number.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxstencil._api.arguments.checks import check_function, static_int
from jaxstencil._api.arguments.convert import with_numpy_converted
from jaxstencil._api.arguments.static import wrap_static
from jaxstencil._api.images import filters
from jaxstencil._api.images.arguments import (
    Frame,
    checked_axes,
    footprint_frame,
    for_each_axis,
    image,
    output_dtype,
    sizes,
    window_array,
)
from jaxstencil._api.images.gaussian import gaussian_weights

__all__ = [
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "generic_filter",
    "grey_dilation",
    "grey_erosion",
    "laplace",
    "maximum_filter",
    "maximum_filter1d",
    "median_filter",
    "minimum_filter",
    "minimum_filter1d",
    "percentile_filter",
    "prewitt",
    "rank_filter",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
]

# fmt: off


def correlate(
    input: Any, weights: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0,
    origin: Any = 0, *, axes: Any = None,
) -> jax.Array:
    """The sum of each window times `weights`."""
    x, weights, frame, dtype = _weighted(input, weights, output, mode, cval, origin, axes)
    return filters.correlated(x, cval, weights.conj(), frame, dtype)


def convolve(
    input: Any, weights: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0,
    origin: Any = 0, *, axes: Any = None,
) -> jax.Array:
    """`correlate`, with the weights reversed along every axis."""
    x, weights, frame, dtype = _weighted(input, weights, output, mode, cval, origin, axes)
    return filters.correlated(x, cval, _reversed(weights), frame.flipped(), dtype)


def correlate1d(
    input: Any, weights: Any, axis: int = -1, output: Any = None, mode: Any = "reflect",
    cval: Any = 0.0, origin: int = 0,
) -> jax.Array:
    """`correlate` along one axis."""
    x, weights, frame, dtype = _weighted(input, weights, output, mode, cval, origin, [axis])
    return filters.separable(x, cval, [weights.conj()], frame, dtype)


def convolve1d(
    input: Any, weights: Any, axis: int = -1, output: Any = None, mode: Any = "reflect",
    cval: Any = 0.0, origin: int = 0,
) -> jax.Array:
    """`convolve` along one axis."""
    x, weights, frame, dtype = _weighted(input, weights, output, mode, cval, origin, [axis])
    return filters.separable(x, cval, [weights[::-1]], frame.flipped(), dtype)


def uniform_filter(
    input: Any, size: Any = 3, output: Any = None, mode: Any = "reflect", cval: Any = 0.0,
    origin: Any = 0, *, axes: Any = None,
) -> jax.Array:
    """The mean of each window."""
    axes = checked_axes(axes, x := image(input))
    frame = Frame.of(axes, sizes(size, axes), origin, mode)
    return filters.mean(x, cval, frame=frame, dtype=output_dtype(output, x, cval))


def uniform_filter1d(
    input: Any, size: int, axis: int = -1, output: Any = None, mode: Any = "reflect",
    cval: Any = 0.0, origin: int = 0,
) -> jax.Array:
    """`uniform_filter` along one axis."""
    return uniform_filter(input, size, output, mode, cval, origin, axes=[axis])


def gaussian_filter(
    input: Any, sigma: Any, order: Any = 0, output: Any = None, mode: Any = "reflect",
    cval: Any = 0.0, truncate: float = 4.0, *, radius: Any = None, axes: Any = None,
) -> jax.Array:
    """A Gaussian blur, or a derivative of one. It reaches `radius` cells, or `truncate` sigmas."""
    axes = checked_axes(axes, x := image(input))
    named = {"sigma": sigma, "order": order, "radius": radius}
    each = zip(*(for_each_axis(value, axes, name) for name, value in named.items()))
    lines = [gaussian_weights(width, n, reach, truncate) for width, n, reach in each]
    frame = Frame.of(axes, [1 if line is None else len(line) for line in lines], 0, mode)
    blurred = [k for k, line in enumerate(lines) if line is not None]
    dtype = output_dtype(output, x, cval)
    return filters.separable(x, cval, [lines[k] for k in blurred], frame.along(*blurred), dtype)


def gaussian_filter1d(
    input: Any, sigma: Any, axis: int = -1, order: int = 0, output: Any = None,
    mode: Any = "reflect", cval: Any = 0.0, truncate: float = 4.0, *, radius: int | None = None,
) -> jax.Array:
    """`gaussian_filter` along one axis."""
    options = {"radius": radius, "axes": [axis]}
    return gaussian_filter(input, sigma, order, output, mode, cval, truncate, **options)


def minimum_filter(
    input: Any, size: Any = None, footprint: Any = None, output: Any = None,
    mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0, *, axes: Any = None,
) -> jax.Array:
    """The least value in each window. Equal ones share the derivative."""
    return grey_erosion(input, size, footprint, None, output, mode, cval, origin, axes=axes)


def minimum_filter1d(
    input: Any, size: int, axis: int = -1, output: Any = None, mode: Any = "reflect",
    cval: Any = 0.0, origin: int = 0,
) -> jax.Array:
    """`minimum_filter` along one axis."""
    return minimum_filter(input, size, None, output, mode, cval, origin, axes=[axis])


def maximum_filter(
    input: Any, size: Any = None, footprint: Any = None, output: Any = None,
    mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0, *, axes: Any = None,
) -> jax.Array:
    """The greatest value in each window. Equal ones share the derivative."""
    frame = footprint_frame(x := image(input), size, footprint, mode, origin, axes, True)
    return _ranked(x, -1, frame, output, cval)


def maximum_filter1d(
    input: Any, size: int, axis: int = -1, output: Any = None, mode: Any = "reflect",
    cval: Any = 0.0, origin: int = 0,
) -> jax.Array:
    """`maximum_filter` along one axis."""
    return maximum_filter(input, size, None, output, mode, cval, origin, axes=[axis])


def rank_filter(
    input: Any, rank: int, size: Any = None, footprint: Any = None, output: Any = None,
    mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0, *, axes: Any = None,
) -> jax.Array:
    """The value at index `rank` of each sorted window. A negative one counts from the end."""
    frame = footprint_frame(x := image(input), size, footprint, mode, origin, axes)
    return _ranked(x, static_int(rank, "rank", -frame.count, frame.count - 1), frame, output, cval)


def median_filter(
    input: Any, size: Any = None, footprint: Any = None, output: Any = None,
    mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0, *, axes: Any = None,
) -> jax.Array:
    """The middle value of each window, or the greater of the two."""
    frame = footprint_frame(x := image(input), size, footprint, mode, origin, axes)
    return _ranked(x, frame.count // 2, frame, output, cval)


def percentile_filter(
    input: Any, percentile: float, size: Any = None, footprint: Any = None, output: Any = None,
    mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0, *, axes: Any = None,
) -> jax.Array:
    """The value that `percentile` per cent of each window lie below. Negative ones add 100."""
    frame = footprint_frame(x := image(input), size, footprint, mode, origin, axes)
    if isinstance(percentile, jax.core.Tracer) or np.ndim(percentile):
        raise TypeError(f"percentile must be a number known when tracing, got {percentile!r}.")
    if not -100 <= percentile <= 100:
        raise ValueError(f"percentile must be from -100 to 100, got {percentile}.")
    rank = int(frame.count * (float(percentile) + 100 * (percentile < 0)) / 100)
    return _ranked(x, min(rank, frame.count - 1), frame, output, cval)


def grey_erosion(
    input: Any, size: Any = None, footprint: Any = None, structure: Any = None,
    output: Any = None, mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0,
    *, axes: Any = None,
) -> jax.Array:
    """The least value of each window less `structure`."""
    return _morphed(False, input, size, footprint, structure, output, mode, cval, origin, axes)


def grey_dilation(
    input: Any, size: Any = None, footprint: Any = None, structure: Any = None,
    output: Any = None, mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0,
    *, axes: Any = None,
) -> jax.Array:
    """The greatest value of each reversed window plus `structure`."""
    return _morphed(True, input, size, footprint, structure, output, mode, cval, origin, axes)


def sobel(
    input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0
) -> jax.Array:
    """A central difference along `axis`, smoothed by `[1, 2, 1]` along the others."""
    return _edges(input, axis, 2, output, mode, cval)


def prewitt(
    input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0
) -> jax.Array:
    """A central difference along `axis`, smoothed by `[1, 1, 1]` along the others."""
    return _edges(input, axis, 1, output, mode, cval)


def laplace(
    input: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, *, axes: Any = None
) -> jax.Array:
    """The sum of the second differences along the axes."""
    axes = checked_axes(axes, x := image(input))
    frame = Frame.of(axes, [3] * len(axes), 0, mode)
    return filters.laplacian(x, cval, frame=frame, dtype=output_dtype(output, x, cval))


def generic_filter(
    input: Any, function: Callable[..., Any], size: Any = None, footprint: Any = None,
    output: Any = None, mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0,
    extra_arguments: Sequence[Any] = (), extra_keywords: Mapping[str, Any] | None = None,
    *, axes: Any = None,
) -> jax.Array:
    """`function(values, ...)` of each window, as a line of floats. It is traced, as a kernel is."""
    check_function(function, "function", "a window's values")
    frame = footprint_frame(x := image(input), size, footprint, mode, origin, axes)
    extras = with_numpy_converted((tuple(extra_arguments), dict(extra_keywords or {})), "extras")
    return filters.generic(x, cval, function, wrap_static(extras), frame, output_dtype(output, x))


# fmt: on


def _weighted(
    input: Any, weights: Any, output: Any, mode: Any, cval: Any, origin: Any, axes: Any
) -> tuple[Any, Any, Frame, np.dtype]:
    axes = checked_axes(axes, x := image(input))
    weights = window_array(weights, "weights", axes)
    frame = Frame.of_array(x, axes, weights.shape, origin, mode)
    return x, weights, frame, output_dtype(output, x, weights, cval)


def _reversed(array: Any) -> Any:
    return array[(slice(None, None, -1),) * array.ndim]


def _ranked(x: Any, rank: int, frame: Frame, output: Any, cval: Any) -> jax.Array:
    dtype = output_dtype(output, x)
    return filters.ranked(x, cval, frame=frame, rank=rank % frame.count, dtype=dtype)


def _morphed(
    is_dilation: bool,
    input: Any,
    size: Any,
    footprint: Any,
    structure: Any,
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
) -> jax.Array:
    axes = checked_axes(axes, x := image(input))
    if structure is not None:
        structure = window_array(structure, "structure", axes)
        size = structure.shape
    frame = footprint_frame(x, size, footprint, mode, origin, axes, structure is None)
    frame = frame.flipped() if is_dilation else frame
    if structure is None:
        return _ranked(x, -is_dilation, frame, output, cval)
    if structure.shape != frame.shape:
        raise ValueError(f"structure has shape {structure.shape}, but footprint has {frame.shape}.")
    heights = _reversed(structure) if is_dilation else structure
    return filters.shaped_extreme(x, cval, heights, frame, is_dilation, output_dtype(output, x))


def _edges(input: Any, axis: int, middle: int, output: Any, mode: Any, cval: Any) -> jax.Array:
    (axis,) = checked_axes([axis], x := image(input))
    others = [other for other in range(x.ndim) if other != axis]
    frame = Frame.of(range(x.ndim), [3] * x.ndim, 0, mode).along(axis, *others)
    lines = [np.array([-1, 0, 1]), *[np.array([1, middle, 1])] * len(others)]
    return filters.separable(x, cval, lines, frame, output_dtype(output, x, cval))
