"""Stored priorities. Every release must open the files in `stored/`, so they stay as is."""

import io
import pathlib
import pickle

import jax
import numpy as np
import pytest
from flax import serialization

from jaxstencil import PriorityRing, Ring, RingBuffer, ring_extend, ring_insert, ring_prioritize
from tests.rings.test_ring_stored import PublicNamesOnly

STORED = pathlib.Path(__file__).parent / "stored" / "v1_priorities"
# The capacity, the shape of an item's leaves, and how many items were inserted.
KINDS = {"plain": (20, (), 23), "streams": (7, (3,), 5)}


def numbered(name, times):
    cells = np.arange(99, dtype=np.int32).reshape(-1, *KINDS[name][1])[np.asarray(times)]
    return {"id": cells, "half": np.float32(cells / 2)}


def empty(name):
    return PriorityRing.empty(KINDS[name][0], numbered(name, 0), streams=name == "streams")


def priorities(items):
    """The first is the largest, and may have been overwritten."""
    return np.where(items["id"] == 0, 9, items["id"] % 5)


def rings():
    items = {name: numbered(name, range(inserted)) for name, (*_, inserted) in KINDS.items()}
    return {name: ring_extend(empty(name), x, priorities(x)) for name, x in items.items()}


def buffers():
    made = {}
    for name, (capacity, shape, inserted) in KINDS.items():
        made[name] = RingBuffer(capacity, prioritized=True, streams=bool(shape))
        made[name].extend(items := numbered(name, range(inserted)), priorities(items))
    return made


def assert_goes_on(restored):
    """An id from before it was stored still names its item."""
    assert restored.keys() == KINDS.keys()
    for name, ring in restored.items():
        capacity, _, inserted = KINDS[name]
        if isinstance(ring, RingBuffer):
            ring.append(numbered(name, inserted)), ring.prioritize(10, 7)
        else:
            ring = ring_prioritize(ring_insert(ring, numbered(name, inserted)), 10, 7)
        items = numbered(name, range(inserted + 1)[-capacity:])
        expected = np.where(items["id"] == 10, 7, priorities(items))
        expected[-1] = 9
        jax.tree.map(np.testing.assert_array_equal, ring.contents(), items)
        batch = jax.device_get(ring.sample(np.uint32([0, 0]), 1000))
        assert set(batch.ids) == set(batch.items["id"]) == set(items["id"][expected > 0])
        shares = expected[batch.indices] / expected.sum()
        np.testing.assert_allclose(batch.probabilities, shares, 1e-6)


@pytest.mark.parametrize("make", [rings, buffers])
def test_pickles(make):
    for data in pickle.dumps(make()), (STORED / f"{make.__name__}.pickle").read_bytes():
        assert_goes_on(PublicNamesOnly(io.BytesIO(data)).load())


def test_checkpoints(tmp_path):
    checkpoint = pytest.importorskip("orbax.checkpoint")
    with checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "new", rings())
        checkpointer.wait_until_finished()
        for path in tmp_path / "new", STORED / "checkpoint":
            assert_goes_on(checkpointer.restore(path, {name: empty(name) for name in KINDS}))


def test_flax():
    data = (STORED / "flax.msgpack").read_bytes()
    assert serialization.to_bytes(rings()) == data
    assert_goes_on(serialization.from_bytes({name: empty(name) for name in KINDS}, data))


@pytest.mark.parametrize("kind", [Ring, PriorityRing])
def test_flax_refuses_a_target_of_another_kind(kind):
    target, data = kind.empty(7, numbered("streams", 0)), serialization.to_bytes(empty("streams"))
    with pytest.raises(ValueError, match="the class and the `streams`"):
        serialization.from_bytes(target, data)


def test_a_batch_of_rings():
    fill = lambda x: ring_extend(PriorityRing.empty(9, x[0], streams=True), x, x)
    made = jax.jit(jax.vmap(fill))(np.arange(40.0).reshape(2, 10, 2))
    jax.tree.map(np.testing.assert_array_equal, pickle.loads(pickle.dumps(made)), made)
