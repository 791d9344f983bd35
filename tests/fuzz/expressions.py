"""Random elementwise expressions, as nested tuples that NumPy and JAX can both evaluate."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# A threshold that no value meets exactly, so that rounding cannot choose another branch.
_EDGE = 0.3712


def _cond(xp, test, if_true, if_false, x):
    if xp is np:
        return np.where(test, if_true(x), if_false(x))
    return lax.cond(test, if_true, if_false, x)


def _repeat(xp, body, x):
    return body(body(body(x))) if xp is np else lax.fori_loop(0, 3, lambda _, x: body(x), x)


def _largest(xp, x, y):
    """Its derivative looks for the maximum among the values, so they must always round alike."""
    row = xp.stack(xp.broadcast_arrays(x * y, x / 3 + 0.17, y - 0.29), -1)
    return (row - row.mean(-1, keepdims=True)).max(-1)


def _complex(xp, x, y):
    z = (x + 0.5j) * (1 + 1j * y)
    return (z * z.conj() / (z * z + 2j + 90)).imag * 30 + abs(z) / 3


def _whole(xp, x):
    """From 0 to 7."""
    return xp.floor(2 * x + _EDGE).astype(np.int32) & 7


def _narrow(dtype, xp, x, y):
    """Whole numbers this small are exact in either type, so XLA's excess precision is harmless."""
    x16 = _whole(xp, x).astype(dtype)
    return (x16 * x16 - x16).astype(y.dtype) / 40 + y


def _looked_up(xp, x, y):
    table = np.cos(np.arange(300.0)).astype(y.dtype)
    return xp.asarray(table)[_whole(xp, x) * 41] * y


def _draw(number):
    return jax.random.bits(jax.random.fold_in(jax.random.key(0), number), (), np.uint32) >> 28


@functools.cache
def _draws():
    return np.array(jax.vmap(_draw)(np.arange(8, dtype=np.int32)))


def _noise(xp, x, y):
    drawn = _draws()[_whole(xp, x)] if xp is np else jnp.vectorize(_draw)(_whole(xp, x))
    return drawn.astype(y.dtype) / 16 + y


@jax.custom_jvp
def _ruled(x):
    return jnp.arctan(x)


_ruled.defjvp(lambda primals, tangents: jax.jvp(jnp.arctan, primals, tangents))


FLOAT = {
    "add": lambda xp, x, y: x + y,
    "subtract": lambda xp, x, y: x - 0.7 * y,
    "multiply": lambda xp, x, y: x * y,
    "blend": lambda xp, x, y: 0.25 * x + 0.5 * y,
    "divide": lambda xp, x, y: x / (1 + y**2),
    "maximum": lambda xp, x, y: xp.maximum(x, y + 0.11),
    "minimum": lambda xp, x, y: xp.minimum(x, y - 0.13),
    "largest": _largest,
    "distance": lambda xp, x, y: abs(x - y + _EDGE),
    "where": lambda xp, x, y: xp.where(x > _EDGE, y, -x),
    "tanh": lambda xp, x, y: xp.tanh(x) + y,
    "sin": lambda xp, x, y: xp.sin(x) * y,
    "exp": lambda xp, x, y: xp.exp(-x * x) - y,
    "sqrt": lambda xp, x, y: xp.sqrt(1 + x * x) - y,
    "log1p": lambda xp, x, y: xp.log1p(x * x) * y,
    "floor": lambda xp, x, y: xp.floor(x + _EDGE) * 0.2 + y,
    "cond": lambda xp, x, y: _cond(xp, x > _EDGE, lambda v: v * x, lambda v: v - 1, y),
    "loop": lambda xp, x, y: _repeat(xp, lambda v: 0.3 * v * y + 0.1, x + 0 * y),
    "complex": _complex,
    "f16": functools.partial(_narrow, np.float16),
    "bf16": functools.partial(_narrow, jnp.bfloat16),
    "table": _looked_up,
    "noise": _noise,
    "custom rule": lambda xp, x, y: (np.arctan if xp is np else _ruled)(x * y) - y,
}
INTEGER = {
    "add": lambda xp, x, y: x + y,
    "subtract": lambda xp, x, y: x - y,
    "multiply": lambda xp, x, y: x * y,
    "xor": lambda xp, x, y: x ^ y,
    "shift": lambda xp, x, y: (x >> (y & 7)) + (y << 1),
    "quotient": lambda xp, x, y: x // ((y & 15) + 1),
    "remainder": lambda xp, x, y: x % ((y & 7) + 2),
    "maximum": lambda xp, x, y: xp.maximum(x, y),
    "where": lambda xp, x, y: xp.where(x > y, y, ~x),
    "cond": lambda xp, x, y: _cond(xp, x > 3, lambda v: v * x, lambda v: v + 1, y),
}


def random(dice, leaves, operations=FLOAT, size=None):
    """A tree of `size` operations, over the values numbered below `leaves`."""
    size = dice.pick(1, 1, 2, 2, 3) if size is None else size
    if size == 0:
        return dice.between(0, leaves - 1)
    left = dice.between(0, size - 1)
    operands = (random(dice, leaves, operations, n) for n in (left, size - 1 - left))
    return (dice.pick(*operations), *operands)


def evaluate(xp, tree, leaves, operations=FLOAT):
    if isinstance(tree, int):
        return leaves[tree]
    name, *operands = tree
    return operations[name](xp, *(evaluate(xp, each, leaves, operations) for each in operands))
