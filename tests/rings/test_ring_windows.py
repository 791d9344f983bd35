"""Draws over streams, windows around them, and updates of what they drew."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstencil import Ring, RingBuffer, ring_extend, ring_insert, ring_update
from tests.rings.model import Model
from tests.rings.test_ring_sampling import KEY, QUICK, assert_uniform

is_end = lambda value: value < 0


def episodes(times, streams=3, share=0.3):
    values = np.arange(1, times * streams + 1, dtype=np.int32).reshape(times, streams)
    return np.where(np.random.default_rng(times).random(values.shape) < share, -values, values)


def holding(values, capacity):
    return ring_extend(Ring.empty(capacity, values[0]), values)


@pytest.mark.parametrize(("times", "capacity"), [(2, 5), (8, 5), (500, 400)])
def test_a_draw_picks_a_time_and_a_stream(times, capacity):
    ring = holding(values := episodes(times), capacity)
    items, indices, valid = ring.sample(KEY, 30_000, streams=True)
    assert_uniform(items, zip(values[-capacity:].ravel()))
    assert np.array_equal(items, ring[indices]) and np.all(valid)


def test_every_cell_once_without_replacement():
    ring = holding(values := episodes(2), 5)
    drawn = ring.sample(QUICK, 6, replace=False, streams=True)
    assert sorted(drawn.items.tolist()) == sorted(values.ravel())
    with pytest.raises(ValueError, match="only 6 items"):
        ring.sample(QUICK, 7, replace=False, streams=True)


@pytest.mark.parametrize(("ends", "share"), [(None, 0.3), (is_end, 0.3), (is_end, 0.85)])
def test_sequences_stay_in_one_stream(ends, share):
    held = (values := episodes(70, share=share))[-60:]
    runs = [tuple(held[t : t + 3, s]) for t, s in itertools.product(range(58), range(3))]
    ring = holding(values, 60)
    draw = lambda key: ring.sample_sequences(key, 5, 3, ends=ends, streams=True)
    items, indices, _ = jax.vmap(draw)(jax.random.split(QUICK, 1000))
    assert_uniform(items.reshape(-1, 3), [run for run in runs if not ends or min(run[:2]) > 0])
    assert np.array_equal(items, ring[indices])


@pytest.mark.parametrize(
    ("times", "capacity", "before", "after", "ends", "streams"),
    [
        (1, 1, 2, 2, is_end, True),
        (4, 9, 3, 0, is_end, False),
        (13, 9, 0, 2, is_end, True),
        (13, 9, 0, 0, is_end, True),
        (13, 9, 11, 12, None, False),
        (450, 400, 3, 4, is_end, True),
    ],
)
def test_windows_against_the_model(times, capacity, before, after, ends, streams):
    values, model = episodes(times, 3 if streams else 1), Model(capacity)
    for item in values:
        model.insert(item if ends else abs(item))
    ring, held = holding(values if streams else values[:, 0], capacity), values[-capacity:]
    options = {"before": before, "after": after, "ends": ends, "streams": streams}
    items, indices, valid = jax.device_get(ring.sample_windows(KEY, 15_000, **options))
    assert_uniform(items[:, before], zip(held.ravel()))
    assert np.array_equal(items, ring[indices])
    for (time, stream), value in np.ndenumerate(held):
        places, are_valid = model.window(time, stream, before, after)
        rows = items[:, before] == value
        assert np.all(items[rows] == held[places, stream]) and np.all(valid[rows] == are_valid)


def test_windows_from_an_empty_ring():
    draw = lambda: Ring.empty(3, 0).sample_windows(QUICK, 2, before=1, ends=is_end)
    with pytest.raises(ValueError, match="empty"):
        draw()
    assert not any(map(np.any, jax.jit(draw)()))


def test_ends_sees_a_change_in_an_array_that_it_closes_over():
    ring, is_last = holding(np.arange(3), 3), np.zeros(3, bool)
    ends = lambda value: jnp.any((value == jnp.arange(3)) & is_last)
    for last in 1, 0:
        is_last[last] = True
        items, _, valid = jax.device_get(ring.sample_windows(QUICK, 50, after=2, ends=ends))
        assert valid.sum(1)[items[:, 0] == 0].max() == last + 1


def test_a_buffer_draws_what_its_snapshot_does():
    """Some draws meet an item that has yet to be sent, and most do not."""
    values, buffer = episodes(800), RingBuffer(400, streams=True)
    buffer.extend(values[:300])
    ring, waited = buffer.snapshot(), 0
    for seed, item in enumerate(values[300:]):
        ring, key = ring_insert(ring, item), np.uint32([0, seed])
        buffer.append(item)
        options = {"before": 1, "after": 2, "ends": is_end} if seed % 2 else {}
        name = "sample_windows" if seed % 2 else "sample"
        expected = getattr(ring, name)(key, 8, **options, streams=True)
        jax.tree.map(
            np.testing.assert_equal,
            *jax.device_get((getattr(buffer, name)(key, 8, **options), expected)),
        )
        waited += buffer._owner.stage.filled > 0
    assert 250 < waited < 500
    runs = buffer.sample_sequences(QUICK, 4, 2, ends=is_end).items
    assert np.array_equal(runs, ring.sample_sequences(QUICK, 4, 2, ends=is_end, streams=True).items)


def test_updates():
    values = {"a": episodes(7), "b": np.float32(episodes(7))}
    ring = ring_extend(Ring.empty(5, {name: x[0] for name, x in values.items()}), values)
    a, b = values["a"][2:], values["b"][2:]
    ring = ring_update(ring, -1, {"a": [0, 0, 0], "b": None})
    index, mask = ([1, 4, 1, 1, 9], [2, -1, 2, 2, 0]), np.array([1, 1, 1, 0, 0], bool)
    ring = ring_update(ring, index, {"b": np.arange(5)}, mask=mask)
    a[-1], b[4, 2], b[1, 2] = 0, 1, 2
    jax.tree.map(np.testing.assert_array_equal, ring.contents(), {"a": a, "b": b})


def test_an_update_out_of_range():
    ring, buffer = holding(np.arange(3), 5), RingBuffer(5)
    buffer.extend([0, 1, 2])
    for update in lambda: ring_update(ring, [0, 3], 9), lambda: buffer.update([0, 3], 9):
        with pytest.raises(IndexError, match="Index 3"):
            update()
    buffer[0] = 9
    assert jax.jit(ring_update)(ring, np.array([0, 3, -4]), 9).contents().tolist() == list(buffer)


def test_a_kept_ring_shares_no_memory_with_the_next():
    ring = ring_insert(Ring.empty(2, {"a": 0, "b": 0}), {"a": 1, "b": 2})
    ring_insert(ring_update(ring, 0, {"a": 5}, donate=False), {"a": 3, "b": 4})
    assert ring[0] == {"a": 1, "b": 2}


def test_the_gradient_of_an_update():
    def total(old, new):
        ring = ring_extend(Ring.empty(3, 0.0), old)
        ring = ring_update(ring, np.array([1, 1]), new)
        return ring[np.arange(3)] @ jnp.array([1.0, 2.0, 3.0])

    old, new = jax.jit(jax.grad(total, (0, 1)))(np.ones(3), np.ones(2))
    assert (old.tolist(), new.tolist()) == ([1, 0, 3], [0, 2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ring: ring.sample(KEY, 1, streams=True), ValueError, "same leading axis"),
        (lambda ring: ring.sample(KEY, 1, streams=2), TypeError, "streams must be True or False"),
        (lambda ring: ring.sample_windows(KEY, 1, before=-1), ValueError, "before must be from 0"),
        (lambda ring: ring.sample_windows(KEY, 1, ends=lambda x: x["a"] > 0), TypeError, "streams"),
        (lambda ring: ring_update(ring, 0, {"c": 1}), ValueError, r"\['c'\] is unexpected"),
        (lambda ring: ring_update(ring, 0, {"a": [1]}), ValueError, r"must have shape \(2,\)"),
        (lambda ring: ring_update(ring, 0, {"b": 0.5}), TypeError, "will not cast"),
        (lambda ring: ring_update(ring, 0, {"b": 1}, by_id=True), TypeError, "PriorityRing"),
    ],
)
def test_mistakes_are_explained(call, error, message):
    item = {"a": np.ones(2), "b": 1}
    with pytest.raises(error, match=message):
        call(ring_insert(Ring.empty(2, item), item))
