"""Ring buffers of a million (7, 13) items. Run with `python -m benchmarks.rings [job ...]`."""

import collections
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import harness
from jaxstencil import Ring, RingBuffer, ring_extend, ring_insert

CAPACITY, SHAPE, BATCH = 1_000_000, (7, 13), 1024


def random_items(*leading):
    return np.random.default_rng(0).random((*leading, *SHAPE), np.float32)


class Threaded:
    """Calls `step` on a state that it keeps, as a training loop does."""

    def __init__(self, step, state, *arguments):
        self.step, self.state, self.arguments = step, state, arguments

    def __call__(self):
        self.state = self.step(self.state, *self.arguments)
        return self.state


def update(state, item):
    storage, head = state
    storage = lax.dynamic_update_index_in_dim(storage, item, head, 0)
    return storage, (head + 1) % len(storage)


def bare_state():
    return jnp.zeros((CAPACITY, *SHAPE)), jnp.int32(0)


def flashbax_buffer():
    import flashbax

    return flashbax.make_item_buffer(CAPACITY, 1, BATCH)


def insert(report):
    item, peer = random_items(), flashbax_buffer()
    by_hand = Threaded(jax.jit(update, donate_argnums=0), bare_state(), item)
    flashbax = Threaded(jax.jit(peer.add, donate_argnums=0), peer.init(jnp.asarray(item)), item)
    ours = Threaded(ring_insert, Ring.empty(CAPACITY, item), item)
    harness.assert_agree([by_hand()[0][0], flashbax().experience[0, 0]], [ours()[-1]] * 2, 0)
    for where, given in ("NumPy", item), ("JAX", jnp.asarray(item)):
        contenders = {"jaxstencil": ours, "donated update": by_hand, "flashbax": flashbax}
        for contender in contenders.values():
            contender.arguments = (given,)
        report.times(f"eager ring_insert, {where} item", harness.race(contenders, calls=1000))

    small = Threaded(ring_insert, Ring.empty(1000, item), item)
    ours.arguments = (item,)
    contenders = {"jaxstencil": ours, "capacity 1,000": small}
    report.times("eager ring_insert, capacity 1M", harness.race(contenders, calls=1000, seconds=1))


def append(report):
    item, calls = random_items(), 4096
    buffer, deque = RingBuffer(CAPACITY, item), collections.deque(maxlen=CAPACITY)
    by_hand = Threaded(jax.jit(update, donate_argnums=0), bare_state(), item)

    def appends():
        for _ in range(calls):
            buffer.append(item)
        return buffer[-1]

    def updates():
        for _ in range(calls):
            state = by_hand()
        return state

    def copies():
        for _ in range(calls):
            deque.append(item.copy())

    harness.assert_agree(appends(), updates()[0][calls - 1], 0)
    best = harness.race({"jaxstencil": appends, "donated update": updates, "deque": copies})
    report.times("RingBuffer.append, with flushes", {name: t / calls for name, t in best.items()})


