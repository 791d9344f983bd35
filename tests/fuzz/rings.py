"""Random inserts into a ring, against `collections.deque`."""

import collections

import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxstencil
from tests.fuzz.program import Program, values


def ring(dice, dtype):
    capacity = dice.pick(1, 2, 3, 5, 8, 13)
    item = tuple(min(size, 70) for size in dice.shape(dice.pick(0, 1, 1, 2)))
    # Each write is a kind, a number of items, and whether it has a mask.
    kinds = [dice.pick("insert", "extend", "extend", "scan") for _ in range(dice.pick(1, 2, 2))]
    writes = [
        (kind, 1 if kind == "insert" else dice.between(0, 2 * capacity + 1), dice.chance(0.5))
        for kind in kinds
    ]

    def ours(backend, index, *arrays):
        def insert(ring, x, mask=True):
            return jaxstencil.ring_insert(ring, x, mask=mask, backend=backend)

        ring = jaxstencil.Ring.empty(capacity, jnp.zeros(item, dtype))
        for (kind, _, is_masked), xs, mask in zip(writes, arrays[::2], arrays[1::2]):
            operands = (xs, mask) if is_masked else (xs,)
            if kind == "insert":
                ring = insert(ring, *(x[0] for x in operands))
            elif kind == "scan":
                ring, _ = lax.scan(lambda ring, x: (insert(ring, *x), None), ring, operands)
            else:
                mask = mask if is_masked else None
                ring = jaxstencil.ring_extend(ring, xs, mask=mask, backend=backend)
        return [ring[index], jnp.asarray(ring.size)]

    def expected(index, *arrays):
        held = collections.deque(maxlen=capacity)
        for (*_, is_masked), xs, mask in zip(writes, arrays[::2], arrays[1::2]):
            held.extend(xs[mask] if is_masked else xs)
        zero = np.zeros(item, arrays[0].dtype)
        found = [held[i] if -len(held) <= i < len(held) else zero for i in index]
        return [np.stack(found), np.int32(len(held))]

    inputs = [lambda dice: dice.permutation(np.arange(-capacity - 1, capacity + 1, dtype=np.int32))]
    for _, count, _ in writes:
        inputs += [values((count, *item), dtype), values((count,), bool)]
    return Program(f"{capacity=} {item=} {writes=}", inputs, ours, expected, runs_eagerly=False)
