"""Random inserts into a ring, against `collections.deque`, and random draws of windows."""

import collections

import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxstencil
from tests.fuzz.program import UNNAMED, Program, values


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


def replay(dice, dtype):
    """Only one cell has any priority at a time, so the draws are known."""
    capacity, streams = dice.pick(1, 3, 17, 300, 1100), dice.pick((), (), (1,), (4,))
    count, before, after = dice.between(1, 2 * capacity + 1), dice.between(0, 3), dice.between(0, 3)
    size, draws, item = min(count, capacity), dice.pick(1, 2, 19), dice.pick((), (3,))
    chosen = dice.pick(0, size - 1, dice.between(0, size - 1)), *(n - 1 for n in streams)
    cut, ends = dice.between(0, count), dice.random((count, *streams)) < 0.3
    priorities = np.zeros(ends.shape, np.float32)
    priorities[count - size :][chosen] = 2

    def ours(backend, xs, new):
        items = {"x": jnp.asarray(xs), "end": ends}
        ring = jaxstencil.PriorityRing.empty(
            capacity, {name: x[0] for name, x in items.items()}, streams=bool(streams)
        )
        for part in slice(cut), slice(cut, None):
            rows = {name: x[part] for name, x in items.items()}
            ring = jaxstencil.ring_extend(ring, rows, priorities[part])
        key, is_last = np.uint32([count, cut]), lambda item: item["end"]
        batch = ring.sample_windows(key, draws, before=before, after=after, ends=is_last)
        ring = jaxstencil.ring_update(ring, batch.ids[:1], {"x": new[None]}, by_id=True)
        ring = jaxstencil.ring_prioritize(ring, batch.ids, np.arange(draws, dtype="f") + 1)
        again = ring.sample(key, draws)
        return [batch.items["x"], batch.valid, again.items["x"], again.probabilities == 1]

    def expected(xs, new):
        held, is_last = (x[(slice(count - size, None), *chosen[1:])] for x in (xs, ends))
        first = last = chosen[0]
        while first > 0 and not is_last[first - 1]:
            first -= 1
        while last < size - 1 and not is_last[last]:
            last += 1
        places = np.arange(-before, after + 1) + chosen[0]
        found = held[places.clip(first, last)], places.clip(first, last) == places, new, np.True_
        return [np.stack([x] * draws) for x in found]

    text = f"{capacity=} {streams=} {count=} {cut=} {before=} {after=} {draws=} {item=} {chosen=}"
    inputs = [values((count, *streams, *item), dtype), values(item, dtype)]
    return Program(text, inputs, ours, expected, UNNAMED, runs_eagerly=False)
