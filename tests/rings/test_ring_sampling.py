"""What is drawn, how often, and at what cost."""

import collections
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from jaxstencil import Ring, ring_extend
from jaxstencil._api.rings import draws

KEY = jax.random.key(0)
# This kind compiles in a fraction of the time.
QUICK = jax.random.key(0, impl="unsafe_rbg")
KEYS = jax.random.split(QUICK, 3000)


def holding(values, capacity=5):
    return ring_extend(Ring.empty(capacity, 0), values)


def assert_uniform(drawn, possible):
    counts = collections.Counter(map(tuple, np.reshape(drawn, (len(drawn), -1)).tolist()))
    assert set(counts) == set(possible)
    assert scipy.stats.chisquare(list(counts.values())).pvalue > 1e-4


@pytest.mark.parametrize("values", [[1, 2, 3], [1, 2, 3, 4, 5, 6, 7]])
def test_draws_are_uniform_over_what_is_held(values):
    ring = holding(values)
    items, indices, valid = ring.sample(jax.random.PRNGKey(0), 3000)
    assert_uniform(items, zip(values[-5:]))
    assert np.array_equal(items, ring[indices]) and np.all(valid)


def test_without_replacement_each_order_is_as_likely():
    ring = holding([1, 2, 3, 4])
    drawn = jax.vmap(lambda key: ring.sample(key, 3, replace=False).items)(KEYS)
    assert_uniform(drawn, itertools.permutations([1, 2, 3, 4], 3))


def test_a_whole_ring_without_replacement_is_a_permutation():
    drawn = holding(np.arange(700), 500).sample(QUICK, 500, replace=False)
    assert sorted(drawn.items.tolist()) == list(range(200, 700))


def test_draws_from_a_huge_ring_are_not_biased():
    drawn = jax.jit(draws.below, static_argnums=1)(KEY, 30_000, 3 * 2**29)
    assert_uniform(np.asarray(drawn) % 3, zip(range(3)))
    assert_uniform(np.asarray(drawn) >> 29, zip(range(3)))


def test_the_high_half_of_a_product():
    a, b = np.random.default_rng(0).integers(2**32, size=(2, 1000), dtype=np.uint32)
    a[0] = b[0] = 2**32 - 1
    assert np.array_equal(draws._high_half(a, b), a.astype(np.uint64) * b >> 32)


def test_sequences_never_cross_the_seam():
    ring = ring_extend(holding([1, 2, 3, 4]), [5, 6, 7])
    items, indices, valid = ring.sample_sequences(QUICK, 3000, 3)
    assert_uniform(items, [(3, 4, 5), (4, 5, 6), (5, 6, 7)])
    assert np.array_equal(items, ring[indices]) and valid.shape == (3000,)


@pytest.mark.parametrize("spacing", [5, 2500])
def test_sequences_never_cross_an_end(spacing):
    """Common starts are found by guessing, and rare ones by a sweep of several chunks."""
    goes_on = np.arange(9000) % spacing < 3
    ring = holding(np.where(goes_on, 1, -1) * np.arange(1, 9001), 8000)
    draw = lambda key: ring.sample_sequences(key, 10, 3, ends=lambda item: item < 0).indices
    starts = np.asarray([draw(key) for key in KEYS[:100]])[..., 0].ravel() + 1000
    assert goes_on[starts].all() and goes_on[starts + 1].all()
    if spacing == 5:
        assert_uniform((starts - 1000) // 2000 * 2 + starts % 5, zip(range(8)))
    else:
        assert_uniform(starts, zip([2500, 2501, 5000, 5001, 7500, 7501]))


REQUESTS = [
    ([], lambda ring: ring.sample(QUICK, 2), "empty ring", [0, 0]),
    ([7, 7], lambda ring: ring.sample(QUICK, 3, replace=False), "only 2 items", [1, 1, 0]),
    ([7, 7], lambda ring: ring.sample_sequences(QUICK, 1, 6), "only 2 items", [0]),
    ([7, 7], lambda ring: ring.sample_sequences(QUICK, 1, 2, ends=lambda x: x > 0), "episode", [0]),
]


@pytest.mark.parametrize(("values", "draw", "message", "valid"), REQUESTS)
def test_a_request_that_cannot_be_met(values, draw, message, valid):
    ring = holding(values)
    with pytest.raises(ValueError, match=message):
        draw(ring)
    # An eager vmap is a transformation too, and shares the eager call's compiled code.
    drawn = jax.vmap(lambda _: draw(ring), out_axes=None)(KEYS)
    assert drawn.valid.tolist() == valid
    assert np.all(np.transpose(drawn.items) == 7 * np.array(valid))


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda ring: ring.sample(0, 2), TypeError, "key must be one random key"),
        (lambda ring: ring.sample(KEYS, 2), TypeError, "key must be one random key"),
        (lambda ring: ring.sample(KEY, -1), ValueError, "n must be from 0"),
        (lambda ring: jax.jit(ring.sample)(KEY, 2), TypeError, "n must be known"),
        (lambda ring: ring.sample_sequences(QUICK, 1, 0), ValueError, "length must be from 1"),
        (lambda ring: ring.sample_sequences(QUICK, 1, 2, ends="done"), TypeError, "a function"),
        (lambda ring: ring.sample_sequences(QUICK, 1, 2, ends=abs), TypeError, "one bool"),
    ],
)
def test_mistakes_are_explained(draw, error, message):
    with pytest.raises(error, match=message):
        draw(holding([7, 7]))


