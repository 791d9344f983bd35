"""Replay memories of a million transitions. Run with `python -m benchmarks.replay [job ...]`.

A transition is two observations, an action, a reward and a flag. Every memory is full.
"""

import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import harness
from jaxstencil import PriorityRing, Ring, RingBuffer, ring_insert, ring_prioritize

CAPACITY, STREAMS, BATCH, STEPS = 1_000_000, 64, 256, 1000
ROWS = CAPACITY // STREAMS
# The observations of CartPole and of HalfCheetah.
WIDTHS = 4, 17
KEYS = jax.random.split(jax.random.key(0), STEPS)


def transitions(numbers, width, xp=jnp):
    """Every field follows from the transition's number, so a draw can be checked by itself."""
    seen = (numbers[..., None] + xp.arange(width, dtype=np.int32)).astype(np.float32)
    fields = {"seen": seen, "next": -seen, "reward": (numbers % 7).astype(np.float32)}
    return fields | {"action": numbers, "done": numbers // STREAMS % 100 == 99}


def assert_whole(batch):
    batch = jax.device_get(batch)
    numbers, width = batch["action"], batch["seen"].shape[-1]
    harness.assert_agree(batch, transitions(numbers, width, np), 0)
    assert len(np.unique(numbers)) > numbers.size / 2


def scanned(step, state, width):
    """Runs `step(state, transitions, key)`, which gives the next state and a batch, many times."""
    stream = transitions(jnp.arange(STEPS * STREAMS).reshape(STEPS, STREAMS), width)
    one = jax.tree.map(lambda x: x[0], stream)
    last = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, state, one, KEYS[0])[1])

    @functools.partial(jax.jit, donate_argnums=0)
    def steps(carry, xs):
        return lax.scan(lambda carry, x: (step(carry[0], *x), None), carry, xs)[0]

    def run():
        nonlocal state, last
        state, last = steps((state, last), (stream, KEYS))
        return last

    for _ in range(ROWS // STEPS + 1):
        run()
    assert_whole(run())
    return run


def race_in_scan(report, job, make):
    for width in WIDTHS:
        many = transitions(jnp.arange(STREAMS), width)
        one = jax.tree.map(lambda x: x[0], many)
        runs = {name: scanned(*pair, width) for name, pair in make(one, many).items()}
        best = harness.race(runs, seconds=8)
        report.times(f"{job}, {width} wide", {name: time / STEPS for name, time in best.items()})


def flashbax_trajectories(one, length):
    import flashbax

    peer = flashbax.make_trajectory_buffer(
        STREAMS, BATCH, length, 1, length, max_length_time_axis=ROWS
    )

    def step(state, many, key):
        state = peer.add(state, jax.tree.map(lambda x: x[:, None], many))
        return state, peer.sample(state, key).experience

    return step, peer.init(one)


def uniform(report):
    import flashbax

    peer = flashbax.make_item_buffer(CAPACITY, 1, BATCH, add_batches=True)

    def ours(ring, many, key):
        ring = ring_insert(ring, many)
        return ring, ring.sample(key, BATCH, streams=True).items

    def items(state, many, key):
        state = peer.add(state, many)
        return state, peer.sample(state, key).experience

    make = lambda one, many: {
        "jaxstencil": (ours, Ring.empty(ROWS, many)),
        "flashbax": flashbax_trajectories(one, 1),
        "its item buffer, without streams": (items, peer.init(one)),
    }
    race_in_scan(report, "insert 64 streams and sample 256, in scan", make)


def with_priorities(one, many):
    import flashbax

    peer = flashbax.make_prioritised_item_buffer(
        CAPACITY, 1, BATCH, add_batches=True, priority_exponent=1.0
    )

    def ours(ring, many, key):
        ring = ring_insert(ring, many)
        batch = ring.sample(key, BATCH)
        return ring_prioritize(ring, batch.ids, batch.items["reward"] + 1), batch.items

    def theirs(state, many, key):
        state = peer.add(state, many)
        batch = peer.sample(state, key)
        priorities = batch.experience["reward"] + 1
        return peer.set_priorities(state, batch.indices, priorities), batch.experience

    return {
        "jaxstencil": (ours, PriorityRing.empty(ROWS, many, streams=True)),
        "flashbax": (theirs, peer.init(one)),
    }


def prioritized(report):
    race_in_scan(report, "the same with priorities and their update", with_priorities)


def windows(report):
    def ours(ring, many, key):
        ring = ring_insert(ring, many)
        drawn = ring.sample_windows(key, BATCH, after=2, ends=lambda x: x["done"], streams=True)
        return ring, drawn.items

    make = lambda one, many: {
        "jaxstencil": (ours, Ring.empty(ROWS, many)),
        "flashbax, across episodes": flashbax_trajectories(one, 3),
    }
    race_in_scan(report, "the same with 3-step windows, in place of priorities", make)


def seeds(report):
    """Four agents under `vmap`, each with a memory of its own."""

    def stacked(step, state):
        states = jax.tree.map(lambda x: jnp.stack([x] * 4), state)
        each = jax.vmap(step, (0, None, 0))
        return lambda state, many, key: each(state, many, jax.random.split(key, 4)), states

    make = lambda *items: {name: stacked(*x) for name, x in with_priorities(*items).items()}
    race_in_scan(report, "four with priorities, under vmap", make)


def from_python(report):
    """Each step waits for its batch. The keys are made beforehand, since cpprb takes none."""
    import cpprb

    keys, priorities = itertools.cycle(list(KEYS)), np.linspace(1, 2, 32, dtype=np.float32)

    def ours(buffer, item, is_prioritized):
        buffer.append(item)
        batch = buffer.sample(next(keys), 32)
        batch.items["seen"].block_until_ready()
        if is_prioritized:
            buffer.prioritize(batch.ids, priorities)
        return batch.items

    def theirs(buffer, item, is_prioritized):
        buffer.add(**item)
        batch = buffer.sample(32)
        if is_prioritized:
            buffer.update_priorities(batch["indexes"], priorities)
        return batch

    for is_prioritized, width in [*itertools.product((False, True), WIDTHS), (False, None)]:
        every = transitions(np.arange(CAPACITY, dtype=np.int32), width or 17, np)
        every = every if width else {"seen": every["seen"]}
        item = jax.tree.map(lambda x: x[0], every)
        fields = {name: {"shape": x.shape or 1, "dtype": x.dtype} for name, x in item.items()}
        peer = cpprb.PrioritizedReplayBuffer if is_prioritized else cpprb.ReplayBuffer
        peer, buffer = peer(CAPACITY, fields), RingBuffer(CAPACITY, prioritized=is_prioritized)
        peer.add(**every), buffer.extend(every)
        runs = {
            "jaxstencil": functools.partial(ours, buffer, item, is_prioritized),
            "cpprb": functools.partial(theirs, peer, item, is_prioritized),
        }
        for batch in (run() for run in runs.values()):
            batch = {name: np.squeeze(batch[name]) for name in item}
            assert_whole(transitions(np.int32(batch["seen"][:, 0]), width or 17, np) | batch)
        job = (
            "append, sample 32 and update priorities" if is_prioritized else "append and sample 32"
        )
        kind = f"{width} wide" if width else "items of one array"
        job = f"{job}, from Python, {kind}"
        report.times(job, harness.race(runs, calls=1024, seconds=8))


def frames(report):
    import flashbax

    rows, frame = 100_000, jnp.zeros((84, 84), np.uint8)
    fill = lambda i: {"frame": frame + i.astype(np.uint8), "done": i % 1000 == 999}
    ring = Ring.empty(rows, fill(jnp.int32(0)))
    ring = jax.jit(
        lambda ring: lax.fori_loop(0, rows, lambda i, ring: ring_insert(ring, fill(i)), ring),
        donate_argnums=0,
    )(ring)
    stored = sum(leaf.nbytes for leaf in jax.tree.leaves(ring))
    report.figure("stacks of four 84x84 frames: memory", stored / rows / frame.nbytes, "frame each")

    peer = flashbax.make_trajectory_buffer(1, 32, 4, 1, 4, max_length_time_axis=rows)
    held = jax.tree.map(lambda x: x[None], ring.contents())
    state = peer.init(ring[0]).replace(experience=held, is_full=jnp.array(True))
    ours = jax.jit(
        lambda x, key: x.sample_windows(key, 32, before=3, ends=lambda x: x["done"]).items
    )
    theirs, keys = (
        jax.jit(lambda x, key: peer.sample(x, key).experience),
        itertools.cycle(list(KEYS)),
    )
    runs = {
        "jaxstencil": lambda: jax.block_until_ready(ours(ring, next(keys))),
        "flashbax, across episodes": lambda: jax.block_until_ready(theirs(state, next(keys))),
    }
    for run in runs.values():
        assert np.median(np.diff(np.asarray(run()["frame"]), axis=1)) == 1
    report.times("32 such stacks, of 100,000", harness.race(runs, calls=50))


JOBS = [uniform, prioritized, windows, seeds, from_python, frames]

if __name__ == "__main__":
    harness.main("replay", JOBS, sys.argv[1:])
