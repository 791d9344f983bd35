"""Random image filters against SciPy, and random statistics of series against NumPy and pandas."""

import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.ndimage
from numpy.lib.stride_tricks import sliding_window_view

import jaxstencil
from tests.fuzz.program import UNNAMED, Program, is_float, values

_MODES = "reflect", "constant", "nearest", "mirror", "wrap"
_ORDERED = "minimum_filter", "maximum_filter", "median_filter", "rank_filter", "percentile_filter"
_SMOOTH = "uniform_filter", "gaussian_filter", "sobel", "laplace"


def image(dice, dtype):
    shape = tuple(min(size, 90) for size in dice.shape(dice.pick(1, 2, 2, 2, 3)))
    axes = tuple(sorted(map(int, dice.permutation(len(shape))[: dice.between(1, len(shape))])))
    name = dice.pick(*_ORDERED, "correlate", "convolve", *_SMOOTH * is_float(dtype))
    # SciPy reads out of bounds where a window is several times as wide as the array.
    widest = dice.pick(3, 5, [0, 40, 13, 5][len(axes)])
    size = tuple(dice.between(1, min(widest, 2 * shape[axis])) for axis in axes)
    origin = [dice.pick(0, 0, dice.between(-((n - 1) // 2), (n - 1) // 2)) for n in size]
    options = {"mode": dice.pick(*_MODES), "cval": dice.pick(0, 1), "axes": axes, "origin": origin}
    footprint = dice.random(size) < dice.pick(0.6, 1, 1)
    footprint.flat[dice.integers(footprint.size)] = True
    if name in _ORDERED:
        options["footprint"] = footprint
        options |= {"rank": dice.between(0, footprint.sum() - 1)} if name == "rank_filter" else {}
        options |= {"percentile": dice.between(0, 100)} if name == "percentile_filter" else {}
    elif name == "uniform_filter":
        options["size"] = size
    elif name in _SMOOTH:
        del options["origin"]
        if name == "gaussian_filter":
            options |= {"sigma": [n / 8 for n in size], "order": dice.pick(0, 0, 1)}
        if name == "sobel":
            options["axis"] = options.pop("axes")[0]
    else:
        weights = dice.integers(-2, 3, size) * footprint
        options["weights"] = weights / weights.size if is_float(dtype) else weights
        options["output"] = None if is_float(dtype) else np.int32

    def expected(x):
        if name in _ORDERED and x.ndim == 1:  # SciPy would ignore the holes of a footprint.
            return getattr(scipy.ndimage, name)(x[None], **options | {"axes": [1]})[0]
        return getattr(scipy.ndimage, name)(x, **options)

    shown = {key: getattr(x, "shape", x) for key, x in options.items()}
    return Program(
        f"{name} {shape=} {shown}",
        [values(shape, dtype)],
        lambda backend, x: [getattr(jaxstencil.ndimage, name)(x, **options)],
        lambda x: [expected(x)],
        UNNAMED,
    )


def _covariance(x, y):
    x, y = x + 0 * y, y + 0 * x
    centred = lambda w: w - np.nanmean(w, -1, keepdims=True)
    return np.nanmean(centred(x) * centred(y), -1)


def _rank(x):
    others, last = x[..., :-1], x[..., -1:]
    score = (others < last).sum(-1) - (others > last).sum(-1)
    return score / np.maximum((others == others).sum(-1), 1) + 0 * last[..., 0]


# Each takes the windows of two series, along the last axis.
_STATISTICS = {
    "median": lambda x, y: np.nanmedian(x, -1),
    "quantile": lambda x, y: np.nanquantile(x, 0.3, -1),
    "argmin": lambda x, y: np.nan_to_num(x, nan=9)[..., ::-1].argmin(-1).astype(float),
    "argmax": lambda x, y: np.nan_to_num(x, nan=-9)[..., ::-1].argmax(-1).astype(float),
    "rank": lambda x, y: _rank(x),
    "cov": _covariance,
}


def series(dice, dtype):
    shape = tuple(min(size, 400) for size in dice.shape(dice.pick(1, 1, 2)))
    axis, name = dice.between(0, len(shape) - 1), dice.pick(*_STATISTICS, "ewm")
    window = dice.between(1, dice.pick(4, 12, 120))
    count, center = dice.between(1, dice.pick(1, window)), dice.chance(0.3)
    gaps = dice.random(shape) < dice.pick(0, 0.1, 0.5)
    flags = {"adjust": dice.chance(0.5), "ignore_na": dice.chance(0.5)}
    finish = lambda xp, y: [xp.where(xp.isnan(y), -7, y)]

    def ours(backend, x, y):
        x = jnp.where(gaps, np.nan, x)
        if name == "ewm":
            return finish(jnp, jaxstencil.signal.ewm(x, 0.3, axis=axis, **flags)[0])
        arguments = {"cov": (x, y, window), "quantile": (x, window, 0.3)}.get(name, (x, window))
        statistic = getattr(jaxstencil.rolling, name)
        return finish(jnp, statistic(*arguments, axis=axis, min_count=count, center=center))

    def expected(x, y):
        x = np.where(gaps, np.nan, x)
        if name == "ewm":
            mean = lambda line: pd.Series(line).ewm(alpha=0.3, **flags).mean()
            return finish(np, np.apply_along_axis(mean, axis, x))
        before = window // 2 if center else window - 1
        widths = [(before, window - 1 - before) if a == axis else (0, 0) for a in range(x.ndim)]
        padded = (np.pad(each, widths, constant_values=np.nan) for each in (x, y))
        x, y = (sliding_window_view(each, window, axis) for each in padded)
        with warnings.catch_warnings(action="ignore"):
            return finish(np, np.where((x == x).sum(-1) < count, np.nan, _STATISTICS[name](x, y)))

    text = f"{name} {shape=} {axis=} {window=} {count=} {center=} {flags} {gaps.mean():.1f} NaN"
    return Program(text, [values(shape, dtype)] * 2, ours, expected, UNNAMED)