def test_no_draw_makes_an_array_as_long_as_the_ring():
    def draw(ring):
        runs = ring.sample_sequences(QUICK, 32, 4, ends=lambda item: item < 0)
        return runs, ring.sample(QUICK, 32, replace=False)

    ring = jax.eval_shape(lambda: Ring.empty(2**30, 0))
    assert jax.jit(draw).lower(ring).compile().memory_analysis().temp_size_in_bytes < 2**17


def test_large_reads_and_their_gradient():
    """A ring of this size is read by native code."""
    items = np.arange(3000, dtype=np.float32)[:, None] + np.linspace(0, 0.5, 1100, dtype="f4")

    def total(items):
        ring = ring_extend(Ring.empty(2000, items[0]), items)
        drawn = ring.sample(QUICK, 100)
        return drawn.items.sum(), (drawn, ring[np.arange(1950, 2050)])

    lowered = jax.jit(jax.grad(total, has_aux=True)).lower(items)
    assert len(re.findall(r"custom_call @jaxstencil_.*-> tensor<100x1100x", lowered.as_text())) == 2
    gradient, (drawn, last) = lowered.compile()(items)
    rows = np.asarray(drawn.indices) + 1000
    assert np.array_equal(drawn.items, items[rows])
    assert np.array_equal(last, np.concatenate([items[-50:], 0 * items[:50]]))
    assert np.array_equal(np.asarray(gradient)[:, 7], np.bincount(rows, minlength=3000))


@pytest.mark.parametrize("axes", [(0, None), (None, 0)])
def test_gradients_of_a_batch_of_native_draws(axes):
    def drawn(items, key):
        ring = ring_extend(Ring.empty(1024, (0.0, 0.0, 0)), (items, items[::-1], np.arange(9)))
        (weighed, _, number), *_ = ring.sample(key, 20)
        return weighed, number

    def total(*arguments):
        weighed, number = jax.vmap(drawn, axes)(*arguments)
        return jnp.sum(weighed * number), number

    both = np.ones((2, 9), np.float32), KEYS[:2]
    arguments = [x[0] if axis is None else x for x, axis in zip(both, axes)]
    gradient, number = jax.jit(jax.grad(total, has_aux=True))(*arguments)
    expected = np.array([np.bincount(row, minlength=9) for row in number]) * np.arange(9)
    assert np.array_equal(gradient, expected.sum(0) if axes[0] is None else expected)


def test_a_new_ends_function_compiles_nothing(caplog):
    ring = holding([2, 1, 3])
    draw = lambda last: ring.sample_sequences(QUICK, 1, 2, ends=lambda item: item > last)
    assert draw(1).items.tolist() == [[1, 3]]
    with jax.log_compiles(), pytest.raises(ValueError, match="episode"):
        draw(0)
    assert "Compiling" not in caplog.text
