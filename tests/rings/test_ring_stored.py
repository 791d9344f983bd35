"""Pickles and checkpoints. Every release must open the files in `stored/`, so they stay as is."""

import copy
import io
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstencil import Dirichlet, Neumann, Ring, RingBuffer, ring_extend, ring_insert

STORED = pathlib.Path(__file__).parent / "stored" / "v1"
INSERTED = {"empty": 0, "partial": 2, "full": 5, "wrapped": 7}


def numbered(numbers):
    numbers = np.asarray(numbers, np.int32)
    seen = (numbers[..., None] * [0.5, -1]).astype(np.float32)
    return {"number": numbers, "step": (seen.astype(jnp.bfloat16), seen, numbers % 2 == 0)}


def rings():
    empty = lambda: Ring.empty(5, numbered(0))
    return {
        name: ring_extend(empty(), numbered(range(7)), mask=np.arange(7) < n)
        for name, n in INSERTED.items()
    }


def buffers():
    made = {name: RingBuffer(5, numbered(0)) for name in INSERTED}
    for name, buffer in made.items():
        buffer.extend(numbered(range(INSERTED[name])))
    return made


def assert_goes_on(restored):
    assert restored.keys() == INSERTED.keys()
    for name, held in restored.items():
        if isinstance(held, RingBuffer):
            assert len(held) == min(INSERTED[name], 5)
            held.append(numbered(100))
            ring = held.snapshot()
        else:
            assert held.size == min(INSERTED[name], 5)
            ring = ring_insert(held, numbered(100))
        same = lambda a, b: np.testing.assert_array_equal(np.asarray(a), b, strict=True)
        jax.tree.map(same, ring.contents(), numbered([*range(INSERTED[name]), 100][-5:]))


class PublicNamesOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert module == "jaxstencil" and name in ("PriorityRing", "Ring", "RingBuffer")
        return super().find_class(module, name)


@pytest.mark.parametrize("make", [rings, buffers])
def test_pickles(make):
    for data in pickle.dumps(make()), (STORED / f"{make.__name__}.pickle").read_bytes():
        assert_goes_on(PublicNamesOnly(io.BytesIO(data)).load())
    assert_goes_on(copy.deepcopy(make()))


def test_checkpoints(tmp_path):
    checkpoint = pytest.importorskip("orbax.checkpoint")
    with checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "new", rings())
        checkpointer.wait_until_finished()
        for path in tmp_path / "new", STORED / "checkpoint":
            target = {name: Ring.empty(5, numbered(0)) for name in INSERTED}
            assert_goes_on(checkpointer.restore(path, target))


def test_a_batch_of_rings_of_keys():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 2)
    made = jax.jit(jax.vmap(lambda key: ring_insert(Ring.empty(3, key), key)))(keys)
    loaded = jax.jit(jax.vmap(lambda ring: ring[0]))(pickle.loads(pickle.dumps(made)))
    assert np.array_equal(jax.random.key_data(loaded), jax.random.key_data(keys))


def test_a_stored_ring_of_keys():
    ring = pickle.loads((STORED / "keys.pickle").read_bytes())
    assert jax.random.key_data(ring[0]).tolist() == [0, 7]


def test_unused_slots_take_no_room():
    assert len(pickle.dumps(ring_insert(Ring.empty(10**6, 0), 1))) < 500


def test_a_later_version_is_refused():
    for held in Ring.empty(5, 0), RingBuffer(5):
        with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
            held.__setstate__({**held.__getstate__(), "version": 2})


def test_wide_values_are_not_narrowed_in_silence():
    with jax.enable_x64():
        data = pickle.dumps(Ring.empty(5, 0))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        pickle.loads(data)


def test_a_traced_ring_is_refused():
    with pytest.raises(TypeError, match="concrete arrays"):
        jax.jit(pickle.dumps)(Ring.empty(5, 0))


def test_items_made_of_this_package_s_classes():
    ring = pickle.loads((STORED / "walls.pickle").read_bytes())
    assert ring[0] == (Dirichlet(1.0), Neumann(2.0))
    assert b"jaxstencil._" not in pickle.dumps(ring)