def in_scan(report):
    items = jnp.asarray(random_items(10_000))

    def scanned(step, state):
        run = jax.jit(lambda state, xs: lax.scan(step, state, xs), donate_argnums=0)
        return Threaded(lambda pair: run(pair[0], items), (state, None))

    def per_step(job, contenders):
        best = harness.race(contenders, seconds=1)
        report.times(job, {name: time / len(items) for name, time in best.items()})

    ours = scanned(lambda ring, x: (ring_insert(ring, x), None), Ring.empty(CAPACITY, items[0]))
    bare = scanned(lambda state, x: (update(state, x), None), bare_state())
    harness.assert_agree(ours()[0].contents(), bare()[0][0][: len(items)], 0)
    for _ in range(CAPACITY // len(items)):
        ours(), bare()
    per_step("an insert inside scan", {"jaxstencil": ours, "dynamic_update_slice": bare})

    keep = lambda ring, x: (ring_insert(ring, x, mask=x[0, 0] < 0.9), None)
    masked = scanned(keep, ours.state[0])
    per_step("a masked insert inside scan", {"jaxstencil": masked, "unmasked update": bare})


def delay_line(report):
    delay, signal = 48_000, jnp.asarray(random_items(25).ravel())

    def ours(ring, x):
        y = x + 0.5 * ring[-1000]
        return ring_insert(ring, y), y

    def by_hand(state, x):
        y = x + 0.5 * state[0][state[1] - 1000]
        return update(state, y), y

    runs = {
        name: functools.partial(jax.jit(lambda s, xs, f=step: lax.scan(f, s, xs)[1]), state, signal)
        for name, step, state in [
            ("jaxstencil", ours, Ring.empty(delay, 0.0)),
            ("index and update", by_hand, (jnp.zeros(delay), jnp.int32(0))),
        ]
    }
    harness.assert_agree(*(run() for run in runs.values()))
    best = harness.race(runs, seconds=1)
    job = "a read and an insert inside scan, 48,000 numbers"
    report.times(job, {name: time / len(signal) for name, time in best.items()})


def extend(report):
    for n in 256, 16_384:
        items = jnp.asarray(random_items(n))
        contenders = {
            name: Threaded(
                functools.partial(ring_extend, backend=backend),
                Ring.empty(CAPACITY, items[0]),
                items,
            )
            for name, backend in [("jaxstencil", "auto"), ("xla", "xla"), ("llvm", "llvm")]
        }
        harness.assert_agree([run().contents() for run in contenders.values()], [items] * 3, 0)
        report.times(f"eager ring_extend, {n} items", harness.race(contenders, calls=20, seconds=1))


def sample(report):
    items, key, peer = random_items(CAPACITY), jax.random.key(0), flashbax_buffer()
    ring = ring_extend(Ring.empty(CAPACITY, items[0]), items)
    state = peer.init(jnp.asarray(items[0]))
    state = state.replace(experience=jnp.asarray(items[None]), is_full=jnp.array(True))
    deque, numbers = collections.deque(items), np.random.default_rng(0)
    from_deque = lambda indices: np.stack([deque[i] for i in indices])
    drawn = ring.sample(key, BATCH)
    harness.assert_agree(drawn.items, from_deque(drawn.indices.tolist()), 0)

    # With one key, every call would find its items in the cache.
    keys = list(jax.random.split(key, 4000))

    def waiting(draw):
        turns = collections.deque(keys)
        return lambda: (turns.rotate(), jax.block_until_ready(draw(turns[0])))

    theirs = jax.jit(peer.sample)
    contenders = {
        "jaxstencil": waiting(lambda key: ring.sample(key, BATCH).items),
        "flashbax": waiting(lambda key: theirs(state, key).experience),
        "deque": lambda: from_deque(numbers.integers(CAPACITY, size=BATCH).tolist()),
    }
    report.times("sample 1,024", harness.race(contenders, calls=10))

    shuffled = jax.jit(lambda x, key: x[jax.random.choice(key, CAPACITY, (BATCH,), replace=False)])
    contenders = {
        "jaxstencil": waiting(lambda key: ring.sample(key, BATCH, replace=False).items),
        "random.choice": waiting(lambda key: shuffled(stored, key)),
    }
    stored = state.experience[0]
    report.times("sample 1,024 without replacement", harness.race(contenders, seconds=0.5))

    ends = lambda item: item[0, 0] < 0.01
    contenders = {
        "jaxstencil": waiting(lambda key: ring.sample_sequences(key, 128, 8, ends=ends).items),
        "no episodes": waiting(lambda key: ring.sample_sequences(key, 128, 8).items),
    }
    report.times("sample 128 sequences of 8", harness.race(contenders, calls=10, seconds=1))


JOBS = [insert, append, in_scan, delay_line, extend, sample]

if __name__ == "__main__":
    harness.main("rings", JOBS, sys.argv[1:])
