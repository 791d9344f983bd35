"""Random strided views, rolling statistics and reduced windows."""

import warnings

import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import jaxstencil
from tests.fuzz.program import BACKENDS, UNNAMED, Program, values

# Each takes the array module, and windows along the last axis.
WINDOW_FUNCTIONS = {
    "sum": lambda xp, w: w.sum(-1),
    "mean square": lambda xp, w: (w * w).mean(-1),
    "max": lambda xp, w: w.max(-1),
    "range": lambda xp, w: w.max(-1) - w.min(-1),
    "var": lambda xp, w: w.var(-1),
    "dot": lambda xp, w: w @ np.cos(np.arange(w.shape[-1])).astype(w.dtype),
    "spread": lambda xp, w: abs(w - w.mean(-1, keepdims=True) + 0.01).max(-1),
    "ends": lambda xp, w: w[..., 0] * w[..., ::-2].sum(-1),
    "sorted": lambda xp, w: xp.sort(w, -1)[..., w.shape[-1] // 2],
    "cumulative": lambda xp, w: xp.cumsum(w, -1)[..., -2:],
}


def strided(dice, dtype):
    shape = dice.shape(dice.pick(0, 1, 1, 2, 2, 2, 3, 3, 4))
    if shape and dice.chance(0.02):
        shape = (*shape[:-1], 0)
    strides, reach = [0] * len(shape), 1
    is_nested = dice.chance(0.5)
    for axis in dice.permutation(len(shape)):
        step = reach * dice.pick(1, 1, 2) + dice.pick(0, 0, 1) if is_nested else dice.between(0, 9)
        strides[axis], reach = step * dice.pick(1, 1, -1), reach + step * max(shape[axis] - 1, 0)
    cells = np.tensordot(np.array(strides, int), np.indices(shape), 1)
    lowest, columns = -int(cells.min(initial=0)), dice.pick(1, 1, 3, abs(max([1, *strides])))
    rows = -(-(reach + dice.pick(0, 0, 5)) // columns)
    whole = (rows, columns) if columns > 1 else (rows,)
    highest = lowest + rows * columns - reach
    fixed = dice.between(lowest, highest) if dice.chance(0.7) or not cells.size else None
    action = dice.pick("as_strided", "as_strided", "strided_add", "strided_set")
    if action == "strided_set" and np.unique(cells).size < cells.size:
        action = "strided_add"

    def ours(backend, x, update, offset):
        arrays = (x,) if action == "as_strided" else (x, update)
        offset = jnp.asarray(offset) if fixed is None else fixed
        return [getattr(jaxstencil, action)(*arrays, shape, strides, offset, backend=backend)]

    def expected(x, update, offset):
        index = cells + (np.clip(offset, lowest, highest) if fixed is None else fixed)
        flat, update = x.flatten(), np.broadcast_to(update, shape)
        if action == "as_strided":
            return [flat[index]]
        if action == "strided_set":
            flat[index] = update
        else:
            np.add.at(flat, index, update)
        return [flat.reshape(x.shape)]

    update = dice.pick(shape, dice.broadcastable(shape))
    inputs = [values(whole, dtype), values(update, dtype)]
    inputs.append(values((), np.int32, lowest - 2, highest + 3))
    text = f"{action} {whole=} {shape=} {strides=} offset={fixed} {update=}"
    lacks_atomics = action == "strided_add" and dtype.itemsize < 4
    return Program(text, inputs, ours, expected, BACKENDS[:2] if lacks_atomics else BACKENDS)


def rolling(dice, dtype):
    shape = dice.shape(dice.pick(1, 2, 2, 3))
    axis = dice.between(-len(shape), len(shape) - 1)
    name = dice.pick("sum", "mean", "var", "std", "min", "max")
    window = dice.between(1, dice.pick(4, 12, 40))
    count, center = dice.pick(None, dice.between(1, window)), dice.chance(0.3)
    options = {"ddof": dice.pick(0, 1)} if name in ("var", "std") else {}
    gaps = dice.random(shape) < dice.pick(0, 0.1, 0.5)
    # The deviation of two close values has a kink, and loses its digits in single precision.
    finish = lambda xp, y: xp.where(xp.isnan(y), -7, y) ** (2 if name == "std" else 1)

    def ours(backend, x):
        statistic, x = getattr(jaxstencil.rolling, name), jnp.where(gaps, np.nan, x)
        y = statistic(x, window, axis=axis, min_count=count, center=center, **options)
        return [finish(jnp, y)]

    def expected(x):
        widths = [(0, 0)] * x.ndim
        before = window // 2 if center else window - 1
        widths[axis] = (before, window - 1 - before)
        padded = np.pad(np.where(gaps, np.nan, x), widths, constant_values=np.nan)
        windows = sliding_window_view(padded, window, axis)
        with warnings.catch_warnings(action="ignore"):
            y = getattr(np, f"nan{name}")(windows, -1, **options)
        return [finish(np, np.where((~np.isnan(windows)).sum(-1) < (count or window), np.nan, y))]

    text = f"{name} {shape=} {axis=} {window=} {count=} {center=} {options} {gaps.mean():.1f} NaN"
    return Program(text, [values(shape, dtype)], ours, expected, UNNAMED)


def windows(dice, dtype):
    shape = dice.shape(dice.pick(1, 2, 2, 3))
    axis = dice.pick(int(np.argmax(shape)), dice.between(0, len(shape) - 1))
    size = dice.between(1, min(shape[axis], dice.pick(3, 6, 6, 40)))
    step, name, is_fused = dice.pick(1, 1, 2, 5), dice.pick(*WINDOW_FUNCTIONS), dice.chance(0.5)
    function, every = WINDOW_FUNCTIONS[name], (*[slice(None)] * axis, slice(None, None, step))

    def ours(backend, x):
        if is_fused:
            view = lambda x: jaxstencil.sliding_window_view(x, size, axis)[every]
            return [jaxstencil.fuse(lambda x: function(jnp, view(x)))(x)]
        return [jaxstencil.moving_window(x, size, lambda w: function(jnp, w), axis=axis, step=step)]

    expected = lambda x: [function(np, sliding_window_view(x, size, axis)[every])]
    text = f"{name} {shape=} {axis=} {size=} {step=} {is_fused=}"
    return Program(text, [values(shape, dtype)], ours, expected, UNNAMED)
