"""How often a `PriorityRing` draws each item, and what keeps its priorities right."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax import lax

from jaxstencil import PriorityRing, Ring, RingBuffer, ring_extend, ring_insert, ring_prioritize
from jaxstencil.primitives import priority_tree

KEY = jax.random.key(0)
BAD = [-1.0, np.nan, np.inf]


def holding(priorities, capacity=4):
    return ring_extend(PriorityRing.empty(capacity, 0), np.arange(len(priorities)), priorities)


def assert_drawn_by(drawn, priorities):
    counts, priorities = np.bincount(drawn, minlength=len(priorities)), np.float64(priorities)
    is_possible = priorities > 0
    assert not counts[~is_possible].any()
    expected = priorities[is_possible] / priorities.sum() * len(drawn)
    assert scipy.stats.chisquare(counts[is_possible], expected).pvalue > 1e-4


@pytest.mark.parametrize("cells", [1, 16, 17, 4100])
def test_the_tree_against_numpy(cells, backend):
    numbers, starts = np.random.default_rng(cells), priority_tree.level_starts(cells)
    places = numbers.integers(-1, cells, 3 * cells + 9, np.int32)
    values = numbers.choice(np.float32([0, 0, 1, 2, 5]), len(places))
    values[-1], places[-1], expected = 3, 0, np.zeros(cells)
    for place, value in zip(places[places >= 0], values[places >= 0]):
        expected[place] = value

    @jax.jit
    def run(nodes, places, values, fractions):
        options = {"starts": starts, "backend": backend}
        (nodes,) = priority_tree.set_priorities(nodes, places, values, repeats=True, **options)
        return nodes, *priority_tree.descend(nodes, fractions, **options)

    fractions = numbers.random((len(starts) - 1, 100_000), np.float32)
    fractions[:, :2] = 0, 1
    empty = np.zeros((starts[-1], 16), np.float32)
    nodes, drawn, probabilities = jax.device_get(run(empty, places, values, fractions))
    assert np.array_equal(nodes, jax.jit(priority_tree.built)(np.float32(expected)))
    assert np.array_equal(nodes.ravel()[:cells], expected)
    np.testing.assert_allclose(probabilities, expected[drawn] / expected.sum(), 1e-6)
    assert drawn[:2].tolist() == np.flatnonzero(expected)[[0, -1]].tolist()
    if cells > 1:
        assert_drawn_by(drawn, expected)
    _, drawn, probabilities = run(empty, places, 0 * values, fractions)
    assert np.all(drawn == -1) and not probabilities.any()


def test_a_shared_tree_in_a_batch_of_batches():
    def priorities(backend):
        options = {"starts": priority_tree.level_starts(40), "repeats": True, "backend": backend}
        write = functools.partial(priority_tree.set_priorities, **options)
        for axes in (None, 0, None), (0, None, None), (None, None, 1):
            write = jax.vmap(write, axes)
        return jax.jit(write)(nodes, cells, values)[0]

    nodes = jax.vmap(priority_tree.built)(np.float32(np.arange(80).reshape(2, 40)))
    cells, values = np.int32([[0, 39], [5, 5], [-1, 17]]), np.float32(np.arange(8).reshape(2, 4))
    assert np.array_equal(priorities("llvm"), expected := priorities("xla"))
    assert expected.shape == (4, 2, 3, 4, 16) and expected[3, 1, 1, 0, 5] == 7


@pytest.mark.parametrize("capacity", [5, 3000])
def test_frequencies_after_a_lap(capacity):
    priorities = (np.arange(capacity + 3) % 4) ** 2
    batch = holding(priorities, capacity).sample(KEY, 200_000)
    assert_drawn_by(np.asarray(batch.items), np.where(np.arange(capacity + 3) < 3, 0, priorities))
    assert np.array_equal(batch.items, batch.indices + 3) and np.all(batch.valid)


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_native_code_does_what_xla_does_in_a_batch(axes):
    """An exported program has no native code."""

    def step(priorities, key):
        ring = holding(priorities, 3000)
        first = ring.sample(key, 50)
        ring = ring_prioritize(ring, first.ids, first.items % 3 * 50)
        draw = lambda i: ring.sample_windows(jax.random.fold_in(key, i), 30, after=1)
        return first, jax.vmap(draw)(jnp.arange(2))

    both = np.random.default_rng(0).random((3, 2000), np.float32), jax.random.split(KEY, 3)
    arguments, run = (
        [x[0] if a is None else x for x, a in zip(both, axes)],
        jax.jit(jax.vmap(step, axes)),
    )
    lowered = run.lower(*arguments)
    assert lowered.as_text().count("custom_call @jaxstencil_") >= 8
    close = lambda x, y: np.testing.assert_allclose(np.float32(x), np.float32(y), 1e-6)
    jax.tree.map(
        close, lowered.compile()(*arguments), jax.export.export(run)(*arguments).call(*arguments)
    )


def test_nothing_drifts_in_ten_million_updates():
    """They span 24 orders of magnitude. A running total would keep what the large ones left."""

    def step(ring, key):
        ids = jax.random.randint(key, 10_000, 0, 3000)
        return ring_prioritize(ring, ids, 10 ** jax.random.uniform(key, 10_000, float, -12, 12)), 0

    keys = jax.random.split(jax.random.key(0, impl="unsafe_rbg"), 1000)
    ring = jax.jit(lambda ring: lax.scan(step, ring, keys)[0])(holding(np.ones(3000), 3000))
    last = np.zeros(3000)
    last[[5, 1500, 2999]] = 1e-12, 2e-12, 5e-12
    batch = ring_prioritize(ring, np.arange(3000), last).sample(KEY, 200_000)
    assert_drawn_by(np.asarray(batch.items), last)
    np.testing.assert_allclose(batch.probabilities, last[batch.items] / 8e-12, 1e-6)


@pytest.mark.parametrize("scale", [1e38, 1e-30])
def test_extreme_priorities(scale):
    weights = np.tile([3, 0, 3, 2], 4)
    batch = holding(scale * weights, 16).sample(KEY, 1000)
    np.testing.assert_allclose(batch.probabilities, weights[batch.items] / 32, 1e-6)


def test_a_positive_priority_is_never_lost():
    assert holding([0, 1e-300, 0, 0]).sample(KEY, 1000).probabilities.tolist() == [1] * 1000


def test_the_default_is_the_largest_so_far():
    assert ring_insert(PriorityRing.empty(4, 0), 0).priorities().tolist() == [1, 0, 0, 0]
    ring = ring_prioritize(holding([0.5, 0.25, 0, 0]), [0, 1], [0.125, 0.125])
    assert ring_insert(ring, 0).priorities().tolist() == [0.125, 0, 0, 0.5]


def test_the_largest_of_more_changes_than_can_wait():
    buffer = RingBuffer(4, prioritized=True)
    buffer.extend([0, 1, 2, 3])
    buffer.prioritize(np.arange(10_000) % 4, [7] + [2] * 9999), buffer.append(4)
    assert buffer.priorities().tolist() == [2, 2, 2, 7]


def test_an_id_that_names_no_item_is_dropped():
    ring = ring_prioritize(
        holding([1, 1, 1, 1, 1, 1]), [-1, 0, 1, 6, 2**31 - 1, 3, 3], range(3, 10)
    )
    ring = ring_prioritize(ring, np.uint32([2**32 - 1]), 50)
    with jax.enable_x64():
        ring = ring_prioritize(ring, np.array([2**32 + 2]), 50)
    assert ring_insert(ring, 0).priorities().tolist() == [9, 1, 1, 9]


@pytest.mark.parametrize("streams", [1, 3])
def test_ids_wrap_around(streams):
    ring = PriorityRing.empty(4, np.zeros(streams), streams=True)
    near_the_end = dataclasses.replace(ring._state.ranking, serial=jnp.uint32(2**31 // streams - 2))
    ring._state = ring._state._replace(ranking=near_the_end)
    ring = ring_extend(ring, np.arange(4 * streams).reshape(4, streams))
    batch = ring.sample(KEY, 200)
    assert 0 == batch.ids.min() < 2**31 - 4 <= batch.ids.max()
    ring = ring_prioritize(ring_insert(ring, np.zeros(streams)), batch.ids, batch.items + 2)
    assert ring.priorities().ravel().tolist() == [
        *range(streams + 2, 4 * streams + 2),
        *[1] * streams,
    ]


@pytest.mark.parametrize("bad", [*BAD, 1e39])
def test_a_bad_priority_raises_and_changes_nothing(bad):
    ring, buffer = holding([1, 2, 0, 0]), RingBuffer(4, prioritized=True)
    buffer.extend([0, 1, 2, 3], [1, 2, 0, 0])
    for write in (
        lambda: ring_insert(ring, 5, bad),
        lambda: ring_extend(ring, [5, 6], [1, bad]),
        lambda: ring_prioritize(ring, [0, 1], [7, bad]),
        lambda: buffer.append(5, bad),
        lambda: buffer.extend([5, 6], [1, bad]),
        lambda: buffer.prioritize([0, 1], [7, bad]),
    ):
        with pytest.raises(ValueError, match="finite in float32 and not negative"):
            write()
    for held in ring, buffer:
        assert held.priorities().tolist() == [1, 2, 0, 0] and held[-1] == 3
    assert ring_extend(ring, [5, 6], [3, bad], mask=[True, False]).priorities()[-1] == 3


def test_a_bad_priority_under_jit_counts_as_not_given():
    @jax.jit
    def write(ring, bad):
        ring = ring_prioritize(ring, jnp.array([1, 2, 2]), jnp.array([bad, 4, bad]))
        return ring_insert(ring_insert(ring, 0, bad), 0)

    for bad in BAD:
        assert write(holding([1, 2, 3], 5), bad).priorities().tolist() == [1, 2, 4, 4, 4]


@pytest.mark.parametrize(("priorities", "message"), [([], "empty"), ([0, 0], "priority 0")])
def test_with_nothing_to_draw(priorities, message):
    ring = ring_extend(PriorityRing.empty(4, 0), [7] * len(priorities), priorities)
    for draw in PriorityRing.sample, functools.partial(PriorityRing.sample_windows, after=1):
        with pytest.raises(ValueError, match=message):
            draw(ring, KEY, 2)
        *zeros, ids = jax.jit(draw, static_argnums=2)(ring, KEY, 2)
        assert ids.tolist() == [-1, -1] and not any(map(np.any, zeros))


def test_clearing_forgets_items_priorities_and_ids():
    buffer = RingBuffer(4, prioritized=True)
    buffer.extend([1, 2, 3], 9)
    ids = buffer.sample(KEY, 20).ids
    buffer.append(4), buffer.clear()
    assert len(buffer) == 0 and not buffer.priorities().any()
    buffer.extend([5, 6]), buffer.prioritize(ids, 7)
    assert buffer.priorities().tolist() == [1, 1, 0, 0]
    assert set(buffer.sample(KEY, 20).items.tolist()) == {5, 6}


def test_items_have_gradients_and_priorities_have_none():
    def total(items):
        ring = ring_extend(PriorityRing.empty(2000, 0.0), items, items)
        batch = ring_prioritize(ring, jnp.arange(2), items[:2]).sample(KEY, 50)
        return jnp.sum(batch.items / batch.probabilities), batch

    gradient, batch = jax.jit(jax.grad(total, has_aux=True))(np.float32([1, 3, 4]))
    np.testing.assert_allclose(gradient, np.bincount(batch.indices) * [8, 8 / 3, 2], 1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ring_insert(Ring.empty(4, 0), 0, 1.0), TypeError, "needs a PriorityRing"),
        (lambda: ring_prioritize(Ring.empty(4, 0), [0], [1]), TypeError, "needs a PriorityRing"),
        (lambda: RingBuffer(4).append(0, 1.0), TypeError, "prioritized=True"),
        (lambda: RingBuffer(4).prioritize([0], [1]), TypeError, "prioritized=True"),
        (lambda: ring_insert(holding([1]), 0, [1, 2]), ValueError, r"must have shape \(\)"),
        (lambda: ring_insert(holding([1]), 0, 1j), TypeError, "must be real"),
        (lambda: ring_prioritize(holding([1]), [0, 1], [[1], [2]]), ValueError, r"shape \(2,\)"),
        (lambda: ring_prioritize(holding([1]), [0.5], [1]), TypeError, "ids must be the integers"),
        (lambda: holding([1]).sample(KEY, 1, streams=True), ValueError, "made with streams=False"),
        (lambda: PriorityRing.empty(4, 0, streams=True), ValueError, "same leading axis"),
        (lambda: PriorityRing.empty(2**30 + 1, 0), ValueError, "at most 1073741824"),
    ],
)
def test_mistakes_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
