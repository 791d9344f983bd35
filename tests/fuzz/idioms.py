"""What grid code is written with in ordinary JAX. Each idiom makes a new array from some others.

They choose as they are traced, from a seeded generator, so each trace makes the same choices.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.signal import convolve2d

import jaxstencil
from tests.fuzz.program import is_float

MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def axis_of(dice, x):
    return dice.between(0, x.ndim - 1)


def shortest_axis(x):
    return int(np.argmin(x.shape))


def along(axis, index):
    return (*[slice(None)] * axis, index)


def span(dice, size, steps=(1, 1, 1, 2, 3)):
    """A slice that leaves something, and mostly just trims the ends."""
    start = dice.between(0, min(2, size - 1) if dice.chance(0.85) else size - 1)
    return slice(start, size - dice.between(0, min(2, size - 1 - start)), dice.pick(*steps))


def fitted(dice, x, like):
    """`x` with the shape and dtype of `like`."""
    while x.ndim > like.ndim:
        x = x[along(shortest_axis(x), 0)]
    while x.ndim < like.ndim:
        x = jnp.expand_dims(x, shortest_axis(like) % (x.ndim + 1))
    widths = []
    for axis, (have, want) in enumerate(zip(x.shape, like.shape)):
        before = dice.between(0, abs(have - want)) if have != 1 else 0
        x = x[along(axis, slice(before, before + want))] if have > want else x
        widths.append((before, want - have - before) if 1 < have < want else (0, 0))
    x = jnp.pad(x, widths, dice.pick(*MODES)) if np.any(widths) else x
    return jnp.broadcast_to(x, like.shape).astype(like.dtype)


def blend(dice, x, y):
    if x.dtype == bool:
        return dice.pick(jnp.logical_xor, jnp.logical_and, jnp.not_equal)(x, y)
    if not is_float(x):
        return dice.pick(jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.bitwise_xor)(x, y)
    return dice.pick(
        lambda: 0.5 * x + 0.4 * y,
        lambda: 0.6 * (x - y),
        lambda: x * y / (1 + y * y),
        lambda: jnp.maximum(x, 0.9 * y),
        lambda: jnp.where(x > 0.3, y, 0.5 * x),
    )()


def arithmetic(dice, x, y):
    return blend(dice, x, fitted(dice, y, x))


def function(dice, x, _):
    if not is_float(x):
        return ~x
    smooth = lambda x: jnp.sqrt(1 + x * x) - 1
    return dice.pick(
        jnp.tanh, jax.nn.relu, jnp.abs, smooth, jax.checkpoint(smooth), jax.jit(smooth)
    )(x)


def roll(dice, x, _):
    axes = tuple({axis_of(dice, x) for _ in range(dice.between(1, 2))})
    shifts = [dice.pick(-2, -1, -1, 1, 1, 3, 40) for _ in axes]
    return jnp.roll(x, jnp.array(shifts) if dice.chance(0.2) else shifts, axes)


def neighbours(dice, x, _):
    reach = [dice.pick(0, 1, 1, 2) for _ in x.shape]
    padded = jnp.pad(x, [(r, r) for r in reach], dice.pick(*MODES))
    shifted = lambda: padded[
        tuple(slice(k := dice.between(0, 2 * r), k + n) for r, n in zip(reach, x.shape))
    ]
    return blend(dice, blend(dice, shifted(), shifted()), shifted())


def pad(dice, x, _):
    if dice.chance(0.25):
        config = [
            (dice.between(-(n > 2), 2), dice.between(0, 2), dice.pick(0, 0, 1)) for n in x.shape
        ]
        return lax.pad(x, jnp.ones((), x.dtype), config)
    return jnp.pad(
        x, [(dice.between(0, 3), dice.between(0, 3)) for _ in x.shape], dice.pick(*MODES)
    )


def sliced(dice, x, _):
    return x[tuple(span(dice, size) for size in x.shape)]


def trimmed(dice, x, _):
    return x[tuple(span(dice, size, (1,)) for size in x.shape)]


def flip(dice, x, _):
    return dice.pick(lambda: jnp.flip(x, axis_of(dice, x)), lambda: x.T, lambda: x[::-2])()


def difference(dice, x, _):
    axis = axis_of(dice, x)
    if x.shape[axis] < 2:
        return x
    return (
        jnp.gradient(x, axis=axis) if is_float(x) and dice.chance(0.5) else jnp.diff(x, axis=axis)
    )


def join(dice, x, y):
    axis, y = axis_of(dice, x), fitted(dice, y, x)
    if x.ndim < 3 and dice.chance(0.5):
        return jnp.stack([x, y, x][: dice.between(2, 3)], dice.pick(0, -1))
    return jnp.concatenate([x, y[along(axis, span(dice, y.shape[axis]))]], axis)


def _updated(dice, x, where, new):
    if x.dtype == bool:
        return x.at[where].set(new)
    return getattr(x.at[where], dice.pick("set", "set", "add", "subtract", "max", "min"))(new)


def update(dice, x, y):
    where = tuple(span(dice, n) if dice.chance(0.8) else dice.between(-n, n - 1) for n in x.shape)
    return _updated(dice, x, where, fitted(dice, y, x[where]))


def wall(dice, x, _):
    axis = axis_of(dice, x)
    size = x.shape[axis]
    to, source = (
        along(axis, k % size) for k in dice.pick((0, 1), (-1, -2), (0, -2), (-1, 1), (0, 0))
    )
    new = blend(dice, x[source], x[to]) if dice.chance(0.4) else x[source]
    return _updated(dice, x, to, new)


def indexed(dice, x, y):
    axis = axis_of(dice, x)
    size = x.shape[axis]
    order = dice.pick((np.arange(size) + 1) % size, dice.permutation(size), np.arange(size) // 2)
    if dice.chance(0.6):
        return x[along(axis, order)]
    where = along(axis, np.unique(order[:3]))
    return _updated(dice, x, where, fitted(dice, y, x[where]))


def channels(dice, x, _):
    axis = shortest_axis(x)
    if (size := x.shape[axis]) > 9 or x.ndim < 2:
        return x
    matrix = (dice.uniform(-1, 1, (size, size)) * (1 / size if is_float(x) else 3)).astype(x.dtype)
    return dice.pick(
        lambda: jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 0)), -1, axis),
        lambda: blend(dice, x, x.max(axis, keepdims=True)),
        lambda: x.sum(axis, dtype=x.dtype),
        lambda: x[along(axis, dice.between(0, size - 1))],
        lambda: x.cumsum(axis, dtype=x.dtype) if x.dtype != bool else x.all(axis),
    )()


def resample(dice, x, _):
    axis, factor = axis_of(dice, x), dice.pick(2, 2, 3)
    if dice.chance(0.5) or x.shape[axis] < factor:
        return jnp.repeat(x, factor, axis)
    x = x[along(axis, slice(x.shape[axis] // factor * factor))]
    return x.reshape(*x.shape[:axis], -1, factor, *x.shape[axis + 1 :]).max(axis + 1)


def convolution(dice, x, _):
    if not is_float(x) or x.ndim < 2:
        return x
    weights = lambda *shape: (dice.uniform(-1, 1, shape) / np.prod(shape[-2:])).astype(x.dtype)
    if x.ndim == 2:
        window = [dice.between(1, min(size, 3)) for size in x.shape]
        return convolve2d(x, weights(*window), dice.pick("same", "same", "full", "valid"))
    axis = shortest_axis(x)
    if x.ndim > 3 or (size := x.shape[axis]) > 4:
        return x
    groups, spec = dice.pick(1, size), "N" + "HW"[:axis] + "C" + "HW"[axis:]
    steps = lambda: (dice.pick(1, 1, 2), dice.pick(1, 1, 2))
    return lax.conv_general_dilated(
        jnp.where(jnp.isfinite(x), x, 0)[None],  # XLA multiplies other groups, and gaps, by zero.
        weights(size, size // groups, 2, 3),
        steps(),
        [(1, 2), (2, 2)],
        steps(),
        steps(),
        (spec, "OIHW", spec),
        groups,
    )[0]


def pool(dice, x, _):
    if x.dtype == bool:
        return x
    window = [dice.between(1, min(size, 3 - x.ndim // 3)) for size in x.shape]
    steps, padding = [dice.pick(1, 1, 2) for _ in x.shape], dice.pick("SAME", "VALID")
    least = -np.inf if is_float(x) else np.iinfo(x.dtype).min
    start, op = dice.pick((0, lax.add), (least, lax.max))
    return lax.reduce_window(x, x.dtype.type(start), op, window, steps, padding)


def reduction(dice, x, _):
    axes = dice.pick(None, None, axis_of(dice, x))
    total = jnp.mean if is_float(x) else lambda *a, **k: jnp.sum(*a, dtype=x.dtype, **k)
    found = dice.pick(total, jnp.max, jnp.min)(x, axes, keepdims=True)
    return found if dice.chance(0.3) else blend(dice, x, found)


def position(dice, x, _):
    place = lax.broadcasted_iota(np.int32, x.shape, axis_of(dice, x))
    return jnp.where(dice.pick(place % 2 == 0, place > 2), x, jnp.zeros_like(x))


def stencil(dice, x, _):
    if x.dtype.itemsize < 4:
        return x
    taps = [tuple(dice.between(-1, 2) for _ in x.shape) for _ in range(2)]
    kernel = lambda a: a[taps[0]] - a[taps[1]]
    return jaxstencil.stencil(kernel, boundary=dice.pick(*MODES, "skip", "keep"))(x)


def branch(dice, x, y):
    shifted = lambda x: blend(dice, x, roll(dice, x, x))
    return lax.cond(y.ravel()[0] > y.ravel()[-1], shifted, lambda x: wall(dice, x, x), x)


def noise(dice, x, _):
    key = jax.random.fold_in(
        jax.random.key(dice.between(0, 9)), (x.ravel()[0] * 0 == 1).astype(int)
    )
    if is_float(x):
        return 0.7 * x + jax.random.uniform(key, x.shape, x.dtype)
    return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), x, ~x)


def look_up(dice, x, y):
    """The indices are traced, but no rounding can move them. Some are out of bounds."""
    keys = jax.random.split(jax.random.key(dice.between(0, 9)), y.ndim)
    shape = lambda: [size if dice.chance(0.8) else 1 for size in x.shape]
    index = tuple(jax.random.randint(k, shape(), -1, n + 1) for k, n in zip(keys, y.shape))
    found = y.at[index].get(mode=dice.pick("clip", "fill"), fill_value=1)
    return blend(dice, x, jnp.broadcast_to(found, x.shape).astype(x.dtype))


def through_complex(dice, x, y):
    if not is_float(x):
        return x
    z = lax.complex(x, fitted(dice, y, x))
    z = dice.pick(roll, lambda *xs: fitted(dice, pad(*xs), z))(dice, z, z) * (0.5 - 0.3j) + z / (
        2 + z * z.conj()
    )
    return dice.pick(jnp.real, jnp.imag)(z)


def opaque(dice, x, _):
    if is_float(x) and x.dtype.itemsize > 2 and dice.chance(0.5):
        return jnp.fft.fft(x, norm="ortho").real
    return (
        lax.cummax(x.astype(np.int8), 0).astype(bool)
        if x.dtype == bool
        else x.ravel()[::-1].reshape(x.shape)
    )


# Those of a step whose cells depend only on their neighbours.
LOCAL = [arithmetic] * 3 + [roll, neighbours, wall] * 2
LOCAL += [function, trimmed, difference, update, channels, position, stencil, noise]
EVERY = [*LOCAL, pad, sliced, flip, join, indexed, resample, convolution, pool, reduction]
EVERY += [update, channels, branch, opaque, look_up, through_complex]
